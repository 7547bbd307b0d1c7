"""A batch's progress: one bar for the whole, with the time left, and one for each video under way."""

import logging
import time
from datetime import timedelta

from rich.progress import Progress, TaskID

from mutoscope.batch.plan import Item
from mutoscope.request import rough_work

log = logging.getLogger(__name__)


class Bars:
    def __init__(self, display: Progress, items: list[Item]) -> None:
        self._display, self._count, self._done = display, len(items), 0
        self._total, self._finished = sum(rough_work(item.settings) for item in items), 0.0
        self._whole = display.add_task(f"0 of {self._count}", total=self._total)
        self._running: dict[str, tuple[TaskID, float]] = {}
        self._began: float | None = None

    def advance(self, item: Item, stage: str, fraction: float) -> None:
        if not stage.endswith(item.settings["model"]):  # loading says nothing of the pace
            self._began = self._began or time.monotonic()
        task = self._running[item.output][0] if item.output in self._running else self._display.add_task("", total=1)
        self._running[item.output] = task, fraction * rough_work(item.settings)
        self._display.update(task, completed=fraction, description=f"{item.output[:40]}: {stage[:40]}")
        self._update()

    def finish(self, item: Item) -> None:
        if running := self._running.pop(item.output, None):
            self._display.remove_task(running[0])
        self._done, self._finished = self._done + 1, self._finished + rough_work(item.settings)
        self._update()
        if not self._display.console.is_terminal:  # a log shows no bars
            elapsed = time.monotonic() - (self._began or time.monotonic())
            left = timedelta(seconds=round(elapsed * (self._total / self._finished - 1)))
            log.info("%d of %d, ETA %s: %s", self._done, self._count, left, item.output)

    def _update(self) -> None:
        completed = self._finished + sum(work for _, work in self._running.values())
        self._display.update(self._whole, completed=completed, description=f"{self._done} of {self._count}")
