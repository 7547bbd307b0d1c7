import json
import shutil
from dataclasses import asdict, replace

import pytest

from mutoscope import ModelError, RequestError
from mutoscope.models.lookup import find_model, served_as
from mutoscope.models.spec import spec_from_json
from mutoscope.models.table import MODELS


def test_a_hub_id_finds_its_row():
    assert find_model("Wan-AI/Wan2.2-TI2V-5B-Diffusers").name == "wan2.2-5b"


def test_a_folder_is_described_by_its_own_configs(tiny):
    spec = find_model(str(tiny("5b")[1]))
    assert (spec.stride, spec.image, spec.shift, spec.negative_prompt) == ((4, 16), "latent", 3.0, "")


def test_a_local_copy_of_a_known_checkpoint_takes_its_defaults(tiny, tmp_path):
    config = shutil.copytree(tiny("t2v")[1], tmp_path / "copy") / "transformer/config.json"
    real = {"num_attention_heads": 12, "num_layers": 30, "ffn_dim": 8960, "attention_head_dim": 128, "text_dim": 4096}
    config.write_text(json.dumps(json.loads(config.read_text()) | real))
    spec = find_model(str(tmp_path / "copy"))
    assert spec.shift == 5 and spec.negative_prompt == find_model("wan2.1-1.3b").negative_prompt


@pytest.mark.parametrize(("name", "hint"), [("wan2.2-5", "wan2.2-5b"), ("/no/such/folder", "aliases"), ("", "aliases")])
def test_an_unknown_name_gets_a_hint(name, hint):
    with pytest.raises(ModelError, match=hint):
        find_model(name)


def real_configs(tiny, family, folder, pipeline=None, shift=3.0, **transformer):
    shutil.copytree(tiny(family)[1], folder, ignore=shutil.ignore_patterns("*.safetensors"))
    changes = {
        "transformer/config.json": {"attention_head_dim": 128, "text_dim": 4096, **transformer},
        "scheduler/scheduler_config.json": {"flow_shift": shift},
        "model_index.json": {"_class_name": pipeline} if pipeline else {},
    }
    for name, change in changes.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
    return str(folder)


@pytest.mark.parametrize("name", ["FastWan2.1-T2V-1.3B-Diffusers", "Wan2.1-T2V-1.3B-Diffusers", "mine"])
@pytest.mark.parametrize(("pipeline", "alias"), [("WanDMDPipeline", "fastwan-1.3b"), ("WanPipeline", "wan2.1-1.3b")])
def test_contents_choose_the_recipe_whatever_the_name(tiny, tmp_path, caplog, name, pipeline, alias):
    folder = real_configs(tiny, "t2v", tmp_path / name, pipeline, num_attention_heads=12, num_layers=30, ffn_dim=8960)
    with caplog.at_level("INFO", "mutoscope"):
        assert find_model(folder) == replace(MODELS[alias], name=folder, source=folder)
    assert f"the recipe of {alias}: {MODELS[alias].steps} steps" in caplog.text


@pytest.mark.parametrize(
    ("name", "shift", "height"),
    [("mine", 3.0, 480), ("mine", 5.0, 720), ("Wan2.1-I2V-14B-720P-Diffusers", 3.0, 720), ("not-720P", 3.0, 480)],
)
def test_the_two_image_models_are_told_apart(tiny, tmp_path, name, shift, height):
    large = {"num_attention_heads": 40, "num_layers": 40, "ffn_dim": 13824}
    assert find_model(real_configs(tiny, "i2v", tmp_path / name, shift=shift, **large)).size[1] == height


@pytest.mark.parametrize(("family", "shift"), [("vace", 16), ("vace-a14b", 12)])
def test_a_vace_folder_takes_its_makers_defaults(tiny, tmp_path, family, shift):
    large = {"num_attention_heads": 40, "num_layers": 40, "ffn_dim": 13824, "vace_layers": list(range(0, 40, 5))}
    spec = find_model(real_configs(tiny, family, tmp_path / "mine", **large))
    assert (spec.vace, spec.blocks, spec.shift, spec.size) == (True, 48, shift, (1280, 720))
    assert "control" in spec.summary()["tasks"]
    assert find_model("Wan-AI/Wan2.1-VACE-14B") == MODELS["wan2.1-vace-14b"]


def test_the_wan_teams_own_hub_id_runs_as_its_alias():
    assert find_model("Wan-AI/Wan2.1-T2V-1.3B") == MODELS["wan2.1-1.3b"]


def test_a_served_name_may_not_be_another_alias():
    assert served_as(MODELS["demo"], "house-style").name == "house-style"
    with pytest.raises(RequestError, match="served_model_name"):
        served_as(MODELS["demo"], "wan2.2-5b")


@pytest.mark.parametrize("spec", MODELS.values(), ids=MODELS)
def test_a_row_survives_json_and_so_does_one_without_the_newer_fields(spec):
    row = json.loads(json.dumps(asdict(spec)))
    assert spec_from_json(row) == spec
    older = {name: value for name, value in row.items() if name not in ("svi", "recipe", "gigabytes", "control_blocks")}
    older["causal"] = row["causal"] and row["causal"][:4]
    assert spec_from_json(older).dims == spec.dims
