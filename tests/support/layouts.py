"""Write diffusers' modules as other tools store them, by walking the structure of the Wan team's own modules.

test_wan_modules.py holds these names to a recording of those modules.
"""

import json

import gguf
import torch
from safetensors.torch import save_file

FP8 = torch.float8_e4m3fn


def _gather(modules):
    """A state dict from {name: module or tensor}."""
    state = {}
    for name, item in modules.items():
        if isinstance(item, torch.Tensor):
            state[name] = item
        elif item is not None:
            state |= item.state_dict(prefix=f"{name}.")
    return {name: tensor.detach().clone() for name, tensor in state.items()}


def wan_transformer(model):
    embedder = model.condition_embedder
    modules = {
        "patch_embedding": model.patch_embedding,
        "text_embedding.0": embedder.text_embedder.linear_1,
        "text_embedding.2": embedder.text_embedder.linear_2,
        "time_embedding.0": embedder.time_embedder.linear_1,
        "time_embedding.2": embedder.time_embedder.linear_2,
        "time_projection.1": embedder.time_proj,
        "head.head": model.proj_out,
        "head.modulation": model.scale_shift_table,
    }
    if image := embedder.image_embedder:
        layers = {0: image.norm1, 1: image.ff.net[0].proj, 3: image.ff.net[2], 4: image.norm2}
        modules |= {f"img_emb.proj.{index}": layer for index, layer in layers.items()}
        modules["img_emb.emb_pos"] = image.pos_embed
    modules["vace_patch_embedding"] = getattr(model, "vace_patch_embedding", None)
    blocks = {f"blocks.{index}": block for index, block in enumerate(model.blocks)}
    blocks |= {f"vace_blocks.{index}": block for index, block in enumerate(getattr(model, "vace_blocks", ()))}
    for place, block in blocks.items():
        own = {"modulation": block.scale_shift_table, "norm3": block.norm2}
        own |= {"before_proj": getattr(block, "proj_in", None), "after_proj": getattr(block, "proj_out", None)}
        own |= {"ffn.0": block.ffn.net[0].proj, "ffn.2": block.ffn.net[2]}
        for name, attn in (("self_attn", block.attn1), ("cross_attn", block.attn2)):
            layers = {"q": attn.to_q, "k": attn.to_k, "v": attn.to_v, "o": attn.to_out[0]}
            layers |= {"norm_q": attn.norm_q, "norm_k": attn.norm_k, "k_img": attn.add_k_proj, "v_img": attn.add_v_proj}
            layers["norm_k_img"] = getattr(attn, "norm_added_k", None)
            own |= {f"{name}.{letter}": layer for letter, layer in layers.items()}
        modules |= {f"{place}.{name}": module for name, module in own.items()}
    return _gather(modules)


def wan_t5(model):
    modules = {"token_embedding": model.shared, "norm": model.encoder.final_layer_norm}
    for index, (first, second) in enumerate(block.layer for block in model.encoder.block):
        dense = second.DenseReluDense
        own = {"norm1": first.layer_norm, "pos_embedding.embedding": first.SelfAttention.relative_attention_bias}
        own |= {f"attn.{letter}": getattr(first.SelfAttention, letter) for letter in "qkvo"}
        own |= {"norm2": second.layer_norm, "ffn.gate.0": dense.wi_0, "ffn.fc1": dense.wi_1, "ffn.fc2": dense.wo}
        modules |= {f"blocks.{index}.{name}": module for name, module in own.items()}
    return _gather(modules)


def comfy_t5(model):
    return _gather({"shared": model.shared, "encoder": model.encoder}) | {"spiece_model": torch.zeros(9).byte()}


