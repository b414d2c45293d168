"""Stands in for shaderc.dll under Wine: sources go to the Linux library, at the address in VKRT_SHADERC."""

import ctypes
import os
from types import SimpleNamespace


class RemoteShaderc:
    """A result is a pair: whether compiling failed, and the message or the code."""

    def __init__(self, address):
        from xmlrpc.client import ServerProxy

        def compile_into_spv(compiler, source, *settings):
            return ServerProxy(address, use_builtin_types=True).translate(source)

        self._functions = SimpleNamespace(
            compile_into_spv=compile_into_spv,
            result_get_compilation_status=lambda result: result[0],
            result_get_error_message=lambda result: result[1],
            result_get_bytes=lambda result: result[1],
            result_get_length=lambda result: len(result[1]),
        )

    def __getattr__(self, name):
        return getattr(self._functions, name.removeprefix("shaderc_"), lambda *arguments: None)


class Library(ctypes.CDLL):
    def __new__(cls, name, *arguments, **options):
        return RemoteShaderc(name) if name == os.environ.get("VKRT_SHADERC") else super().__new__(cls)


ctypes.CDLL = Library
