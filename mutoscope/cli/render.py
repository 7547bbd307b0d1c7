from pathlib import Path
from typing import Any

from mutoscope.cli.flags import ENGINE, REQUEST, Output, Plot, Prompt, Report, with_flags


@with_flags(fields=REQUEST, engine=ENGINE)
def render(
    *,
    prompt: Prompt = None,
    fields: dict[str, Any],
    engine: dict[str, Any],
    output: Output = Path("video.mp4"),
    report: Report = None,
    plot: Plot = None,
) -> None:
    """Render one video, and print its path. Run again, it resumes, or renders only the shots that changed."""
    from mutoscope.cli.local import Outputs, checked, render_to
    from mutoscope.models.resolve import resolve

    spec, request = checked({"prompt": prompt, **fields}, engine)
    resolve(spec, request)  # refuses what the model cannot do, before its weights load
    render_to(Outputs(output, report, plot), spec, request, engine)
