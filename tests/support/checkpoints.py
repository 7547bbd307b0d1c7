"""Tiny random checkpoints of each Wan layout, built and saved by diffusers."""

import diffusers
import torch
import transformers

from training.text import new_tokenizer


def randomised(model, scale=0.1):
    """A zero output head would pass any parity test."""
    for parameter in model.parameters():
        parameter.data += scale * parameter.data.std().nan_to_num().clamp(min=0.3) * torch.randn_like(parameter)
    return model.eval()


def tiny_vae(residual, channels=16, width=4):
    newer = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    vae = diffusers.AutoencoderKLWan(
        base_dim=width,
        z_dim=channels,
        dim_mult=[1, 1, 2, 2],
        num_res_blocks=1,
        latents_mean=torch.randn(channels).tolist(),
        latents_std=(1 + torch.rand(channels)).tolist(),
        **(newer if residual else {}),
    )
    return randomised(vae)


def tiny_transformer(**changes):
    config = {"num_attention_heads": 2, "attention_head_dim": 24, "text_dim": 16, "freq_dim": 32, "ffn_dim": 40}
    return randomised(diffusers.WanTransformer3DModel(**{**config, "num_layers": 2, **changes}))


def tiny_pipeline(family, **transformer):
    torch.manual_seed(0)
    tokenizer = new_tokenizer()
    text = transformers.UMT5Config(vocab_size=len(tokenizer), d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2)
    options = {}
    if family.endswith("a14b"):
        options = {"transformer_2": tiny_transformer(**transformer), "boundary_ratio": 0.875}
    pipeline = diffusers.WanPipeline(
        tokenizer=tokenizer,
        text_encoder=randomised(transformers.UMT5EncoderModel(text)),
        vae=tiny_vae(residual=family == "5b"),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        transformer=tiny_transformer(**transformer),
        expand_timesteps=family == "5b",
        **options,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def stock_frames(pipeline, prompt, seed, **options):
    """What diffusers renders, in levels of 255, unrounded."""
    return 255 * pipeline(prompt=prompt, generator=torch.Generator().manual_seed(seed), **options).frames[0]
