import functools

import pytest
from hypothesis import settings

from tests.support.server import FAULTS, Server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def demo():
    from mutoscope import Engine

    return Engine.load("demo", device="cpu")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """family -> (diffusers' pipeline, the folder that it saved). Tests must leave both as they were."""
    from tests.support.checkpoints import tiny_pipeline

    @functools.cache
    def build(family):
        pipeline, folder = tiny_pipeline(family), tmp_path_factory.mktemp(family)
        pipeline.save_pretrained(folder)
        return pipeline, folder

    return build


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "loras").mkdir()
    with Server(
        folder, "--devices", "cpu", "--lora-dir", folder / "loras", env=FAULTS, max_body_bytes=4 * 2**20
    ) as running:
        yield running.ready()


@pytest.fixture(scope="session")
def live_server(tmp_path_factory):
    """With a key, so that every stream and the page go through that guard too."""
    settings = {"api_key": "sesame", "stream_idle_seconds": 3, "max_stream_seconds": 3000}
    with Server(tmp_path_factory.mktemp("live"), "--devices", "cpu", "--model", "demo-causal", **settings) as running:
        yield running.ready()
