"""Against the published recipes, written out on stock diffusers' modules."""

import copy
import math
import shutil
from dataclasses import replace

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from diffusers.models.transformers import transformer_wan
from safetensors.torch import load_file, save_file

from mutoscope import Engine, VideoRequest
from mutoscope.models.lookup import find_model
from mutoscope.models.spec import HubFile
from mutoscope.models.table import MODELS
from tests.support.checkpoints import assert_same, stock_frames

GRID = (5, 6, 9)


def plain_vsa(q, k, v, gate, density):
    t, h, w = torch.meshgrid(*map(torch.arange, GRID), indexing="ij")
    tile = ((t // 4) * 100 + (h // 4) * 10 + w // 4).flatten().unique(return_inverse=True)[1]
    pool = torch.nn.functional.one_hot(tile).T / tile.bincount()[:, None]
    q, k, v, gate = (x[0].transpose(0, 1) for x in (q, k, v, gate))
    scores = (pool @ q) @ (pool @ k).mT / q.shape[-1] ** 0.5
    kept = scores >= scores.topk(math.ceil(density * len(pool))).values[..., -1:]
    fine = torch.nn.functional.scaled_dot_product_attention(q, k, v, kept[:, tile][:, :, tile])
    return (fine + gate * (scores.softmax(-1) @ (pool @ v))[:, tile]).transpose(0, 1)[None]


@pytest.mark.parametrize(("attention", "density"), [("auto", 0.2), ("dense", 1)])
@torch.no_grad()
def test_fastwan_runs_its_sampler_and_vsa_with_its_gates(tiny, tmp_path, monkeypatch, attention, density):
    pipeline, gates, pending = copy.deepcopy(tiny("t2v")[0]), {}, []
    for index, block in enumerate(pipeline.transformer.blocks):
        gate = torch.nn.Linear(48, 48)
        gates |= gate.state_dict(prefix=f"blocks.{index}.to_gate_compress.")
        block.attn1.register_forward_pre_hook(
            lambda _, args, gate=gate: pending.append(gate(args[0]).unflatten(2, (2, -1)))
        )
    weights = shutil.copytree(tiny("t2v")[1], tmp_path / "fast") / "transformer/diffusion_pytorch_model.safetensors"
    save_file(load_file(weights) | gates, weights)
    index = tmp_path / "fast/model_index.json"
    index.write_text(index.read_text().replace("WanPipeline", "WanDMDPipeline"))
    request = VideoRequest(prompt="a ball", seed=1, size="144x96", num_frames=17, attention=attention)
    video = Engine.load(tmp_path / "fast", device="cpu").render(request)

    stock = transformer_wan.dispatch_attention_fn

    def dispatch(q, k, v, **options):
        return plain_vsa(q, k, v, pending.pop(), density) if pending else stock(q, k, v, **options)

    monkeypatch.setattr(transformer_wan, "dispatch_attention_fn", dispatch)
    text = pipeline.encode_prompt("a ball", do_classifier_free_guidance=False, max_sequence_length=512)[0]
    generator, clean = torch.Generator().manual_seed(1), 0
    for sigma in (1, 0.757, 0.522):
        x = (1 - sigma) * clean + sigma * torch.randn(1, 16, 5, 12, 18, generator=generator)
        clean = x - sigma * pipeline.transformer(x, torch.tensor([1000.0 * sigma]), text).sample
    mean, std = (torch.tensor(pipeline.vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
    assert_same(
        video.frames, (pipeline.vae.decode(clean * std + mean).sample[0].permute(1, 2, 3, 0).numpy() + 1) * 127.5
    )


def test_a_four_step_preset_puts_one_lora_on_each_expert(tiny, tmp_path, monkeypatch):
    pipeline, local = copy.deepcopy(tiny("a14b")[0]), find_model(str(tiny("a14b")[1]))
    preset = MODELS["wan2.2-t2v-4step"]
    for file, model in zip(preset.loras, (pipeline.transformer, pipeline.transformer_2), strict=True):
        (tmp_path / file.path).parent.mkdir(exist_ok=True)
        save_file({"head.head.diff_b": (change := torch.randn(64))}, tmp_path / file.path)
        model.proj_out.bias.data += change
    loras = tuple(HubFile(str(tmp_path), file.path) for file in preset.loras)
    monkeypatch.setitem(MODELS, preset.name, replace(preset, source=local.source, dims=local.dims, loras=loras))
    video = Engine.load(preset.name, device="cpu").render(
        VideoRequest(prompt="a ball", seed=1, size="32x32", num_frames=5)
    )

    pipeline.scheduler = scheduler = FlowMatchEulerDiscreteScheduler(shift=5.0)
    schedule = scheduler.set_timesteps
    scheduler.set_timesteps = lambda *_, **__: schedule(sigmas=[1, 0.75, 0.5, 0.25])
    assert_same(video.frames, stock_frames(pipeline, "a ball", 1, width=32, height=32, num_frames=5, guidance_scale=1))
