"""What Self-Forcing's own pipeline computes on a tiny random model, through our loader and sampler."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from mutoscope import VideoRequest
from mutoscope.attention._dense import dense_attention
from mutoscope.extend.rollout import Rollout
from mutoscope.models.resolve import resolve
from mutoscope.models.spec import Causal
from mutoscope.models.table import MODELS
from mutoscope.pipeline.components import build_transformer
from mutoscope.pipeline.sampling import make_sampler
from mutoscope.pipeline.stored_weights import StoredWeights
from mutoscope.pipeline.transformer import Transformer
from tests.support.files import ROOT

PATH = ROOT / "tests/data/causal-rollouts.safetensors"
with safe_open(PATH, "pt") as file:
    CASES = {name: json.loads(text) for name, text in file.metadata().items()}
CONFIG = CASES.pop("transformer")


@pytest.mark.parametrize("case", sorted(CASES))
@torch.no_grad()
def test_a_recorded_rollout(case, tmp_path):
    tensors, spec = load_file(PATH), MODELS["self-forcing"]
    state = {name.removeprefix("weights."): value for name, value in tensors.items() if name.startswith("weights.")}
    torch.save({spec.weights.key: state}, tmp_path / "model.pt")
    stored = StoredWeights(tmp_path / "model.pt", "transformer", spec.weights.key)
    model = Transformer.adopt(build_transformer(stored, CONFIG, torch.float32))
    causal = Causal(**{name: CASES[case][name] for name in ("block", "window", "sink")}, absolute=True)
    rollout = Rollout(model, causal, tensors["text"][None], dense_attention, torch.float32)

    request, blocks = resolve(spec, VideoRequest(prompt="-")), []
    for noise, renoise in zip(tensors[f"{case}.noise"].split(causal.block), tensors[f"{case}.renoise"], strict=True):
        sampler = make_sampler(request, spec.levels, {}, iter(renoise.transpose(1, 2)[:, None]).__next__)
        *_, clean = rollout.block(noise.transpose(0, 1)[None], sampler)
        blocks.append(clean[0].transpose(0, 1))
    torch.testing.assert_close(torch.cat(blocks), tensors[f"{case}.latents"], atol=1e-4, rtol=0)
