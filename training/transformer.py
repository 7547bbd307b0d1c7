"""The demo's transformer and text encoder, trained by flow matching for text-to-video and a given first frame."""

import random
from pathlib import Path
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mutoscope.pipeline.transformer import Context, Transformer
from training import text
from training.fit import fit
from training.latents import Latents
from training.scenes import SCENES
from training.vae import CHANNELS

BATCH = 16
_PROMPT_TOKENS = 16


def new_transformer() -> Any:
    model: Any = WanTransformer3DModel(
        num_attention_heads=4,
        attention_head_dim=32,
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        text_dim=text.WIDTH,
        freq_dim=64,
        ffn_dim=384,
        num_layers=5,
    )
    nn.init.zeros_(model.proj_out.weight)
    for block in model.blocks:
        block.scale_shift_table.data[:, [2, 5]] += 0.5  # open gates
        # Words must outweigh 500 padding keys.
        nn.init.constant_(block.attn2.norm_q.weight, 1.5)
        nn.init.constant_(block.attn2.norm_k.weight, 1.5)
    return Transformer.adopt(model)


def embed(tokenizer: Any, encoder: Any, scenes: Tensor) -> Tensor:
    """Some wording of each scene, zero-padded as at inference."""
    rng = random.Random(int(torch.randint(2**31, ())))
    prompts = [text.wording(SCENES[scene], rng) for scene in scenes.tolist()]
    tokens = tokenizer(prompts, padding="max_length", max_length=_PROMPT_TOKENS, truncation=True, return_tensors="pt")
    return encoder(tokens.input_ids, tokens.attention_mask).last_hidden_state * tokens.attention_mask[..., None]


def train(data: Latents, steps: int, folder: Path) -> tuple[Any, Any, Any]:
    """The transformer, the tokenizer and the text encoder."""
    torch.manual_seed(0)
    tokenizer = text.new_tokenizer()
    model, encoder = new_transformer(), text.new_encoder(len(tokenizer))
    clips = data.normalised()

    # At 144 tokens, plain bf16 products train several times faster than the CPU's fused attention.
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)

    @torch.compile(dynamic=False, options={"pattern_matcher": False})
    def velocity(x: Tensor, sigma: Tensor, prompt: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16), sdpa_kernel(SDPBackend.MATH):
            return model(x, 1000 * sigma, Context(prompt)).float()

    def loss() -> Tensor:
        batch = torch.randint(len(clips), (BATCH,))
        clean, noise = clips[batch], torch.randn_like(clips[batch])
        # Place and direction are settled at high noise, so most draws land there.
        sigma = torch.sigmoid(0.9 + 1.5 * torch.randn(BATCH, 1)).repeat(1, clean.shape[2])
        given = data.continued[batch] | (torch.rand(BATCH) < 0.15)
        sigma[given, 0] = 0
        level = sigma[:, None, :, None, None]
        x = torch.lerp(clean, noise, level)
        # A chained clip starts from a frame that the model drew, which is never quite clean.
        x[given, :, 0] += (0.3 * torch.rand(BATCH, 1, 1, 1) ** 2 * noise[:, :, 0])[given]
        error = velocity(x, sigma, embed(tokenizer, encoder, data.scenes[batch])) - (noise - clean)
        return (error.square() * (level > 0)).mean()

    fit(nn.ModuleList([model, encoder]), loss, steps, 0.01, folder / "transformer.pt")
    return model.eval(), tokenizer, encoder.eval()
