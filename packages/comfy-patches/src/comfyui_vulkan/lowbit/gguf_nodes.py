"""The nodes that load GGUF files. The reader is imported at first use, as it takes a while."""

from types import ModuleType
from typing import Any

from comfyui_vulkan.patching import Editor

NONE = "none"


def add_loaders(nodes: ModuleType, edit: Editor) -> None:
    edit.expect(nodes, "NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "folder_paths")
    folders = nodes.folder_paths
    kinds = {kind.name.lower(): kind for kind in nodes.comfy.sd.CLIPType}

    def files(folder: str) -> list[str]:
        found = (name for path in folders.get_folder_paths(folder) for name in folders.recursive_search(path)[0])
        return folders.filter_files_extensions(set(found), [".gguf"])

    class DiffusionModelLoader:
        DESCRIPTION = "Loads a GGUF file from models/diffusion_models. Its weights stay packed on the GPU."
        CATEGORY, FUNCTION, RETURN_TYPES = "model/loaders", "load", ("MODEL",)

        @classmethod
        def INPUT_TYPES(cls) -> dict[str, Any]:
            return {"required": {"unet_name": (files("diffusion_models"),)}}

        def load(self, unet_name: str) -> tuple[Any]:
            from comfyui_vulkan.lowbit.gguf_models import load_diffusion_model

            return (load_diffusion_model(folders.get_full_path_or_raise("diffusion_models", unet_name)),)

    class TextEncoderLoader:
        DESCRIPTION = "Loads up to four text encoders from models/text_encoders, in GGUF or safetensors files."
        CATEGORY, FUNCTION, RETURN_TYPES = "model/loaders", "load", ("CLIP",)

        @classmethod
        def INPUT_TYPES(cls) -> dict[str, Any]:
            packed = files("text_encoders")
            names = list(dict.fromkeys(packed + folders.get_filename_list("text_encoders")))
            optional: dict[str, Any] = {f"clip_name{number}": ([NONE, *names],) for number in (2, 3, 4)}
            optional["vision"] = ([NONE, *packed], {"tooltip": "The mmproj file of a Qwen-VL model."})
            return {"required": {"clip_name1": (names,), "type": (list(kinds),)}, "optional": optional}

        def load(self, type: str, vision: str = NONE, **names: str) -> tuple[Any]:
            from comfyui_vulkan.lowbit.gguf_models import load_text_encoders

            def path(name: str) -> str:
                return folders.get_full_path_or_raise("text_encoders", name)

            paths = [path(name) for _, name in sorted(names.items()) if name != NONE]
            tower = None if vision == NONE else path(vision)
            return (load_text_encoders(paths, tower, kinds[type], folders.get_folder_paths("embeddings")),)

    for name, title, node in (
        ("VulkanGGUFDiffusionModelLoader", "Load GGUF Diffusion Model", DiffusionModelLoader),
        ("VulkanGGUFTextEncoderLoader", "Load GGUF Text Encoder", TextEncoderLoader),
    ):
        nodes.NODE_CLASS_MAPPINGS[name], nodes.NODE_DISPLAY_NAME_MAPPINGS[name] = node, title
