"""Render a batch on this machine's devices, side by side."""

import json
import os
import queue
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from typing import IO, Any, cast

from mutoscope.batch.bars import Bars
from mutoscope.batch.folder import Folder
from mutoscope.batch.plan import Item
from mutoscope.worker.devices import device_environment


class _Lane:
    """A device's process, so that a crash costs one video."""

    def __init__(self, device: str, devices: list[str], answers: "queue.Queue[tuple[_Lane, Any]]") -> None:
        self.device, self.item = device, cast(Item | None, None)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "mutoscope.batch.renderer"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | device_environment(device, devices),
            process_group=0,  # Ctrl-C comes to us alone
        )
        self._tasks = cast(IO[bytes], self._process.stdin)
        threading.Thread(target=self._read, args=(answers,), daemon=True).start()

    def give(self, item: Item, task: dict[str, Any]) -> None:
        self.item = item
        with suppress(BrokenPipeError):  # its reader reports the death
            self._tasks.write(json.dumps(task, default=str).encode() + b"\n")
            self._tasks.flush()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(BrokenPipeError):
            self._tasks.close()

    def _read(self, answers: "queue.Queue[tuple[_Lane, Any]]") -> None:
        for line in cast(IO[bytes], self._process.stdout):
            with suppress(ValueError):
                answers.put((self, json.loads(line)))
        answers.put((self, {"died": self._process.wait()}))


def render_locally(items: list[Item], folder: Folder, bars: Bars, devices: list[str], loading: dict[str, Any]) -> None:
    # Models go one after another, so that each loads once on each device.
    models = {model: order for order, model in enumerate(dict.fromkeys(item.settings["model"] for item in items))}
    waiting = deque(sorted(items, key=lambda item: (models[item.settings["model"]], -item.settings["priority"])))
    answers: queue.Queue[tuple[_Lane, Any]] = queue.Queue()
    lanes = [_Lane(device, devices, answers) for device in devices[: len(items)]]

    def next_for(lane: _Lane) -> None:
        lane.item = None
        if waiting:
            item, options = waiting.popleft(), loading | {"device": lane.device.partition(":")[0]}
            lane.give(item, {"settings": item.settings, "path": folder.staging(item), "loading": options})

    try:
        for lane in lanes:
            next_for(lane)
        while any(lane.item for lane in lanes):
            lane, answer = answers.get()
            if (item := lane.item) is None or lane not in lanes:
                continue
            if "stage" in answer:
                bars.advance(item, f"{lane.device} {answer['stage']}", answer["fraction"])
                continue
            if "died" in answer:
                answer = {
                    "error": ("worker_lost", f"its process died, with status {answer['died']}. Out of memory?"),
                    "fresh": True,
                }
            # After a CUDA error, the process's context is ruined.
            if waiting and (answer.get("fresh") or "CUDA error" in str(answer.get("error"))):
                lane.stop()
                lanes.remove(lane)
                lanes.append(lane := _Lane(lane.device, devices, answers))
            next_for(lane)  # first, so that the device does not wait for the disk
            if "report" in answer:
                folder.complete(item, answer["report"], device=lane.device)
            else:
                folder.fail(item, *answer["error"])
            bars.finish(item)
    finally:
        for lane in lanes:
            lane.stop()
