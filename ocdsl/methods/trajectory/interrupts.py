"""CasADi turns a Ctrl-C into a warning, a failed solve or another error. These give it back."""

import contextlib
import io
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_pressed = threading.Event()


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """However the work within ends after a Ctrl-C, a KeyboardInterrupt comes out."""
    previous = signal.getsignal(signal.SIGINT)
    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def remember(number: int, frame: FrameType | None) -> None:
        try:
            previous(number, frame)
        except KeyboardInterrupt:
            _pressed.set()
            raise

    signal.signal(signal.SIGINT, remember)
    try:
        with _checked():
            yield
    finally:
        signal.signal(signal.SIGINT, previous)
        _pressed.clear()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Around a solver: its warnings are dropped, and a Ctrl-C ends the work at once."""
    with _checked(), contextlib.redirect_stderr(io.StringIO()):
        yield


@contextlib.contextmanager
def _checked() -> Iterator[None]:
    try:
        yield
    finally:
        if _pressed.is_set():
            raise KeyboardInterrupt from None
