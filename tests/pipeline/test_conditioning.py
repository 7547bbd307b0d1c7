import numpy as np
import torch
from diffusers import WanVideoToVideoPipeline

from mutoscope import Engine, VideoRequest
from mutoscope.models.resolve import resolve
from mutoscope.pipeline.clip import ClipRenderer
from mutoscope.pipeline.conditioning import Clip
from mutoscope.pipeline.preview import Previews
from mutoscope.pipeline.vae import to_pixels
from tests.support.checkpoints import assert_same, stock_frames


@torch.no_grad()
def test_a_clip_that_starts_from_part_noise_matches_diffusers(tiny):
    pipeline, folder = tiny("t2v")
    engine = Engine.load(folder, device="cpu")
    source = torch.rand(5, 32, 32, 3, generator=torch.Generator().manual_seed(0))
    options = {"height": 32, "width": 32, "num_inference_steps": 5, "guidance_scale": 1.0}

    request = resolve(engine.spec, VideoRequest(prompt="a", num_frames=5, **options))
    renderer = ClipRenderer(engine._parts, request, Previews(engine._parts.vae, None))
    items = renderer.render(Clip("a", 3, 5, source=source, strength=0.6))
    ours = np.concatenate([to_pixels(item) for item in items if isinstance(item, torch.Tensor)])

    parts = {name: getattr(pipeline, name) for name in ("tokenizer", "text_encoder", "transformer", "vae", "scheduler")}
    stock = WanVideoToVideoPipeline(**parts)
    stock.set_progress_bar_config(disable=True)
    assert_same(ours, stock_frames(stock, "a", 3, video=source.permute(0, 3, 1, 2), strength=0.6, **options))
