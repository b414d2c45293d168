"""Fetches what pip cannot. Runs where provision.py has installed the downloaders.

download.py comfyui FOLDER             unpacks the pinned ComfyUI tree
download.py conda PREFIX PACKAGE...    installs packages from conda-forge
"""

import asyncio
import hashlib
import os
import shutil
import sys
import tarfile
from pathlib import Path

import rattler
from pypi_simple import PYPI_SIMPLE_ENDPOINT, PyPISimple

from provision import PINS


def fetch_comfyui(destination: Path) -> None:
    """Takes one folder from a source distribution, which is checked by hash and never built."""
    sdist = PINS["comfyui"]["sdist"]
    staging = destination.with_suffix(".partial")
    shutil.rmtree(staging, ignore_errors=True)
    archive = staging / sdist["file"]
    with PyPISimple(os.environ.get("PIP_INDEX_URL", PYPI_SIMPLE_ENDPOINT)) as index:
        files = {file.filename: file for file in index.get_project_page(sdist["project"], timeout=60).packages}
        index.download_package(files[sdist["file"]], archive, verify=False, timeout=60)
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    if digest != sdist["sha256"]:
        sys.exit(f"{sdist['file']} has the SHA-256 {digest}, but pins.toml expects {sdist['sha256']}.")
    with tarfile.open(archive) as tar:
        members = [member for member in tar if member.name.startswith(sdist["folder"] + "/")]
        tar.extractall(staging, members, filter="data")
    shutil.rmtree(destination, ignore_errors=True)
    (staging / sdist["folder"]).rename(destination)
    shutil.rmtree(staging)


async def install_conda(prefix: Path, packages: list[str]) -> None:
    cache = os.environ.get("RATTLER_CACHE_DIR")  # install() heeds it by itself
    gateway = rattler.Gateway(cache_dir=Path(cache) if cache else None)
    mirror = os.environ.get("CONDA_CHANNEL_ALIAS")
    channel = f"{mirror.rstrip('/')}/conda-forge" if mirror else "conda-forge"
    records = await rattler.solve([channel], packages, gateway, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    sys.tracebacklimit = 0  # A failed download's reason is all that a user needs.
    match sys.argv[1:]:
        case ["comfyui", folder]:
            fetch_comfyui(Path(folder))
        case ["conda", prefix, *packages]:
            asyncio.run(install_conda(Path(prefix), packages))
        case _:
            sys.exit(__doc__)
