from pathlib import Path
from typing import Any

from mutoscope.cli.flags import ENGINE, REQUEST, Output, with_flags, without


@with_flags(fields=without(REQUEST, "attention"), engine=ENGINE)
def compare(prompt: str, fields: dict[str, Any], engine: dict[str, Any], output: Output = Path("compare.mp4")) -> None:
    """Render dense and sparse from one seed, print how they differ, and write them side by side."""
    import numpy as np

    from mutoscope.cli.local import describe_fidelity, load_engine, plan, progress_bar
    from mutoscope.errors import RenderError
    from mutoscope.media.files import prepare_output
    from mutoscope.media.quality import psnr, ssim
    from mutoscope.media.video import Video, collect

    request = plan({"prompt": prompt, **fields}, engine)
    prepare_output(output)
    loaded = load_engine(request.model, engine)
    if loaded._parts.kernels is None:
        raise RenderError(
            "no sparse kernel works on this device, so there is nothing to compare; see `mutoscope doctor`"
        )
    # One step first, so that neither side is charged for compiling or for encoding the prompt.
    warm_up = {"attention": "sparse", "num_inference_steps": 1}
    videos = []
    for label, changes in (
        ("warm-up", warm_up),
        ("dense", {"attention": "dense"}),
        ("sparse", {"attention": "sparse"}),
    ):
        with progress_bar(label) as advance:
            videos.append(collect(loaded.generate(request.model_copy(update=changes)), advance))
    _, dense, sparse = videos
    Video(np.concatenate([dense.frames, sparse.frames], 2), request.fps, {}).save(output)

    slow, fast = (video.report["timings"]["total"] for video in (dense, sparse))
    print(f"seed    {request.seed}")
    print(f"PSNR    {psnr(dense.frames, sparse.frames):.2f} dB")
    print(f"SSIM    {ssim(dense.frames, sparse.frames):.4f}")
    print(f"dense   {slow:.2f} s")
    print(f"sparse  {fast:.2f} s ({slow / fast:.2f}x), {describe_fidelity(sparse.report['fidelity'])}")
    print(f"video   {output} (dense on the left)")
