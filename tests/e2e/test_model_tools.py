"""The modelutils nodes on our server, mostly in ComfyUI's own page. Screenshots go to the test's temporary folder."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from e2e.browser import dismiss, launch_browser, needs_chromium, open_and_run, open_page
from e2e.prompts import short_prompt
from testbed.seeded import write_lora
from testbed.server import node

SAMPLING = ("text", "start", "sampler", "latent")
EXAMPLE = "Merge and resize LoRAs"
MERGE, RESIZE, EXTRACT = "ModelUtilsLoraMerge", "ModelUtilsLoraResize", "ModelUtilsLoraExtractCheckpoint"


@pytest.fixture(scope="module")
def page(server, models):
    for seed, name in enumerate(("style", "character")):
        write_lora(models / "checkpoints" / "sd15.safetensors", models / "loras" / f"{name}.safetensors", seed=seed)
    with launch_browser() as browser:
        page = open_page(browser, server)
        dismiss(page, "is a software driver")
        page.evaluate(
            "() => app.api.addEventListener('execution_start', event => window.started = event.detail.prompt_id)"
        )
        yield page


def widget(kind, name):
    return f"app.graph.findNodesByType('{kind}')[0].widgets.find(widget => widget.name == '{name}')"


def choose(page, kind, **values):
    for name, value in values.items():
        page.evaluate(f"value => {{ const w = {widget(kind, name)}; w.value = value; w.callback?.(value) }}", value)


def type_into(page, kind, name, text):
    """Clicks the number on the canvas, and types into the box that opens."""
    middle = f"""() => {{
        const w = {widget(kind, name)}, area = app.canvasEl.getBoundingClientRect();
        app.canvas.centerOnNode(w.node);
        app.canvas.draw(true, true);
        const [left, top] = w.node.pos;
        const [x, y] = app.canvas.ds.convertOffsetToCanvas([left + w.node.size[0] / 2, top + w.y + 10]);
        return [area.x + x, area.y + y];
    }}"""
    page.mouse.click(*page.evaluate(middle))
    box = page.locator(".graphdialog input.value")
    box.fill(text)
    box.press("Enter")


def visible(page, kind):
    labels = "widgets.filter(w => !w.hidden && w.serialize !== false).map(w => w.label)"
    return page.evaluate(f"() => app.graph.findNodesByType('{kind}')[0].{labels}")


def finished(page, server):
    """The entry in the history of the prompt that the page has just queued."""
    prompt = page.wait_for_function("() => window.started").json_value()
    page.evaluate("() => window.started = null")
    history = server.wait_for(lambda: server.get(f"/history/{prompt}").get(prompt))
    assert history["status"]["status_str"] == "success", history["status"]
    return history


def press_run(page, server):
    page.get_by_test_id("queue-button").click()
    return finished(page, server)


def picture(server, history):
    [saved] = [image for output in history["outputs"].values() for image in output.get("images", [])]
    assert saved["type"] == "output"
    return np.array(Image.open(io.BytesIO(server.request("GET", "/view", params=saved).content)))


@needs_chromium
def test_the_example_follows_its_strength_reports_and_reuses_its_files(server, page, models, tmp_path):
    assert EXAMPLE in server.get("/api/workflow_templates")["modelutils"]
    example = server.get(f"/api/workflow_templates/modelutils/{EXAMPLE}.json")
    next(entry for entry in example["nodes"] if entry["id"] == 10)["widgets_values"] = ["sd15.safetensors"]
    page.evaluate("data => app.loadGraphData(data, true, true, 'example', {openSource: 'template'})", example)
    assert page.evaluate("() => app.canvas.ds.scale") > 0.6
    page.screenshot(path=tmp_path / "opened.png")
    slots = ["lora_1", "strength_1", "lora_2", "strength_2", "lora_3"]
    assert visible(page, MERGE) == [*slots, "output_name", "overwrite", "method", "rank"]
    page.evaluate(  # so that the prompts are encoded only once
        "() => [20, 21].forEach(id => app.graph.getNodeById(10).connect(1, app.graph.getNodeById(id), 0))"
    )
    choose(page, "EmptyLatentImage", width=32, height=32)
    choose(page, "KSampler", steps=1, cfg=1)
    choose(page, RESIZE, rank=4, overwrite=True)
    choose(page, MERGE, overwrite=True)

    first = picture(server, press_run(page, server))
    reports = page.locator(".modelutils-report")
    expect(reports.filter(has_text="Wrote merged_rank32.safetensors")).to_contain_text("remaining error")
    page.wait_for_function(f"() => {widget('LoraLoader', 'lora_name')}.options.values.includes('merged.safetensors')")
    page.screenshot(path=tmp_path / "ran.png")
    choose(page, MERGE, strength_1=-2)
    assert (picture(server, press_run(page, server)) != first).any()
    choose(page, MERGE, strength_1=0.8)
    assert (picture(server, press_run(page, server)) == first).all()

    written = (models / "loras" / "merged.safetensors").stat().st_mtime_ns
    choose(page, MERGE, overwrite=False)
    page.evaluate("() => app.graph.remove(app.graph.findNodesByType('SaveImage')[0])")
    press_run(page, server)
    expect(reports.filter(has_text="Reused merged.safetensors")).to_be_visible()
    assert (models / "loras" / "merged.safetensors").stat().st_mtime_ns == written


@needs_chromium
def test_typed_numbers_keep_their_digits_and_a_rule_shows_its_options(server, page, models, tmp_path):
    resize = node(RESIZE, lora="style.safetensors", output_name="digits", overwrite=True, rank=2)
    open_and_run(page, {"resize": resize}, tmp_path)
    finished(page, server)
    assert visible(page, RESIZE) == ["lora", "output_name", "overwrite", "rank", "rank_rule"]
    choose(page, RESIZE, rank_rule="frobenius")
    assert visible(page, RESIZE)[-1].startswith("target: share to keep")
    expect(page.locator(".modelutils-about")).to_contain_text("The least rank that keeps")
    type_into(page, RESIZE, "target", "0.995")
    press_run(page, server)
    with safe_open(models / "loras" / "digits.safetensors", "pt") as file:
        assert json.loads(file.metadata()["modelutils"])["target"] == 0.995
    page.evaluate("() => app.loadGraphData(app.graph.serialize())")
    assert page.evaluate(f"() => {widget(RESIZE, 'target')}._displayValue") == "0.995"


@needs_chromium
def test_a_workflow_of_version_1_opens_with_its_values(page):
    values = ["a.safetensors", "b.safetensors", "old", True, True, False, 0.0001, "zeros", 32, "ratio", 3.125, 2, 8, 0]
    values += ["(attn) rank:4", "", "", "", False, "bf16", "gpu"]
    saved = {"id": 1, "type": EXTRACT, "pos": [0, 0], "size": [400, 900], "widgets_values": values}
    page.evaluate("nodes => app.loadGraphData({version: 0.4, nodes, links: []})", [saved])
    inputs = page.evaluate("async () => (await app.graphToPrompt()).output[1].inputs")
    assert list(inputs.values()) == [*values, 0] and (inputs["min_diff"], inputs["device"]) == (0.0001, "gpu")
    assert {"min_diff", "rules", "device"} <= set(visible(page, EXTRACT))
    type_into(page, EXTRACT, "min_diff", "0.00002")
    assert page.evaluate("async () => (await app.graphToPrompt()).output[1].inputs.min_diff") == 0.00002


@needs_chromium
def test_inspect_and_compare_show_their_reports_as_text(server, page, models, tmp_path):
    markup = "<img src=x onerror='window.attacked = 1'>"
    save_file(
        load_file(models / "loras" / "style.safetensors"), models / "loras" / "odd.safetensors", {"title": markup}
    )
    page.evaluate("() => app.reloadNodeDefs()")
    workflow = {
        "inspect": node("ModelUtilsInspectLoRA", file="odd.safetensors"),
        "compare": node("ModelUtilsCompareLoRA", a="style.safetensors", b="character.safetensors"),
    }
    open_and_run(page, workflow, tmp_path)
    finished(page, server)
    expect(page.locator(".modelutils-report pre")).to_contain_text(f"title = {markup}")
    expect(page.locator(".modelutils-report table").first).to_contain_text("relative L2")
    page.evaluate("() => { app.graph.arrange(40); app.canvas.centerOnNode(app.graph.nodes[1]) }")
    page.screenshot(path=tmp_path / "reports.png")
    assert not page.locator(".modelutils-report img").count()


@pytest.mark.slow
def test_our_loader_samples_from_the_gguf_file_that_convert_writes(server):
    small = node("ModelUtilsConvertCheckpoint", file="sd15.safetensors", dtype="Q4_K", output_name="sd15-small")
    decoded = node("ModelUtilsConvertDiffusionModel", file=["small", 0], output_name="sd15-decoded")
    loaders = [
        node("VulkanGGUFDiffusionModelLoader", unet_name=["small", 0]),
        node("UNETLoader", unet_name=["decoded", 0], weight_dtype="default"),
    ]
    latents = []
    for loader in loaders:
        sampling = {name: entry for name, entry in short_prompt(model=["model", 0]).items() if name in SAMPLING}
        latents.append(server.run(sampling | {"small": small, "decoded": decoded, "model": loader}).tensor("latent"))
    assert np.linalg.norm(latents[0] - latents[1]) < 0.01 * np.linalg.norm(latents[1])
