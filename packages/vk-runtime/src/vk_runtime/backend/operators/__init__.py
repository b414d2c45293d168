"""Importing this registers every operator."""

import importlib
import pkgutil

from .overloads import derive_forms

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
derive_forms()
