"""The command line: a thin layer over the Python API."""

import io
import sys


def main() -> None:
    from ocdsl.cli.commands import app

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(
                errors="backslashreplace"
            )  # a terminal that lacks λ or ± still gets the answer
    app(prog_name="ocdsl")
