"""The run options as they are typed, on the command line and after `%%zeroscope` alike."""

from __future__ import annotations

from argparse import REMAINDER, ArgumentParser, Namespace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path

    from zeroscope.launch.options import Options
    from zeroscope.launch.program.targets import Module, Script


def add_verdict_options(parser: ArgumentParser) -> None:
    parser.add_argument("--strict", action="store_true", help="let warnings fail the run too")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="KIND[:PATTERN]",
        help="set aside findings of a kind, on all weights or on those that match (repeatable)",
    )
    parser.add_argument("--checksums", action="store_true", help="record sums of weights and outputs, for `compare`")
    parser.add_argument(
        "--emulate-cuda", action="store_true", help="use the CPU, and tell the program that it has a GPU for each rank"
    )


def add_run_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--ranks", type=int, metavar="N", help="the number of ranks (default: one for each GPU, at least 2)")
    add("-o", "--output", metavar="FILE", help="save the trace (NAME.zeroscope.json[.gz]) or its page (NAME.html)")
    add("--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto: GPUs when there is one for each rank")
    add("--config-file", "--config_file", metavar="YAML", help="accelerate's configuration; -n overrides its count")
    add("--timeout", type=float, metavar="S", help="end the run after S seconds")
    add("--hang-after", type=float, metavar="S", help="end the run when no rank has made progress for S seconds")
    add("--keep-going", action="store_true", help="repair unguarded uses where that is safe, to find the next ones")
    add_verdict_options(parser)
    add(
        "--break",
        dest="breaks",
        action="append",
        default=[],
        metavar="SPEC",
        help="pause at finding, exception, module:PATTERN, gather:PATTERN, release:PATTERN, step:N or line:N"
        " (repeatable)",
    )
    add("--cold", action="store_true", help="start each rank as a new interpreter, with no shared imports")
    add("--chatter", action="store_true", help="show the libraries' log lines, which are otherwise folded away")


def options_from(arguments: Namespace) -> Options:
    from zeroscope.launch.options import Options

    return Options(
        arguments.ranks, arguments.device, arguments.timeout, arguments.hang_after, arguments.keep_going,
        arguments.strict, tuple(arguments.ignore), arguments.checksums, tuple(arguments.breaks), arguments.cold,
        arguments.config_file, arguments.emulate_cuda,
    )  # fmt: skip


def output_from(arguments: Namespace) -> Path | None:
    """Where `-o` points, checked before the run so that a long one is not lost to a typing error."""
    import os
    from pathlib import Path

    from zeroscope.launch.options import LaunchError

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
    """`(SCRIPT | -m MODULE) [ARGS]`: everything after the script or module is its own."""
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("words", nargs=REMAINDER, metavar="SCRIPT|MODULE [ARGS]", help="the program and its arguments")


def program_from(arguments: Namespace) -> Script | Module:
    from zeroscope.launch.options import LaunchError
    from zeroscope.launch.program.targets import program_for

    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        raise LaunchError("name a script to run, or a module after -m")
    return program_for(words, arguments.module)
