from pathlib import Path
from typing import Any

from mutoscope.cli.flags import ENGINE, REQUEST, Output, Plot, Report, with_flags, without


@with_flags(fields=without(REQUEST, "input_reference"), engine=ENGINE)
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
    from mutoscope.errors import RequestError
    from mutoscope.extend.run import Origin
    from mutoscope.media.joining import joining
    from mutoscope.media.source import probe
    from mutoscope.models.extension import resolve_extension

    spec, asked = checked({"prompt": prompt, **fields}, engine)
    source = probe(video)
    if output.exists() and output.samefile(video):
        raise RequestError("is the video itself; give another name, so that the original is kept", "output")
    request, added = resolve_extension(spec, asked, source)
    last = source.last_frame()
    writer = joining(output, source, last, added, (request.width, request.height), request.fps)
    render_to(Outputs(output, report, plot), writer, request, engine, seeded="seed" in fields, origin=Origin(last))
