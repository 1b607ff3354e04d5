"""`zeroscope explain`: what a kind of finding means, with wrong and right code."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", metavar="KIND", help="such as unguarded-read; leave it out to list them")


def execute(arguments: Namespace) -> int:
    import difflib

    from zeroscope.analysis.kinds import KINDS
    from zeroscope.cli.report import show, terminal_style
    from zeroscope.launch.options import LaunchError
    from zeroscope.report.terminal import Pen

    pen = Pen(*terminal_style())
    if arguments.kind is None:
        width = max(map(len, KINDS)) + 2
        lines = [line for name, one in KINDS.items() for line in pen.hang(f"{name:<{width}}", one.summary, "bold")]
    elif (lesson := KINDS.get(arguments.kind)) is None:
        near = difflib.get_close_matches(arguments.kind, KINDS, 1)
        hint = f"did you mean {near[0]}?" if near else f"the kinds are {', '.join(KINDS)}"
        raise LaunchError(f"there is no kind of finding called {arguments.kind!r}; {hint}")
    else:
        lines = pen.hang(f"{lesson.name}: ", lesson.summary, "bold")
        for paragraph in lesson.explanation.strip().split("\n\n"):
            lines += ["", *pen.wrap(" ".join(paragraph.split()), pen.width)]
        for title, style, code in (("Wrong", "error", lesson.wrong), ("Right", "good", lesson.right)):
            if code:
                lines += ["", pen.paint(f"{title}:", style)]
                lines += [f"    {pen.paint(line, 'code')}".rstrip() for line in code.strip("\n").splitlines()]
        if lesson.messages:
            lines += ["", pen.paint("Without zeroscope, it shows as:", "bold")]
            lines += [line for message in lesson.messages for line in pen.hang("  - ", message)]
    show("\n".join(lines) + "\n")
    return 0
