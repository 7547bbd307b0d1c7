"""The page in a real browser."""

import base64
import os

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.files import ROOT
from tests.support.server import eventually
from tests.support.services import program
from training.judge import judge
from training.scenes import Scene

MARKUP = "<img src=x onerror=\"document.title='broken'\"> <b>bold</b>"
# Frames as the browser shows them.
CAPTURE = """async ([video, count]) => {
  const pen = new OffscreenCanvas(64, 64).getContext("2d", { willReadFrequently: true });
  const frames = [];
  while (frames.length < count) {
    await new Promise((resolve) => video.requestVideoFrameCallback(resolve));
    pen.drawImage(video, 0, 0);
    frames.push(btoa(String.fromCharCode(...pen.getImageData(0, 0, 64, 64).data)));
  }
  return frames;
}"""
expect.set_options(timeout=60_000)


@pytest.fixture
def page(request):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium", "chromium-browser", "google-chrome"))
        page, errors = browser.new_page(viewport={"width": 1100, "height": 800}), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on(
            "request", lambda call: "127.0.0.1" in call.url or call.url.startswith("data:") or errors.append(call.url)
        )
        yield page
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{request.node.name}.png", full_page=True)
        browser.close()
    assert errors == []


def seen(video):
    shown = video.page.evaluate(CAPTURE, [video.element_handle(), 12])
    return judge(
        np.stack([np.frombuffer(base64.b64decode(frame), np.uint8).reshape(64, 64, 4)[..., :3] for frame in shown])
    ).scene


def test_the_form_the_queue_and_the_gallery(page, server):
    scene = Scene("red", "square", "right", "grey")
    page.goto(server.url)
    expect(page.get_by_label("Model")).to_have_value("demo")
    prompt, render = page.locator("textarea"), page.get_by_role("button", name="Render")
    prompt.fill(f"slow {MARKUP}")
    page.get_by_label("Steps").fill("999")
    render.click()
    expect(page.locator("#problem")).to_contain_text("at most 200 steps")
    page.get_by_label("Steps").fill("200")
    render.click()
    prompt.fill(scene.prompt)
    page.get_by_label("Steps").fill("")
    page.get_by_label("First frame").set_input_files(ROOT / "samples/first-frame.png")
    render.click()

    slow = page.locator("#queue article", has_text=MARKUP)
    expect(slow).to_contain_text("denoising")
    expect(page.locator("#queue article", has_text=scene.prompt)).to_contain_text("number 1 in the queue")
    assert page.title() == "Mutoscope" and page.locator("main b").count() == 0
    slow.get_by_role("button", name="Cancel").click()
    expect(slow).to_have_count(0)
    video = page.locator("#gallery article", has_text=scene.prompt).first.locator("video")
    video.scroll_into_view_if_needed()
    video.evaluate("video => { video.playbackRate = 0.5; return video.play(); }")
    assert seen(video) == scene


def test_signing_in_and_steering_the_live_view(page, live_server):
    first, second = Scene("green", "ball", "right", "white"), Scene("green", "ball", "down", "white")
    assert page.goto(live_server.url).status == 401
    for key in ("wrong", "sesame"):
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_label("Model")).to_have_value("demo-causal")
    page.locator("textarea").fill(first.prompt)
    page.get_by_role("button", name="Watch live").click()
    live = page.locator("#live")
    expect(page.locator("#live-status")).to_have_text(f"Live: {first.prompt}")
    eventually(lambda: seen(live) == first, 20)
    page.get_by_label("New prompt").fill(second.prompt)
    page.get_by_role("button", name="Change").click()
    eventually(lambda: seen(live) == second, 20)
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#live-status")).to_contain_text("recording is in the gallery")
    expect(page.locator("#gallery article").first).to_contain_text(first.prompt)
