"""ComfyUI's own page, in headless Chromium, on our server. Screenshots go to the test's temporary folder."""

import json
import os
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from e2e.browser import dismiss, launch_browser, needs_chromium, open_and_run, open_page
from e2e.prompts import short_prompt

COMFYUI = Path(os.environ["COMFYUI_PATH"])
SOFTWARE = "is a software driver, not a GPU"
pytestmark = needs_chromium


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser


@pytest.fixture(scope="module")
def page(browser, server):
    """It opens with a notice of the software driver, and none about models."""
    page = open_page(browser, server)
    dismiss(page, SOFTWARE)
    expect(page.get_by_text("No models yet")).to_have_count(0)
    return page


@pytest.fixture
def panel(page):
    panel = page.locator(".vulkan-panel")
    if not panel.count():
        page.locator(".vulkan-tab-button").click()
    return panel


def table(panel, title):
    return panel.get_by_role("heading", name=title).locator("..")


def test_picture_and_panel(page, panel, server, tmp_path):
    page.evaluate("() => app.api.addEventListener('progress', event => window.progress = event.detail)")
    workflow = short_prompt(steps=3, probes=False)
    open_and_run(page, workflow, tmp_path)
    page.wait_for_function("() => window.progress?.value == 3")
    page.wait_for_function("() => Object.keys(app.nodeOutputs).length")
    save = "app.graph.findNodesByType('SaveImage')[0]"
    page.evaluate(f"() => app.canvas.centerOnNode({save})")  # a node fetches its picture when it is drawn
    page.wait_for_function(f"() => {save}.imgs?.[0].naturalWidth == 32")

    for text in ("vk:0 llvmpipe", SOFTWARE, "passed", "Last prompt: finished", "KSampler", "convolution"):
        expect(panel).to_contain_text(text)
    expect(panel.get_by_role("row", name="Tier")).to_contain_text("matrix")
    expect(panel.get_by_role("row", name="VRAM in use")).to_contain_text(re.compile(r"[1-9][\d.]* MiB of 2.00 GiB"))
    expect(table(panel, "Fell back to the CPU")).to_contain_text("Nothing")
    engine = server.get("/vulkan/status")["report"]["devices"][0]["engines"]["fp16"]
    expect(table(panel, "What multiplies").get_by_role("row", name=f"fp16 {engine}", exact=True)).to_be_visible()
    expect(table(panel, "Models folder")).to_contain_text(str(server.data / "models"))
    expect(panel).not_to_contain_text("undefined")
    page.screenshot(path=tmp_path / "panel.png")


def test_a_running_prompt_is_shown_and_then_that_it_was_cancelled(page, panel, server, tmp_path):
    driver = panel.get_by_role("row", name="Driver").get_by_role("cell").last
    open_and_run(page, short_prompt(steps=5000, probes=False), tmp_path)
    driver.select_text()
    try:
        expect(table(panel, "A prompt is running")).to_contain_text("KSampler")
    finally:
        server.post("/interrupt")
    expect(panel).to_contain_text("Last prompt: cancelled")
    expect(panel).not_to_contain_text("A prompt is running")
    assert page.evaluate("getSelection().toString()").strip() == driver.inner_text() != ""


def test_a_prompt_that_ran_again_on_the_cpu_is_in_the_panel_and_the_report(page, panel, server, inject):
    inject("exhaust_host_memory", times=2)
    server.run(short_prompt())
    expect(table(panel, "Fell back to the CPU")).to_contain_text("The whole promptMemory ran out")

    button = panel.get_by_role("button")
    button.evaluate("""button => {
        window.labels = [];
        new MutationObserver(() => labels.push(button.textContent)).observe(button, { childList: true });
    }""")
    button.click()
    page.wait_for_function("() => `${labels}` == 'Copied,Copy report'")
    text = page.evaluate("navigator.clipboard.readText()")
    copied, status = json.loads(text), server.get("/vulkan/status")
    assert copied.items() >= status["report"].items()
    assert copied["last_prompt"] == status["last_prompt"]
    assert copied["last_prompt"]["on_cpu"] == "Memory ran out"
    assert copied["memory"][0]["total"] == 2 << 30
    assert str(server.data) not in text


def test_first_visit_with_ones_own_comfyui_and_no_gpu(browser, start_server, tmp_path):
    own, models = tmp_path / "My ComfyUI", tmp_path / "<b>models"
    own.mkdir()
    models.mkdir()
    for entry in COMFYUI.iterdir():
        if entry.name not in ("models", "output"):
            (own / entry.name).symlink_to(entry)
    files = {"loras": "models/loras", "text_encoders": "models/clip", "ipadapter": "models/ipadapter"}
    for folder in (*files.values(), "models/checkpoints", "output/checkpoints"):
        (own / folder).mkdir(parents=True)
    for folder in files.values():
        (own / folder / "mine.safetensors").touch()
    flags = ["--comfyui", own, "--models-directory", models]
    flags += ["--extra-model-paths-config", COMFYUI / "extra_model_paths.yaml.example"]
    with start_server(*map(str, flags), vulkan="auto", front_end=True) as server:
        page = open_page(browser, server)
        notices = page.get_by_role("alert")
        expect(notices.filter(has_text="Running on the CPU")).to_contain_text(SOFTWARE)
        expect(notices.filter(has_text="No models yet")).to_contain_text(str(models))
        page.screenshot(path=tmp_path / "first.png")
        page.context.close()

        for kind in files:
            assert server.get(f"/models/{kind}") == ["mine.safetensors"]
        assert f"the models in {own} are used too" in server.log
        (own / "output/checkpoints/saved.safetensors").touch()
        assert server.get("/models/checkpoints") == ["saved.safetensors"]
        assert [notice["title"] for notice in server.get("/vulkan/status")["notices"]] == ["Running on the CPU"]
