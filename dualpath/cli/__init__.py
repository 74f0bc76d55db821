"""The `dualpath` command. Exit status: 0 success, 1 a mismatch, 2 bad usage or input."""

import argparse
import signal
from collections.abc import Sequence

from rich.console import Console

import dualpath
from dualpath.cli import bench, compare, info, precompile, report
from dualpath.cli.common import check_destination


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # As a program, it ends quietly when its reader does.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    parser = argparse.ArgumentParser(prog="dualpath", description=dualpath.__doc__)
    parser.add_argument("--version", action="version", version=f"dualpath {dualpath.__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    for command in (info, compare, bench, precompile, report):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    options = parser.parse_args(argv)
    try:
        check_destination(getattr(options, "json", None))
        return int(options.run(options))
    except (OSError, ValueError, dualpath.UnsupportedError) as error:
        Console(stderr=True, markup=False, highlight=False, soft_wrap=True).print(
            f"dualpath: {error}"
        )
        return 2
