from pathlib import Path
from typing import Any

from mutoscope.cli.flags import ENGINE, REQUEST, Output, Plot, Report, with_flags


@with_flags(fields=REQUEST, engine=ENGINE)
def render(
    prompt: str,
    fields: dict[str, Any],
    engine: dict[str, Any],
    output: Output = Path("video.mp4"),
    report: Report = None,
    plot: Plot = None,
) -> None:
    """Render one video, and print its path. A long one that was interrupted resumes when run again."""
    from mutoscope.cli.local import Outputs, checked, render_to
    from mutoscope.models.resolve import resolve

    spec, request = checked({"prompt": prompt, **fields}, engine)
    resolve(spec, request)  # refuses what the model cannot do, before its weights load
    render_to(Outputs(output, report, plot), spec, request, engine)
