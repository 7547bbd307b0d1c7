import json
from typing import Annotated

import typer


def models(as_json: Annotated[bool, typer.Option("--json", help="One JSON object a line.")] = False) -> None:
    """List the known checkpoints, with what each can do and its defaults."""
    from mutoscope.models.table import MODELS

    rows = [("ALIAS", "FROM", "SIZE", "FRAMES", "FPS", "STEPS", "SOURCE")]
    for spec in MODELS.values():
        summary = spec.summary()
        if as_json:
            print(json.dumps({"id": spec.name, "source": spec.origin, **summary}))
        defaults = (str(summary["defaults"][key]) for key in ("size", "num_frames", "fps", "num_inference_steps"))
        rows.append((spec.name, ", ".join(summary["tasks"]), *defaults, spec.origin))  # type: ignore[arg-type]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in [] if as_json else rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
