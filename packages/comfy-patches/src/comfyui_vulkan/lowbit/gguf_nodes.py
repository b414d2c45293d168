"""The nodes that load GGUF files. The reader is imported at first use, as it takes a while."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from comfyui_vulkan.patching import Editor

NONE = "none"
_FOLDERS = ("diffusion_models", "text_encoders")


def _models() -> ModuleType:
    from comfyui_vulkan.lowbit import gguf_models

    return gguf_models


def _is_gguf(path: Any) -> bool:
    return str(path).lower().endswith(".gguf")


def _files(folder: str) -> list[str]:
    import folder_paths

    return folder_paths.get_filename_list(folder)


def _path(folder: str, name: str) -> str:
    import folder_paths

    return folder_paths.get_full_path_or_raise(folder, name)


def _clip_types() -> dict[str, Any]:
    import comfy.sd

    return {kind.name.lower(): kind for kind in comfy.sd.CLIPType}


class DiffusionModelLoader:
    DESCRIPTION = "Loads a GGUF file from models/diffusion_models. Its weights stay packed on the GPU."
    CATEGORY, FUNCTION, RETURN_TYPES = "model/loaders", "load_unet", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"unet_name": (list(filter(_is_gguf, _files("diffusion_models"))),)}}

    def load_unet(self, unet_name: str, *ignored: Any, **also_ignored: Any) -> tuple[Any]:
        return (_models().load_diffusion_model(_path("diffusion_models", unet_name)),)


class TextEncoderLoader:
    DESCRIPTION = "Loads up to four text encoders from models/text_encoders, in GGUF or safetensors files."
    CATEGORY, FUNCTION, RETURN_TYPES = "model/loaders", "load", ("CLIP",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        names = sorted(_files("text_encoders"), key=lambda name: not _is_gguf(name))
        optional: dict[str, Any] = {f"clip_name{number}": ([NONE, *names],) for number in (2, 3, 4)}
        tooltip = "The mmproj file of a Qwen-VL model, unless it lies beside the model and is named after it."
        optional["vision"] = ([NONE, *filter(_is_gguf, names)], {"tooltip": tooltip})
        return {"required": {"clip_name1": (names,), "type": (list(_clip_types()),)}, "optional": optional}

    def load(self, type: str, vision: str = NONE, **names: str) -> tuple[Any]:
        import folder_paths

        paths = [_path("text_encoders", name) for _, name in sorted(names.items()) if name != NONE]
        tower = None if vision == NONE else _path("text_encoders", vision)
        embeddings = folder_paths.get_folder_paths("embeddings")
        return (_models().load_text_encoders(paths, embeddings, _clip_types()[type], vision=tower),)


class _AdvancedPackLoader(DiffusionModelLoader):
    """Its settings say how the pack unpacks a weight, which is not done here."""

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        idle = {"tooltip": "Has no effect: the weights stay packed."}
        dtypes = (["default", "target", "float32", "float16", "bfloat16"], idle)
        settings = {"dequant_dtype": dtypes, "patch_dtype": dtypes, "patch_on_device": ("BOOLEAN", idle)}
        return {"required": super().INPUT_TYPES()["required"] | settings}


def _pack_text_loader(inputs: Sequence[str], default_type: str) -> type:
    """Other packs call these nodes' functions too, by position."""

    class Loader(TextEncoderLoader):
        DESCRIPTION = "Loads text encoders from models/text_encoders, in GGUF or safetensors files."
        FUNCTION = "load_clip"

        @classmethod
        def INPUT_TYPES(cls) -> dict[str, Any]:
            choices = super().INPUT_TYPES()["required"]
            return {"required": {name: choices.get(name, choices["clip_name1"]) for name in inputs}}

        def load_clip(self, *args: str, **kwargs: str) -> tuple[Any]:
            given = dict(zip(dict.fromkeys([*inputs, "type"]), args, strict=False))
            return self.load(**{"type": default_type} | given | kwargs)

    return Loader


_NAMES = [f"clip_name{number}" for number in (1, 2, 3, 4)]
NODES = {
    "VulkanGGUFDiffusionModelLoader": ("Load GGUF Diffusion Model", DiffusionModelLoader),
    "VulkanGGUFTextEncoderLoader": ("Load GGUF Text Encoder", TextEncoderLoader),
    # As shared workflows name those of the ComfyUI-GGUF pack. ComfyUI lets no pack replace a node that it already has.
    "UnetLoaderGGUF": ("Unet Loader (GGUF)", DiffusionModelLoader),
    "UnetLoaderGGUFAdvanced": ("Unet Loader (GGUF/Advanced)", _AdvancedPackLoader),
    "CLIPLoaderGGUF": ("CLIPLoader (GGUF)", _pack_text_loader(["clip_name", "type"], "stable_diffusion")),
    "DualCLIPLoaderGGUF": ("DualCLIPLoader (GGUF)", _pack_text_loader([*_NAMES[:2], "type"], "sdxl")),
    "TripleCLIPLoaderGGUF": ("TripleCLIPLoader (GGUF)", _pack_text_loader(_NAMES[:3], "sd3")),
    "QuadrupleCLIPLoaderGGUF": ("QuadrupleCLIPLoader (GGUF)", _pack_text_loader(_NAMES, "stable_diffusion")),
}


def add_loaders(nodes: ModuleType, edit: Editor) -> None:
    """GGUF files also join the lists of ComfyUI's own loaders, which is where its model library sends them."""
    edit.expect(nodes, "NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "folder_paths")
    folders, sd = nodes.folder_paths, nodes.comfy.sd

    @edit.wrap(sd)
    def load_diffusion_model(original: Any, unet_path: str, *args: Any, **kwargs: Any) -> Any:
        return (_models().load_diffusion_model if _is_gguf(unet_path) else original)(unet_path, *args, **kwargs)

    @edit.wrap(sd)
    def load_clip(original: Any, ckpt_paths: Sequence[str], *args: Any, **kwargs: Any) -> Any:
        load = _models().load_text_encoders if any(map(_is_gguf, ckpt_paths)) else original
        return load(ckpt_paths, *args, **kwargs)

    # The other folders keep the old set, as their loaders cannot read GGUF.
    edit.set(folders, supported_pt_extensions=folders.supported_pt_extensions | {".gguf"})
    for folder in _FOLDERS:
        paths, extensions = folders.folder_names_and_paths[folder]
        folders.folder_names_and_paths[folder] = paths, extensions | {".gguf"}
    for name, (title, node) in NODES.items():
        nodes.NODE_CLASS_MAPPINGS[name], nodes.NODE_DISPLAY_NAME_MAPPINGS[name] = node, title
