"""What a LoRA's key means, in any trainer's spelling: which expert, which layer, and which tensor of it."""

import re
from typing import Literal, NamedTuple

Role = Literal[
    "down",
    "up",
    "up_bias",
    "alpha",
    "diff",
    "diff_b",
    "magnitude",
    "tucker",
    "lokr_w1",
    "lokr_w1_a",
    "lokr_w1_b",
    "lokr_w2",
    "lokr_w2_a",
    "lokr_w2_b",
    "hada_w1_a",
    "hada_w1_b",
    "hada_w2_a",
    "hada_w2_b",
]

# diffusers' names, and Wan's own.
_WAN_NAMES = {
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "condition_embedder.image_embedder.norm1": "img_emb.proj.0",
    "condition_embedder.image_embedder.ff.net.0.proj": "img_emb.proj.1",
    "condition_embedder.image_embedder.ff.net.2": "img_emb.proj.3",
    "condition_embedder.image_embedder.norm2": "img_emb.proj.4",
    "condition_embedder.image_embedder.pos_embed": "img_emb.emb_pos",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
    "to_out.0": "o",
    "add_k_proj": "k_img",
    "add_v_proj": "v_img",
    "norm_added_k": "norm_k_img",
    "norm2": "norm3",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "proj_out": "head.head",
    "scale_shift_table": "modulation",
}
# In VACE's control blocks, where `proj_out` is not the head.
_CONTROL_NAMES = {"proj_in": "before_proj", "proj_out": "after_proj"}
_FLAT_NAMES = {ours.replace(".", "_"): wans.replace(".", "_") for ours, wans in _WAN_NAMES.items()}

_ROLES: dict[str, Role] = {
    "lora_A": "down",
    "lora_down": "down",
    "lora.down": "down",
    "lora_linear_layer.down": "down",
    "lora_B": "up",
    "lora_up": "up",
    "lora.up": "up",
    "lora_linear_layer.up": "up",
    "alpha": "alpha",
    "lora_alpha": "alpha",
    "diff": "diff",
    "diff_m": "diff",  # of the layer's modulation table
    "w_norm": "diff",
    "diff_b": "diff_b",
    "b_norm": "diff_b",
    "lora_magnitude_vector": "magnitude",
    "dora_scale": "magnitude",
    "magnitude": "magnitude",
    "lora_mid": "tucker",
    "lokr_t2": "tucker",
    "hada_t1": "tucker",
    "lokr_w1": "lokr_w1",
    "lokr_w1_a": "lokr_w1_a",
    "lokr_w1_b": "lokr_w1_b",
    "lokr_w2": "lokr_w2",
    "lokr_w2_a": "lokr_w2_a",
    "lokr_w2_b": "lokr_w2_b",
    "hada_w1_a": "hada_w1_a",
    "hada_w1_b": "hada_w1_b",
    "hada_w2_a": "hada_w2_a",
    "hada_w2_b": "hada_w2_b",
}
# What FSDP, torch.compile and activation checkpointing put into a name.
_WRAPPERS = re.compile(r"(_fsdp_wrapped_module|_orig_mod|_checkpoint_wrapped_module)[._]")
_KEY = re.compile(
    rf"(?P<layer>.+?)[._](?P<role>{'|'.join(map(re.escape, _ROLES))})"
    r"(?:\.(?!weight$|bias$)[^.]+)?"  # peft's name for the adapter
    r"(?:\.weight|(?P<bias>\.bias))?"
)
# What trainers call the transformer. It is matched after dots have become underscores.
_PREFIX = re.compile(
    r"(?:(?:(?P<high>transformer_1)|(?P<low>transformer_2|dit2)"
    r"|diffusion_model|base_model|model|module|generator|pipe|dit|transformer|vace(?=_vace)|unet|lora|lycoris)_+)*"
)


class Key(NamedTuple):
    layer: str  # as `flat_name` gives it
    role: Role
    expert: int | None  # where the key itself says


def wan_name(path: str) -> str:
    path = _with_control_names(path)
    for ours, wans in _WAN_NAMES.items():
        path = path.replace(ours, wans)
    return path


def flat_name(path: str) -> str:
    """One spelling for a layer, from diffusers' name, Wan's, or a mix of them, with dots or with underscores."""
    name = f"_{_with_control_names(path).replace('.', '_')}_"
    for ours, wans in _FLAT_NAMES.items():
        name = name.replace(f"_{ours}_", f"_{wans}_")
    if name == "_modulation_":  # diffusers keeps the head's table at the top
        return "head_modulation"
    return name.strip("_")


def _with_control_names(path: str) -> str:
    if path.startswith("vace_blocks"):
        for ours, wans in _CONTROL_NAMES.items():
            path = path.replace(ours, wans)
    return path


def parse_key(key: str) -> Key | None:
    found = _KEY.fullmatch(_WRAPPERS.sub("", key))
    if not found:
        return None
    role = _ROLES[found["role"]]
    if found["bias"]:
        if role != "up":
            return None
        role = "up_bias"
    layer = found["layer"].replace(".", "_")
    if found["role"] == "diff_m":
        layer += "_modulation"
    prefix = _PREFIX.match(layer)
    assert prefix  # it may be empty
    expert = None
    if prefix["high"]:
        expert = 0
    elif prefix["low"]:
        expert = 1
    return Key(flat_name(layer[prefix.end() :]), role, expert)
