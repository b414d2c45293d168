"""GLSL to SPIR-V, through libshaderc."""

import ctypes
import ctypes.util
import functools
import hashlib
import os
from ctypes import c_char_p, c_int, c_size_t, c_uint32, c_void_p

from . import cache
from .errors import VulkanError, VulkanUnavailable

_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "compiler_initialize": (c_void_p, []),
    "compile_options_initialize": (c_void_p, []),
    "compile_options_set_target_env": (None, [c_void_p, c_int, c_uint32]),
    "compile_into_spv": (c_void_p, [c_void_p, c_char_p, c_size_t, c_int, c_char_p, c_char_p, c_void_p]),
    "result_get_compilation_status": (c_int, [c_void_p]),
    "result_get_error_message": (c_char_p, [c_void_p]),
    "result_get_length": (c_size_t, [c_void_p]),
    "result_get_bytes": (c_void_p, [c_void_p]),
    "result_release": (None, [c_void_p]),
}
_VULKAN, _VERSION_1_2, _COMPUTE_SHADER = 0, 1 << 22 | 2 << 12, 2
_REMEDY = "Install shaderc 2025.2 or newer, or set VKRT_SHADERC to the path of its library."


class Compiler:
    """One compiler, which any number of threads may use at once.

    Its optimiser stays off: drivers optimise anyway, and it has miscompiled cooperative matrices.
    """

    def __init__(self) -> None:
        path = os.environ.get("VKRT_SHADERC") or next(
            filter(None, map(ctypes.util.find_library, ("shaderc_shared", "shaderc"))), "libshaderc_shared.so.1"
        )
        try:
            self._library = ctypes.CDLL(path)
            for name, (result, parameters) in _SIGNATURES.items():
                function = getattr(self._library, f"shaderc_{name}")
                function.restype, function.argtypes = result, parameters
        except (OSError, AttributeError) as error:
            raise VulkanUnavailable(f"The GLSL compiler, shaderc, could not be loaded ({error}). {_REMEDY}") from None
        self._handle = self._library.shaderc_compiler_initialize()
        self._options = self._library.shaderc_compile_options_initialize()
        self._library.shaderc_compile_options_set_target_env(self._options, _VULKAN, _VERSION_1_2)

    def compile(self, source: str) -> bytes:
        text = source.encode()
        entry = f"spirv/{hashlib.sha256(text).hexdigest()}"
        if (code := cache.read(entry)) is None:
            cache.write(entry, code := self._translate(text))
        return code

    def require(self, extension: str) -> None:
        """Fails at once, and not at some later kernel, when the library predates a GLSL extension."""
        try:
            self._translate(f"#version 460\n#extension {extension} : require\nvoid main() {{}}".encode())
        except VulkanError:
            raise VulkanUnavailable(f"This shaderc is too old: it lacks {extension}. {_REMEDY}") from None

    def _translate(self, text: bytes) -> bytes:
        shaderc = self._library
        result = shaderc.shaderc_compile_into_spv(
            self._handle, text, len(text), _COMPUTE_SHADER, b"kernel", b"main", self._options
        )
        try:
            if shaderc.shaderc_result_get_compilation_status(result):
                raise VulkanError(shaderc.shaderc_result_get_error_message(result).decode(errors="replace"))
            return ctypes.string_at(shaderc.shaderc_result_get_bytes(result), shaderc.shaderc_result_get_length(result))
        finally:
            shaderc.shaderc_result_release(result)


compiler = functools.cache(Compiler)