def llama_cpp_t5(model):
    """By llama.cpp's own table of names."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, len(model.encoder.block))
    state = {name: tensor for name, tensor in model.state_dict().items() if "embed_tokens" not in name}
    return {names.get_name(name, try_suffixes=[".weight"]): tensor for name, tensor in state.items()}


def wan_clip(model):
    model = getattr(model, "vision_model", model)
    modules = {
        "cls_embedding": model.embeddings.class_embedding[None, None],
        "pos_embedding": model.embeddings.position_embedding.weight[None],
        "patch_embedding": model.embeddings.patch_embedding,
        "pre_norm": model.pre_layrnorm,
        "post_norm": model.post_layernorm,
    }
    for index, layer in enumerate(model.encoder.layers):
        attn = layer.self_attn
        own = {"norm1": layer.layer_norm1, "norm2": layer.layer_norm2, "attn.proj": attn.out_proj}
        own |= {"mlp.0": layer.mlp.fc1, "mlp.2": layer.mlp.fc2}
        for part in ("weight", "bias"):
            own[f"attn.to_qkv.{part}"] = torch.cat([getattr(p, part) for p in (attn.q_proj, attn.k_proj, attn.v_proj)])
        modules |= {f"transformer.{index}.{name}": module for name, module in own.items()}
    return {f"visual.{name}": tensor for name, tensor in _gather(modules).items()}


def _sequence(prefix, layers):
    modules = {}
    for index, layer in enumerate(layer for layer in layers if layer is not None):
        if hasattr(layer, "conv_shortcut"):
            steps = {0: layer.norm1, 2: layer.conv1, 3: layer.norm2, 6: layer.conv2}
            modules |= {f"{prefix}.{index}.residual.{step}": module for step, module in steps.items()}
            modules[f"{prefix}.{index}.shortcut"] = layer.conv_shortcut
        else:
            modules[f"{prefix}.{index}"] = layer
    return modules


def wan_vae(model):
    modules = {"conv1": model.quant_conv, "conv2": model.post_quant_conv}
    for name, half in (("encoder", model.encoder), ("decoder", model.decoder)):
        middle = half.mid_block
        modules |= {f"{name}.conv1": half.conv_in, f"{name}.head.0": half.norm_out, f"{name}.head.2": half.conv_out}
        modules |= _sequence(f"{name}.middle", [middle.resnets[0], middle.attentions[0], middle.resnets[1]])
    if model.config.is_residual:
        for index, block in enumerate(model.encoder.down_blocks):
            modules |= _sequence(f"encoder.downsamples.{index}.downsamples", [*block.resnets, block.downsampler])
        for index, block in enumerate(model.decoder.up_blocks):
            modules |= _sequence(f"decoder.upsamples.{index}.upsamples", [*block.resnets, block.upsampler])
    else:
        ups = [layer for block in model.decoder.up_blocks for layer in (*block.resnets, *(block.upsamplers or ()))]
        modules |= _sequence("encoder.downsamples", model.encoder.down_blocks) | _sequence("decoder.upsamples", ups)
    return _gather(modules)


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def is_matrix(name, tensor):
    return (
        tensor.ndim == 2 and name.endswith(".weight") and not any(part in name for part in ("_bias", "pos_", "_rel_"))
    )


def scaled(state, scale_name="scale_weight", dtype=FP8, by_row=False, weight_name="weight"):
    """The stored tensors, and the values that they stand for."""
    stored, meant = dict(state), dict(state)
    largest = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    for name, tensor in state.items():
        if is_matrix(name, tensor):
            scale = (tensor.abs().amax(1, keepdim=True) if by_row else tensor.abs().max()).float() / largest
            values = tensor / scale
            values = (values.round() if dtype == torch.int8 else values).clamp(-largest, largest).to(dtype)
            module = name.removesuffix("weight")
            del stored[name]
            stored |= {module + weight_name: values, module + scale_name: scale}
            meant[name] = values.float() * scale
    return stored, meant


def comfy_quant(**settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def write_gguf(path, state, architecture, kind="Q8_0"):
    """As ComfyUI-GGUF does: matrices quantised, and the rest in fp32. Gives the values that the file stands for."""
    writer = gguf.GGUFWriter(path, architecture)
    kind = gguf.GGMLQuantizationType[kind]
    meant = dict(state)
    for name, tensor in state.items():
        values = tensor.float().numpy()
        if is_matrix(name, tensor) and tensor.shape[1] % gguf.GGML_QUANT_SIZES[kind][0] == 0:
            blocks = gguf.quants.quantize(values, kind)
            writer.add_tensor(name, blocks, raw_dtype=kind)
            meant[name] = torch.from_numpy(gguf.quants.dequantize(blocks, kind).copy())
        else:
            writer.add_tensor(name, values[0] if name.endswith("modulation") else values)
    finish_gguf(writer)
    return meant


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_original(pipeline, folder, model_type):
    """As the Wan team's own repositories are laid out, with the transformer in two shards."""
    experts = {"": pipeline.transformer}
    if pipeline.transformer_2:
        experts = {"high_noise_model": pipeline.transformer, "low_noise_model": pipeline.transformer_2}
    for name, model in experts.items():
        (folder / name).mkdir(parents=True)
        state, heads = wan_transformer(model), model.config.num_attention_heads
        config = {"_class_name": "WanModel", "dim": heads * model.config.attention_head_dim, "num_heads": heads}
        (folder / name / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
        shards = {key: f"diffusion_pytorch_model-0000{1 + n % 2}-of-00002.safetensors" for n, key in enumerate(state)}
        for shard in set(shards.values()):
            save_file({key: state[key] for key in state if shards[key] == shard}, folder / name / shard)
        index = folder / name / "diffusion_pytorch_model.safetensors.index.json"
        index.write_text(json.dumps({"weight_map": shards}))
    torch.save(wan_t5(pipeline.text_encoder), folder / "models_t5_umt5-xxl-enc-bf16.pth")
    torch.save(wan_vae(pipeline.vae), folder / ("Wan2.2_VAE.pth" if model_type == "ti2v" else "Wan2.1_VAE.pth"))
    if encoder := getattr(pipeline, "image_encoder", None):
        unused = {"log_scale": torch.ones(()), "textual.norm.weight": torch.ones(4), "visual.head": torch.ones(8, 4)}
        torch.save(wan_clip(encoder) | unused, folder / "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth")
    pipeline.tokenizer.save_pretrained(folder / "google/umt5-xxl")
