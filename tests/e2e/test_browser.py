"""ComfyUI's own page, in headless Chromium, on our server. Screenshots go to the test's temporary folder."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.server import text_to_image

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def server(start_server):
    return start_server(front_end=True)


@pytest.fixture(scope="module")
def page(server):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        context = browser.new_context(
            viewport={"width": 1500, "height": 950}, permissions=["clipboard-read", "clipboard-write"]
        )
        context.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        context.set_default_timeout(120_000)
        server.post("/settings", {"Comfy.TutorialCompleted": True})
        page = context.new_page()
        page.goto(server.url)
        page.wait_for_function("() => window.app?.graph && document.querySelector('.vulkan-tab-button')")
        yield page
        browser.close()


def open_and_run(page, workflow, folder):
    """Opens a workflow file, as with Ctrl+O, and presses Run."""
    path = folder / "workflow.json"
    path.write_text(json.dumps(workflow))
    page.set_input_files("#comfy-file-input", path)
    kinds = sorted(node["class_type"] for node in workflow.values())
    page.wait_for_function("kinds => `${app.graph.nodes.map(node => node.type).sort()}` == `${kinds}`", arg=kinds)
    page.get_by_test_id("queue-button").click()


def test_picture_and_panel(server, page, tmp_path):
    page.evaluate("() => app.api.addEventListener('progress', event => window.progress = event.detail)")
    workflow = text_to_image()
    for probe in ("latent", "probe", "pixels"):
        del workflow[probe]
    open_and_run(page, workflow, tmp_path)
    page.wait_for_function("() => window.progress?.value == 3")
    page.wait_for_function("() => app.graph.findNodesByType('SaveImage')[0].imgs?.[0].naturalWidth == 64")

    page.locator(".vulkan-tab-button").click()
    panel = page.locator(".vulkan-panel")
    for text in ("vk:0 llvmpipe", "passed", "Last prompt", "KSampler", "convolution"):
        expect(panel).to_contain_text(text)
    page.screenshot(path=tmp_path / "panel.png")

    page.get_by_role("button", name="Copy report").click()
    expect(panel).to_contain_text("Copied")
    assert json.loads(page.evaluate("navigator.clipboard.readText()")) == server.get("/vulkan/status")["report"]


def test_model_tool(server, page, models, tmp_path):
    pass
