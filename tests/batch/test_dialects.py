"""Prompt files that were written for other tools, storyboards, and folders that an earlier version began."""

import json
import shutil

import pytest
from PIL import Image

from mutoscope import RequestError
from mutoscope.batch.resolving import loading_facts
from mutoscope.options import LoadOptions
from tests.batch.test_reading import plan, prompts
from tests.support.files import ROOT, mutoscope, read_video

V1 = ROOT / "tests/data/v1/batch"


def dry_run(folder, name, text, *flags):
    (folder / name).write_text(text)
    run = mutoscope("batch", name, "--dry-run", "--model", "demo", *flags, cwd=folder)
    assert run.returncode == 0, run.stderr
    return [json.loads(line) for line in run.stdout.splitlines()], run.stderr


def test_musubi_tuners_comments_and_options():
    text = "# Monday\n#off --w 2\na fox -- red --w 96 --h 64 --f 17 --d 7 --n blurry, text --step-cache"
    text += "\na --i first-frame.png"
    fox, from_image = (item.settings for item in plan(text, ".txt", folder=ROOT / "samples"))
    names = ("prompt", "size", "num_frames", "seed", "negative_prompt", "step_cache")
    assert [fox[name] for name in names] == ["a fox -- red", "96x64", 17, 7, "blurry, text", True]
    assert from_image["input_reference"] == str(ROOT / "samples/first-frame.png")
    with pytest.raises(RequestError, match="line 2: width"):
        plan("a\nb --w wide --h 64")


def test_unknown_options_stay_text_with_a_warning(caplog):
    assert prompts("# notes\n#1 fan\na fox --ar 16:9 --s 250") == ["#1 fan", "a fox --ar 16:9 --s 250"]
    assert "stay in the prompt's text: line 3" in caplog.text


def test_columns_of_images_are_used_or_pointed_out(caplog):
    rows = [{"caption": "a", "image_path": "first-frame.png", "video_path": None, "still": "b.JPG", "duration": 9}]
    (item,) = plan(json.dumps({"data": rows}), folder=ROOT / "samples")
    assert item.settings["input_reference"] == str(ROOT / "samples/first-frame.png")
    assert item.extra == {"still": "b.JPG", "duration": 9} and item.settings["num_frames"] == 33
    assert "'still'" in caplog.text and "Did you mean 'seconds'" in caplog.text


def test_seeds_as_other_tools_write_them():
    drawn, largest = plan("prompt,seed\na,-1\nb,18446744073709551615\n", samples=2)[1:3]
    assert drawn.settings["seed"] == plan("a", samples=2)[1].settings["seed"]
    assert largest.settings["seed"] == 2**64 - 1


def test_a_list_in_a_name_is_its_items():
    rows = [{"prompt": "a", "dimension": ["x"]}, {"prompt": "b", "dimension": ["x", "y/z"]}]
    assert [item.output for item in plan(json.dumps(rows), name="{dimension}/{prompt}")] == ["x/a.mp4", "x+y_z/b.mp4"]


def test_prompts_that_differ_in_case_each_count_from_zero_where_the_disk_allows(tmp_path):
    text, name = "a fantasy landscape\nA fantasy landscape", "{prompt}-{index}"
    assert [item.output[-5] for item in plan(text, name=name, samples=2)] == list("0123")
    (tmp_path / "a").touch()
    if (tmp_path / "A").exists():
        pytest.skip("this disk ignores case")
    videos, log = dry_run(tmp_path, "p.txt", text, "--name", name, "--samples", 2)
    assert [video["output"][-5] for video in videos] == list("0101") and "differ only in case" in log


SHOTS = [{"Prompt": "a", "Frames": "9", "image": "first.png"}, {"prompt": "b", "seconds": "0,5", "cut": "true"}]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([{"shots": SHOTS}]),
        json.dumps({"shots": SHOTS}),
        json.dumps({"videos": [{"shots": SHOTS}]}),
        "shots:\n- {prompt: a, frames: 9, image: first.png}\n- {prompt: b, seconds: 0.5, cut: yes}\n",
        'Shots,seed\n"' + json.dumps(SHOTS).replace('"', '""') + '",\n',
        'shots\n"' + json.dumps(SHOTS).replace('"', '""') + '"\n',
    ],
    ids=range(6),
)
def test_a_storyboard_is_one_video_whose_images_count_by_content(tmp_path, text):
    def only(folder, colour):
        (tmp_path / folder).mkdir()
        Image.new("RGB", (64, 64), colour).save(tmp_path / folder / "first.png")
        (item,) = plan(text, ".yaml" if text.startswith("shots:") else "", folder=tmp_path / folder, seconds=7)
        return item

    item, moved, repainted = only("a", "red"), only("b", "red"), only("c", "blue")
    first, second = item.settings["shots"]
    assert (first["input_reference"], second["cut"]) == (str(tmp_path / "a/first.png"), True)
    assert item.settings["num_frames"] == 17
    assert (item.output, item.digest) == (moved.output, moved.digest) and item.digest != repainted.digest


def test_a_storyboard_renders_on_a_server_and_a_bad_shot_is_named(server, tmp_path):
    row = {"steps": 2, "shots": [{"prompt": "a", "frames": 5}, {"prompt": "b", "frames": 5, "cut": True}]}
    (tmp_path / "p.json").write_text(json.dumps(row))
    assert mutoscope("batch", "p.json", "--server", server.url, "--name", "a", cwd=tmp_path).returncode == 0
    assert len(read_video(tmp_path / "videos/a.mp4")[0]) == 10
    assert '>a</p><p dir="auto">b</p>' in (tmp_path / "videos/index.html").read_text()
    with pytest.raises(RequestError, match=r"line 1: shots.*unknown field 'cutt'"):
        plan('[{"shots": ["a", {"prompt": "b", "cutt": true}]}]')


def test_a_folder_that_the_first_version_began_is_read_as_it_was(tmp_path):
    folder = shutil.copytree(V1, tmp_path / "batch")
    record = json.loads((folder / "videos/manifest.jsonl").read_text())
    extra = {"context_frames": 3, "image_path": "gone.png"}
    (folder / "videos/manifest.jsonl").write_text(json.dumps(record | {"extra": extra}))
    videos, log = dry_run(folder, "p.json", json.dumps({"shots": [{"prompt": "a"} | extra, {"prompt": "b"}]}))
    assert [(video["prompt"], video["shots"], video["extra"]) for video in videos] == [
        ("a", None, extra),
        ("b", None, {}),
    ]
    assert "Each of the shots is a video" in log and "in another, it sets 'context_frames'" in log


def test_only_loading_options_that_change_frames_change_a_digest(tmp_path):
    assert loading_facts(LoadOptions(offload="block", eager=True, tiny_decode="previews")) == ""
    assert loading_facts(LoadOptions(fp8=True)) == " fp8", "as the first version wrote it"
    (tmp_path / "a.gguf").touch()
    changes = [{"decode_dtype": "bfloat16"}, {"tiny_decode": "all"}, {"dense_backend": "sage"}]
    changes += [{"transformer": tmp_path / "a.gguf"}, {}]
    assert len({loading_facts(LoadOptions(**change)) for change in changes}) == 5
