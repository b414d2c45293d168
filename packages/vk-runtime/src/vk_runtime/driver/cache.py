"""Disposable files on disk. Each carries a checksum, so a damaged or half-written one is only a miss."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(os.environ.get("VKRT_CACHE") or platformdirs.user_cache_dir("vk_runtime", appauthor=False))


def read(name: str) -> bytes | None:
    try:
        stored = (folder() / name).read_bytes()
    except OSError:
        return None
    digest, contents = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return contents if hashlib.sha256(contents).digest() == digest else None


def write(name: str, contents: bytes) -> None:
    """Replaces the entry in one step. A full or read-only disk loses the entry and nothing else."""
    path = folder() / name
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(hashlib.sha256(contents).digest() + contents)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
