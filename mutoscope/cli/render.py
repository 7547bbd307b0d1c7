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
    from mutoscope.cli.local import Outputs, plan, render_to
    from mutoscope.media.mp4 import mp4_writer

    request = plan({"prompt": prompt, **fields}, engine)
    writer = mp4_writer(output, (request.width, request.height), request.fps)
    render_to(Outputs(output, report, plot), writer, request, engine, seeded="seed" in fields)
