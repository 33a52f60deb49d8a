"""A progress bar on standard error, which appears only when the work turns out to be long."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from ocdsl.methods.method import Progress

_PATIENCE = 1.0  # seconds


@contextmanager
def progress_bar() -> Iterator[Progress]:
    due = time.monotonic() + _PATIENCE
    with ExitStack() as stack:

        @cache
        def bar() -> Progress:
            from rich import progress
            from rich.console import Console

            columns = (
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TimeElapsedColumn(),
            )
            display = stack.enter_context(
                progress.Progress(*columns, console=Console(stderr=True), transient=True)
            )
            display.console.show_cursor()  # Ctrl-C would leave it hidden
            task = display.add_task("", total=None)
            return lambda label, done, total: display.update(
                task, description=label, completed=done, total=total
            )

        def report(label: str, done: float, total: float | None) -> None:
            if time.monotonic() > due and sys.stderr.isatty():
                bar()(label, done, total)

        yield report
