from pathlib import Path
from typing import Any

from mutoscope.cli.flags import ENGINE, REQUEST, Output, Plot, Report, with_flags, without


@with_flags(fields=without(REQUEST, "input_reference", "shots"), engine=ENGINE)
def extend(
    video: Path,
    prompt: str,
    fields: dict[str, Any],
    engine: dict[str, Any],
    output: Output = Path("extended.mp4"),
    report: Report = None,
    plot: Plot = None,
) -> None:
    """Continue a video by --seconds. The result keeps its size, rate, colours and sound."""
    from mutoscope.cli.local import Outputs, checked, render_to
    from mutoscope.extend.origin import follow_file

    spec, request = checked({"prompt": prompt, **fields}, engine)
    request, continuation = follow_file(spec, request, video, output)
    render_to(Outputs(output, report, plot), spec, request, engine, continuation)
