"""`zeroscope record`: run a program as one rank under any launcher, and write its stream."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from zeroscope.api.options import add_program, add_record_options, options_from, program_from


def configure(parser: ArgumentParser) -> None:
    parser.usage = "zeroscope record -o DIR [options] (SCRIPT | -m MODULE) [ARGS]"
    parser.epilog = "For example: torchrun --nproc-per-node 8 -m zeroscope record -o runs train.py"
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder for this rank's stream")
    help = "watch steady steps at little cost, and keep the stream small; to leave on in production"
    parser.add_argument("--light", action="store_true", help=help)
    add_record_options(parser)
    add_program(parser)


def execute(arguments: Namespace) -> int:
    from dataclasses import replace

    from zeroscope.api.record import record_program

    program = program_from(arguments)
    launched = replace(program, arguments=(*arguments.launcher_words, *program.arguments))
    return record_program(arguments.output, launched, program.words, options_from(arguments), arguments.light)
