"""A whole study's progress and the time that it has left, beside the bars of its runs."""

import dataclasses
import datetime
import threading
import time

from jaxformer.training.progress import Display, ProgressBar

_CHECKING, _TRAINING = "Checking variants", "Whole study"


class StudyProgress:
    """Counts work in FLOPs, since the runs of a ladder differ greatly in length."""

    def __init__(self, display: Display) -> None:
        self.display, self._lock = display, threading.Lock()
        self._began = time.monotonic()
        self._runs = self._ended = 0
        self._left = self._done = self._done_before = 0.0
        self._rate: float | None = None
        self._open_ended = False

    def checking(self, done: int, total: int) -> None:
        """Shows that `done` of the checks have ended."""
        if done == 0:
            self._began = time.monotonic()
        if done == total:
            self.display.remove(_CHECKING)
            return
        spent = time.monotonic() - self._began
        left = f"about {clock(spent / done * (total - done))} left" if done else ""
        self._show(_CHECKING, done, total, left)

    def expect(self, runs: int, flops: float, open_ended: bool) -> None:
        """Says what is yet to be trained. open_ended: whether more seeds may be added to it."""
        self._runs, self._left, self._open_ended = self._ended + runs, flops, open_ended

    def start_size(self) -> None:
        """Measures the speed anew, since a larger model makes better use of the hardware."""
        self._began, self._done_before = time.monotonic(), self._done

    def advance(self, flops: float, ended: int = 0) -> None:
        """Counts some training, and the runs that have ended with it."""
        with self._lock:
            self._done, self._left = self._done + flops, max(self._left - flops, 0)
            self._ended += ended
            measured = self._done - self._done_before
            # A size starts with compiling, so its first few steps say little about its speed.
            if measured > 0 and (ended or measured > 0.02 * self._left):
                self._rate = measured / max(time.monotonic() - self._began, 1e-9)
            text = f"runs, {self._done / (self._done + self._left or 1):.0%} of the FLOPs"
            if self._rate:
                hedge = "at least" if self._open_ended else "about"
                text += f", {hedge} {clock(self._left / self._rate)} left"
            self._show(_TRAINING, self._ended, max(self._runs, self._ended), text)

    def _show(self, name: str, done: int, total: int, text: str) -> None:
        self.display.status(name, done, total, text)
        self.display.line(name, f"{done}/{total}  {text}".rstrip())


@dataclasses.dataclass(frozen=True)
class CountedBar(ProgressBar):
    """A run's bar, whose steps also count towards the study's."""

    study: StudyProgress
    flops_per_step: float
    reached: list[int] = dataclasses.field(default_factory=lambda: [0])

    def update(self, step: int, loss: float, tokens_per_second: float, left: float) -> None:
        super().update(step, loss, tokens_per_second, left)
        self.study.advance((step - self.reached[0]) * self.flops_per_step)
        self.reached[0] = step


def clock(seconds: float) -> str:
    """As in 1:05:09."""
    return str(datetime.timedelta(seconds=round(min(seconds, 1e10))))
