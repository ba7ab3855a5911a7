"""Ctrl-C and SIGTERM: the first asks the loop to finish its update and save; a second Ctrl-C stops at once."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from truestep.core.messages import say


class Interruption:
    def __init__(self) -> None:
        self.signal = 0

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self.signal = 0
        # Python lets only the main thread handle signals.
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        earlier = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, _: object) -> None:
        if self.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.signal:
            self.signal = number
            # The signal may have arrived in the middle of another write to stderr.
            threading.Thread(target=say, args=("Finishing this update. Press Ctrl-C again to stop at once.",)).start()


def exit_for(number: int) -> NoReturn:
    """Do what the signal would have done, had it not been deferred."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
