"""The command line: a thin layer over the Python API."""

import io
import os
import signal
import sys
from typing import TextIO


def main() -> None:
    # Ctrl-C ends the process at once, even inside a solver or LLVM. Only the writing of a file holds it off.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    results = sys.stdout = _Output(sys.stdout)
    sys.stderr = _Output(sys.stderr)

    from ocdsl.cli.commands import app

    try:
        app(prog_name="ocdsl")
    except SystemExit:
        if results.failure is None or isinstance(results.failure, BrokenPipeError):
            raise
        print(f"error: cannot write to standard output: {results.failure.strerror}", file=sys.stderr)
        sys.exit(2)


class _Output(io.TextIOWrapper):
    """A standard stream whose failure does not stop the command, which may still have files to write."""

    failure: OSError | None = None

    def __init__(self, stream: TextIO | None) -> None:
        # A terminal that lacks λ or ± still gets the answer.
        buffer, encoding = (stream.buffer, stream.encoding) if stream else (io.BytesIO(), "utf-8")
        super().__init__(buffer, encoding, errors="backslashreplace")

    def write(self, text: str) -> int:
        try:
            super().write(text)
            self.flush()
        except OSError as error:
            self.failure = error
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())
        return len(text)
