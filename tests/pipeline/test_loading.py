import shutil

import pytest
from safetensors.torch import load_file, save_file

from mutoscope import Engine, ModelError, RequestError

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


def truncate(path):
    path.write_bytes(path.read_bytes()[:5000])


def drop_a_tensor(path):
    save_file({name: tensor for name, tensor in load_file(path).items() if name != "proj_out.bias"}, path)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (WEIGHTS, truncate, "cannot load .*transformer"),
        (WEIGHTS, lambda path: path.unlink(), "cannot load .*transformer"),
        (WEIGHTS, drop_a_tensor, "proj_out.bias"),
        ("text_encoder/model.safetensors", truncate, "cannot load .*text_encoder"),
        ("tokenizer", shutil.rmtree, "tokenizer is missing"),
        ("tokenizer/tokenizer.json", lambda path: path.unlink(), "tokenizer"),
        ("vae/config.json", lambda path: path.write_text("{"), "cannot read .*config.json"),
        ("model_index.json", lambda path: path.unlink(), "diffusers-format"),
        ("model_index.json", lambda path: path.write_text('{"_class_name": "FluxPipeline"}'), "not a Wan"),
    ],
)
def test_a_damaged_checkpoint_is_named(tiny, tmp_path, name, damage, message):
    folder = shutil.copytree(tiny("t2v")[1], tmp_path / "model")
    damage(folder / name)
    with pytest.raises(ModelError, match=message):
        Engine.load(folder, device="cpu")


@pytest.mark.parametrize("options", [{"device": "cuda:77"}, {"device": "gpu"}, {"dtype": "int8"}])
def test_a_bad_device_or_dtype_is_named(options):
    with pytest.raises(RequestError, match=next(iter(options))):
        Engine.load("demo", **options)
