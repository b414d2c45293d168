"""ComfyUI's own page, in headless Chromium, on our server. Screenshots go to the test's temporary folder."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from safetensors.torch import load_file

from e2e.prompts import short_prompt
from testbed.seeded import write_lora
from testbed.server import node

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def page(server):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        context = browser.new_context(
            viewport={"width": 1280, "height": 800},
            reduced_motion="reduce",
            permissions=["clipboard-read", "clipboard-write"],
        )
        context.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        context.set_default_timeout(120_000)
        # Drawn in software, the canvas would take a core from the server.
        calm = {"LiteGraph.Canvas.MaximumFps": 1, "Comfy.Minimap.Visible": False}
        server.post("/settings", {"Comfy.TutorialCompleted": True, **calm})
        page = context.new_page()
        page.goto(server.url)
        page.wait_for_function("() => window.app?.graph && document.querySelector('.vulkan-tab-button')")
        yield page
        browser.close()


def numbered(workflow):
    """The page shows results only for nodes whose names are numbers."""
    numbers = {name: str(number) for number, name in enumerate(workflow, 1)}

    def relinked(inputs):
        return {key: [numbers[value[0]], value[1]] if type(value) is list else value for key, value in inputs.items()}

    return {numbers[name]: entry | {"inputs": relinked(entry["inputs"])} for name, entry in workflow.items()}


def open_and_run(page, workflow, folder):
    """Opens a workflow file, as with Ctrl+O, and presses Run."""
    path = folder / "workflow.json"
    path.write_text(json.dumps(numbered(workflow)))
    page.set_input_files("#comfy-file-input", path)
    kinds = sorted(entry["class_type"] for entry in workflow.values())
    page.wait_for_function("kinds => `${app.graph.nodes.map(node => node.type).sort()}` == `${kinds}`", arg=kinds)
    page.get_by_test_id("queue-button").click()


def test_picture_and_panel(server, page, tmp_path):
    page.evaluate("() => app.api.addEventListener('progress', event => window.progress = event.detail)")
    workflow = short_prompt(steps=3, probes=False)
    open_and_run(page, workflow, tmp_path)
    page.wait_for_function("() => window.progress?.value == 3")
    page.wait_for_function("() => Object.keys(app.nodeOutputs).length")
    save = "app.graph.findNodesByType('SaveImage')[0]"
    page.evaluate(f"() => app.canvas.centerOnNode({save})")  # a node fetches its picture when it is drawn
    page.wait_for_function(f"() => {save}.imgs?.[0].naturalWidth == 32")

    page.locator(".vulkan-tab-button").click()
    panel = page.locator(".vulkan-panel")
    for text in ("vk:0 llvmpipe", "passed", "Last prompt", "KSampler", "convolution"):
        expect(panel).to_contain_text(text)
    expect(panel.get_by_role("row", name="Tier")).to_contain_text("matrix")
    expect(panel).not_to_contain_text("undefined")
    page.screenshot(path=tmp_path / "panel.png")

    page.get_by_role("button", name="Copy report").click()
    expect(panel).to_contain_text("Copied")
    assert json.loads(page.evaluate("navigator.clipboard.readText()")) == server.get("/vulkan/status")["report"]


def test_model_tool(server, page, models, tmp_path):
    write_lora(models / "checkpoints" / "sd15.safetensors", models / "loras" / "part.safetensors")
    page.evaluate("() => app.refreshComboInNodes()")
    merge = node("ModelUtilsLoraMerge", lora_1="part.safetensors", lora_2="part.safetensors", output_name="whole")
    open_and_run(page, {"merge": merge}, tmp_path)
    page.wait_for_function("() => JSON.stringify(app.nodeOutputs).includes('whole')")
    page.screenshot(path=tmp_path / "tool.png")
    assert load_file(models / "loras" / "whole.safetensors")


def test_example_workflows_are_offered(server):
    names = server.get("/api/workflow_templates")["modelutils"]
    assert names
    for name in names:
        kinds = {entry["type"] for entry in server.get(f"/api/workflow_templates/modelutils/{name}.json")["nodes"]}
        assert any(kind.startswith("ModelUtils") for kind in kinds)
