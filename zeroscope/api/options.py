"""The run options as they are typed, on the command line and after `%%zeroscope` alike."""

from __future__ import annotations

from argparse import REMAINDER, SUPPRESS, ArgumentParser, Namespace
from functools import partial

from zeroscope.errors import LaunchError
from zeroscope.launch.options import DEFAULTS, FLAGS, RECORD_OPTIONS, Options

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterable
    from pathlib import Path

    from zeroscope.launch.program.targets import Module, Script


def _add(parser: ArgumentParser, names: Iterable[str], unlisted: Container[str] = ()) -> None:
    for name in names:
        flag, default = FLAGS[name], DEFAULTS[name]
        text = SUPPRESS if name in unlisted else flag.help
        add = partial(parser.add_argument, *flag.spellings.split(), dest=name, help=text)
        if not flag.metavar:
            add(action="store_true")
        elif default == ():
            add(action="append", default=[], metavar=flag.metavar)
        else:
            add(type=flag.read, default=default, metavar=flag.metavar)


def add_record_options(parser: ArgumentParser) -> None:
    _add(parser, RECORD_OPTIONS)


def add_run_options(parser: ArgumentParser, unlisted: Container[str] = ()) -> None:
    """Also adds `-o` and `--chatter`, which affect only the output. `unlisted` are those that the command refuses."""
    add = parser.add_argument
    _add(parser, FLAGS, unlisted)
    add("-o", "--output", metavar="FILE", help="save the trace (NAME.zeroscope.json[.gz]) or its page (NAME.html)")
    add("--chatter", action="store_true", help="show the libraries' log lines, which are otherwise folded away")


def options_from(arguments: Namespace) -> Options:
    return Options.of({name: value for name, value in vars(arguments).items() if name in FLAGS}, FLAGS)


def output_from(arguments: Namespace) -> Path | None:
    """Where `-o` points, checked before the run so that a long one is not lost to a typing error."""
    import os
    from pathlib import Path

    if arguments.output is None:
        return None
    path = Path(arguments.output).expanduser().absolute()
    if not path.name.lower().endswith((".json", ".gz", ".html")):
        raise LaunchError(f"-o takes NAME.zeroscope.json, NAME.zeroscope.json.gz or NAME.html, not {arguments.output}")
    if path.is_dir():
        raise LaunchError(f"cannot write {arguments.output}: it is a folder")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise LaunchError(f"cannot write {arguments.output}: {path.parent} is not a folder that can be written to")
    return path


def add_program(parser: ArgumentParser) -> None:
    """`(SCRIPT | -m MODULE) [ARGS]`. Every word after the script or module is passed to it."""
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("words", nargs=REMAINDER, metavar="SCRIPT|MODULE [ARGS]", help="the program and its arguments")


def program_from(arguments: Namespace) -> Script | Module:
    from zeroscope.launch.program.targets import program_for

    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        raise LaunchError("name a script to run, or a module after -m")
    return program_for(words, arguments.module)
