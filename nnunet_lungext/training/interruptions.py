"""When a training saves: every few minutes, and before it gives way to SIGTERM, Ctrl-C or SIGUSR1."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_ONE_PRESS_SECONDS = 1


class StopRequests:
    """Holds SIGTERM and Ctrl-C back until the state can be saved. A second Ctrl-C gets through at once.

    Attributes:
        received: The first signal that was held back, or 0.
        after_epoch: Whether SIGUSR1 has asked for a stop at the end of the epoch.
    """

    def __init__(self) -> None:
        self.received = 0
        self.after_epoch = False
        self._held_signals: list[signal.Signals] = []
        self._trainer_pid = os.getpid()
        self._first_ctrl_c: float | None = None

    def _note(self, number: int, frame: FrameType | None) -> None:
        # A forked process inherits this handler, and whoever ends it would wait for ever.
        if os.getpid() != self._trainer_pid:
            os._exit(128 + number)
        if number == signal.SIGINT:
            self._first_ctrl_c = self._first_ctrl_c or time.monotonic()
            # A launcher passes on the same Ctrl-C that the terminal has just sent.
            if time.monotonic() - self._first_ctrl_c > _ONE_PRESS_SECONDS:
                raise KeyboardInterrupt
        self.received = self.received or number

    def _note_sigusr1(self, number: int, frame: FrameType | None) -> None:
        self.after_epoch = True

    def install_handlers(self) -> None:
        """Handles SIGUSR1, and within `held_back` its signals. Call it after each step that may have compiled kernels.

        Triton's compiler installs native handlers that discard these signals, and Python cannot detect that.
        """
        if threading.current_thread() is not threading.main_thread():
            return
        if hasattr(signal, "SIGUSR1"):
            signal.signal(signal.SIGUSR1, self._note_sigusr1)
        for number in self._held_signals:
            signal.signal(number, self._note)

    @contextmanager
    def held_back(self) -> Iterator[None]:
        # Under -num_gpus, a SIGTERM to the parent reaches the ranks as SIGINT.
        numbers = [number for number in (signal.SIGTERM, signal.SIGINT) if signal.getsignal(number) != signal.SIG_IGN]
        may_handle = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._note) for number in numbers if may_handle}
        self._held_signals = list(before)
        try:
            yield
        finally:
            self._held_signals = []
            for number, handler in before.items():
                signal.signal(number, handler)


class SaveTimer:
    """Says when to save, so that no more than some minutes lie between two saves."""

    def __init__(self, minutes: float) -> None:
        self._seconds = 60 * minutes
        self._longest_gap = 0.0
        self.restart()

    def restart(self) -> None:
        self._started = self._asked = time.monotonic()

    def is_due(self) -> bool:
        """Whether the next chance might come too late."""
        now = time.monotonic()
        self._longest_gap = max(now - self._asked, self._longest_gap)
        self._asked = now
        # One long stall, such as compiling, must not cause a save after every later step.
        return now - self._started + min(self._longest_gap, self._seconds / 2) >= self._seconds
