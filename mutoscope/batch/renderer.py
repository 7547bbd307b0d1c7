"""A batch's process for one device. It reads a task a line and answers in lines, all JSON, and ends with its input."""

import gc
import json
import os
import queue
import sys
import threading
import time
from typing import Any

from mutoscope.errors import ModelError, explain
from mutoscope.events import Progress
from mutoscope.logs import start_logging

_INTERVAL = 0.2  # seconds between reports of progress


class Renderer:
    def __init__(self, answers: Any) -> None:
        self._answers, self._said = answers, 0.0
        self._model: str | None = None
        self._engine: Any = None

    def run(self, task: dict[str, Any]) -> None:
        try:
            self._say(report=self._render(task))
        except Exception as error:
            self._say(error=explain(error))

    def _render(self, task: dict[str, Any]) -> dict[str, Any]:
        from mutoscope.rendering import render_to_file
        from mutoscope.request import ResolvedRequest

        request = ResolvedRequest.model_validate(task["settings"])
        engine = self._load(request.model, task["loading"])
        return dict(render_to_file(engine, request, task["path"], on_event=self._progress))

    def _load(self, model: str, options: dict[str, Any]) -> Any:
        """One model at a time. One that will not load is not tried again."""
        if model != self._model:
            self._say(stage=f"loading {model}", fraction=0)
            self._engine = None
            gc.collect()
            from mutoscope.engine import Engine

            try:
                self._engine = Engine.load(model, **options)
            except Exception as error:
                self._engine = ModelError(explain(error)[1])
            self._model = model
        if isinstance(self._engine, ModelError):
            raise self._engine
        return self._engine

    def _progress(self, event: object) -> None:
        if isinstance(event, Progress) and time.monotonic() - self._said > _INTERVAL:
            self._say(stage=event.stage, fraction=event.fraction)

    def _say(self, **answer: Any) -> None:
        print(json.dumps(answer), file=self._answers, flush=True)
        self._said = time.monotonic()


def main() -> None:
    start_logging()
    renderer = Renderer(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)  # a library's print must not pass for an answer
    tasks: queue.Queue[bytes] = queue.Queue()

    def read() -> None:
        for line in sys.stdin.buffer:
            tasks.put(line)
        os._exit(0)

    threading.Thread(target=read, daemon=True).start()
    while True:
        renderer.run(json.loads(tasks.get()))


if __name__ == "__main__":
    main()
