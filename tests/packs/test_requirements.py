"""A node pack's requirements, from a folder of packages that the test makes."""

import importlib.metadata
import os
import tarfile
from pathlib import Path

import pytest
from packaging.version import Version

from comfyui_vulkan.node_environment import NodeEnvironment
from comfyui_vulkan.node_requirements import read_requirements
from packs.wheels import write_wheel

PROVIDED = {"numpy": Version("2.4.6"), "transformers": Version("5.0")}
TEXT = "# für alle\n--prefer-binary\nNumPy==1.26.4  # as packs do\n\naddict>=2 ; os_name != 'x'\n-e ./own\nnumpy>=1\n"

# A build back end that needs the standard library, compiled modules too, and a newer tool than ComfyUI's own.
BACKEND = """
import json, math, zipfile

def build_wheel(folder, *_, **__):
    import packaging
    with zipfile.ZipFile(f"{folder}/built-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("built.py", f"TOOL = {json.dumps(packaging.__version__)}")
        wheel.writestr("built-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: built\\nVersion: 1")
        wheel.writestr("built-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        wheel.writestr("built-1.dist-info/RECORD", "")
    return "built-1-py3-none-any.whl"
"""
PROJECT = "[build-system]\nrequires = ['packaging>=999']\nbuild-backend = 'backend'\nbackend-path = ['.']\n"


def read(folder, text, encoding="utf-8", newline="\n"):
    (folder / "requirements.txt").write_text(text, encoding=encoding, newline=newline)
    return read_requirements(folder / "requirements.txt", PROVIDED)


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n"), ("cp1252", "\r")],
)
def test_however_it_was_saved(tmp_path, encoding, newline):
    found = read(tmp_path, TEXT, encoding, newline)
    assert found.options == ["--prefer-binary"]
    assert found.packages == ["addict>=2 ; os_name != 'x'", "-e ./own", "numpy>=1"]
    assert [str(pin) for pin, _ in found.overruled] == ["NumPy==1.26.4"]


@pytest.mark.parametrize(
    ("line", "left"),
    [
        ("numpy==1.26 \\\n  --hash=sha256:00", []),
        ("numpy @ file:///numpy.whl#sha256=00", []),
        ("numpy<2\t# tab", []),
        ("transformers[torch]==4.0", ["transformers[torch]"]),
        ("numpy<2; python_version < '3'", ["numpy<2; python_version < '3'"]),
        ("git+file:///repository#egg=own", ["git+file:///repository#egg=own"]),
    ],
)
def test_pins_of_what_comfyui_runs_on_are_dropped(tmp_path, line, left):
    assert read(tmp_path, line).packages == left


def test_included_files_lose_their_pins_too(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "base.txt").write_text("numpy<2\nyacs\n-r ../requirements.txt\n--constraint=limits.txt")
    (tmp_path / "more" / "limits.txt").write_text("numpy<2\nyacs<1")
    found = read(tmp_path, "-r more/base.txt\naddict")
    assert (found.packages, found.constraints) == (["yacs", "addict"], ["yacs<1"])


def test_source_is_built_and_a_missing_package_costs_no_other(tmp_path, capfd, monkeypatch):
    for variable in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(variable)
    pack, source = tmp_path / "a pack", tmp_path / "built-1"
    write_wheel(pack / "packages", "packaging", "999")
    source.mkdir()
    (source / "backend.py").write_text(BACKEND)
    (source / "pyproject.toml").write_text(PROJECT)
    with tarfile.open(pack / "packages" / "built-1.tar.gz", "w:gz") as archive:
        archive.add(source, source.name)
    listed = pack / "requirements.txt"
    listed.write_text("--no-index\n-f packages\nnumpy==1.0\nabsent\nbuilt\n", encoding="utf-16", newline="\r\n")

    environment = NodeEnvironment(tmp_path / "data")
    environment.install(listed, pack.name)
    assert Path(environment.packages, "built.py").read_text() == 'TOOL = "999"'
    log, said = environment.root / "logs" / "a pack.log", capfd.readouterr()
    assert [line.partition("] ")[2] for line in (said.out + said.err).splitlines()] == [
        f"Installing the requirements of a pack into {environment.root}",
        f"a pack asks for numpy==1.0, and gets the numpy {importlib.metadata.version('numpy')} that ComfyUI runs on.",
        f"a pack may fail to load, as pip could not install absent. See {log}",
    ]
    assert "No matching distribution found for absent" in log.read_text()

    write_wheel(pack / "packages", "absent", "1")
    for expected in (2, 0):  # only what failed is tried again, and then nothing
        environment.install(listed, pack.name)
        assert len(capfd.readouterr().err.splitlines()) == expected
    assert "built" not in log.read_text().replace("built-1.tar.gz", "")
    assert Path(environment.packages, "absent").is_dir()


def test_an_included_file_that_is_missing_is_named(tmp_path, capfd):
    (tmp_path / "requirements.txt").write_text("-r gone.txt")
    NodeEnvironment(tmp_path).install(tmp_path / "requirements.txt", "pack")
    (line,) = capfd.readouterr().err.splitlines()
    assert "pack may fail to load" in line and "gone.txt" in line
