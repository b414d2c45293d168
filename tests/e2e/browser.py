"""ComfyUI's own page in headless Chromium."""

import json
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
expect.set_options(timeout=120_000)


@contextmanager
def launch_browser():
    """One at a time in a process, so make it a fixture of a module."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        yield browser
        browser.close()


def open_page(browser, server):
    """Returns once the page has loaded. It can reach nothing but the server."""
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
    return page


def dismiss(page, text):
    """Waits for the notice with that text, and closes it."""
    notice = page.get_by_role("alert").filter(has_text=text)
    notice.get_by_role("button").click()
    expect(notice).to_have_count(0)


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
