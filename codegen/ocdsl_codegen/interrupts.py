"""Work that a Ctrl-C must not cut in two."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uninterrupted(*, even_to_exit: bool = False) -> Iterator[None]:
    """A Ctrl-C takes effect when the work is done, and a second one at once.

    One that ends the process, rather than raising an exception, waits only if `even_to_exit`.
    """
    previous = signal.getsignal(signal.SIGINT)
    waits = callable(previous) or (even_to_exit and previous is signal.SIG_DFL)
    if not waits or threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed = False

    def remember(*_: object) -> None:
        nonlocal pressed
        if pressed:
            raise KeyboardInterrupt
        pressed = True

    signal.signal(signal.SIGINT, remember)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if pressed:
            signal.raise_signal(signal.SIGINT)
