"""Limits the time spent on plots, which take seconds and would otherwise follow every epoch."""

import time
from collections.abc import Callable
from typing import Any

_MAX_TIME_FRACTION = 0.01


class LoggerWithoutPlots:
    """nnU-Net's logger, except that its requests for a plot are ignored."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)

    def plot_progress_png(self, output_directory: str) -> None:
        pass


class PlotSchedule:
    """Calls `plot` after the first epoch, and then as often as keeps it within 1 % of the time.

    Attributes:
        next_time: The `time.monotonic` from which the next plot is due.
    """

    def __init__(self, plot: Callable[[], None]) -> None:
        self.next_time = time.monotonic()
        self._plot = plot
        self._is_outdated = False

    def add_epoch(self) -> None:
        self._is_outdated = True
        if time.monotonic() >= self.next_time:
            self.flush()

    def flush(self) -> None:
        """Plots now, unless the plots already show the last epoch."""
        if self._is_outdated:
            start = time.monotonic()
            self._plot()
            self._is_outdated = False
            self.next_time = start + (time.monotonic() - start) / _MAX_TIME_FRACTION
