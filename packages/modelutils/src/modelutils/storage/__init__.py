"""Model files: checking, streaming, writing and low-bit storage. Only `pipeline` drives these."""

import importlib
import logging

# Importing unifiedefficientloader renames two levels of the whole process's log.
_names = {level: logging.getLevelName(level) for level in (logging.WARNING, 15)}
importlib.import_module("unifiedefficientloader.logging_utils")
for _level, _name in _names.items():
    logging.addLevelName(_level, _name)
