"""What we add to ComfyUI's page: the Vulkan panel with the read-only route that feeds it, and example workflows."""

import json
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from aiohttp import web

from comfyui_vulkan import doctor
from comfyui_vulkan.model_paths import holds_models
from comfyui_vulkan.patches.startup import model_tools
from comfyui_vulkan.patching import Editor
from comfyui_vulkan.selection import distrust
from comfyui_vulkan.session import Session
from comfyui_vulkan.vulkan import vk


def serve(server: ModuleType, edit: Editor) -> None:
    edit.expect(server.nodes, "EXTENSION_WEB_DIRS")
    edit.expect(server.folder_paths, "models_dir", "get_folder_paths")
    edit.expect(server.execution.PromptQueue, "get_current_queue_volatile")
    session = edit.session

    @edit.wrap(server.PromptServer)
    def add_routes(original: Any, self: Any) -> None:
        @self.routes.get("/vulkan/status")
        async def status(request: web.Request) -> web.Response:
            return web.json_response(_status(session, server.folder_paths, self))

        server.nodes.EXTENSION_WEB_DIRS["comfyui-vulkan"] = str(Path(__file__).parents[1] / "web")
        self.app.middlewares.append(_list_example_workflows)
        self.app.router.add_static("/api/workflow_templates/modelutils", model_tools() / "example_workflows")
        original(self)


@web.middleware
async def _list_example_workflows(request: web.Request, handler: Any) -> Any:
    """ComfyUI's template browser looks for a node pack's workflows only in custom_nodes."""
    response = await handler(request)
    if request.path not in ("/workflow_templates", "/api/workflow_templates"):
        return response
    names = sorted(path.stem for path in model_tools().glob("example_workflows/*.json"))
    return web.json_response(json.loads(response.text) | {"modelutils": names})


def _status(session: Session, folder_paths: ModuleType, prompt_server: Any) -> dict[str, Any]:
    memory = [
        dict(zip(("free", "total"), vk.mem_get_info(gpu.index), strict=True), ours=vk.memory_reserved(gpu.index))
        for gpu in session.selection.gpus
    ]
    running, _ = prompt_server.prompt_queue.get_current_queue_volatile()
    return {
        "report": doctor.report(session.selection),
        "memory": memory,
        "running": [_position(prompt, getattr(prompt_server, "last_node_id", None)) for _, _, prompt, *_ in running],
        "last_prompt": session.last_prompt or None,
        "models_folder": folder_paths.models_dir,
        "notices": list(_notices(session, folder_paths)),
    }


def _position(prompt: dict[str, Any], node: str | None) -> str:
    """ComfyUI notes the node only for a prompt that came from a page."""
    return f"It is at {prompt[node]['class_type']} #{node}." if node in prompt else ""


def _notices(session: Session, folder_paths: ModuleType) -> Iterator[dict[str, str]]:
    """What the page says as soon as it opens."""
    selection = session.selection
    if not selection.gpus:
        severity = "info" if session.mode == "off" else "warn"
        yield {"severity": severity, "title": "Running on the CPU", "text": selection.why_cpu or ""}
    elif doubt := distrust([gpu.adapter for gpu in selection.gpus]):
        yield {"severity": "warn", "title": "Not running on a GPU's own driver", "text": doubt}

    kinds = ("checkpoints", "diffusion_models")
    if not holds_models(folder for kind in kinds for folder in folder_paths.get_folder_paths(kind)):
        text = (
            f"They go into {folder_paths.models_dir}, which has a folder for each kind, "
            "such as checkpoints or diffusion_models. Press R once they are there."
        )
        yield {"severity": "info", "title": "No models yet", "text": text}
