import json
import shutil

import pytest

from mutoscope import ModelError
from mutoscope.models.lookup import find_model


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
