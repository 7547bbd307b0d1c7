import math

import pytest
import torch

from mutoscope import VideoRequest
from mutoscope.media.quality import psnr
from mutoscope.pipeline.step_cache import StepCache

PROMPT = "a red ball moving left on a black background"


def test_the_step_cache_skips_steps_and_keeps_the_picture(demo):
    request = {"prompt": PROMPT, "seed": 1, "num_inference_steps": 50}
    plain, cached = (demo.render(VideoRequest(**request, step_cache=on)) for on in (False, True))
    assert plain.report["cached_steps"] == 0 and cached.report["cached_steps"] >= 23
    assert 35 < psnr(plain.frames, cached.frames) < float("inf")


@pytest.mark.parametrize(("threshold", "longest"), [(0.0, 0), (0.03, 1), (None, 3), (0.5, 4)])
def test_the_threshold_sets_how_many_steps_in_a_row_are_skipped(threshold, longest):
    cache, pattern = StepCache(40, 1, threshold), ""
    for step in range(40):
        skipped = cache.decide(step)
        if not skipped:
            cache.residuals[0].value = torch.full((4,), math.exp(0.02 * step))  # it changes by 2% a step
        cache.observe(step)
        pattern += "s" if skipped else " "
    assert max(map(len, pattern.split()), default=0) == longest
