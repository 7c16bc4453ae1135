"""Lets Ctrl-C and SIGTERM end a run in good order."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any


@contextmanager
def _handled(numbers: list[signal.Signals], handler: Callable[[int, Any], Any]) -> Iterator[None]:
    """A handler that someone else has set, as Submitit does to requeue a job, stays."""
    with ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) in (signal.SIG_DFL, signal.SIG_IGN, signal.default_int_handler):
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def terminating_gently() -> AbstractContextManager[None]:
    """SIGTERM raises KeyboardInterrupt."""
    return _handled([signal.SIGTERM], signal.default_int_handler)


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """Yields an event that the first signal sets. A second Ctrl-C interrupts at once."""
    asked = threading.Event()

    def ask(number: int, frame: object) -> None:
        if asked.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked.set()

    with _handled([signal.SIGINT, signal.SIGTERM], ask):
        yield asked
