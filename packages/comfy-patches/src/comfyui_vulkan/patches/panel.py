"""The Vulkan panel in ComfyUI's sidebar, and the read-only route that feeds it."""

from pathlib import Path
from types import ModuleType
from typing import Any

from aiohttp import web

from comfyui_vulkan import doctor
from comfyui_vulkan.patching import Editor
from comfyui_vulkan.vulkan import vk


def serve(server: ModuleType, edit: Editor) -> None:
    edit.expect(server.nodes, "EXTENSION_WEB_DIRS")
    session = edit.session

    async def status(request: web.Request) -> web.Response:
        memory = [
            dict(zip(("free", "total"), vk.mem_get_info(gpu.index), strict=True), ours=vk.memory_reserved(gpu.index))
            for gpu in session.selection.gpus
        ]
        report = doctor.report(session.selection)
        return web.json_response({"report": report, "memory": memory, "last_prompt": session.last_prompt or None})

    @edit.wrap(server.PromptServer)
    def add_routes(original: Any, self: Any) -> None:
        self.routes.get("/vulkan/status")(status)
        server.nodes.EXTENSION_WEB_DIRS["comfyui-vulkan"] = str(Path(__file__).parents[1] / "web")
        original(self)
