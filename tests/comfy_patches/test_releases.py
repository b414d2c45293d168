"""`--comfyui latest` and `--comfyui vX.Y.Z`, against a local repository and a local folder of wheels."""

import os
import subprocess
import sys
import zipfile

import pytest

from comfyui_vulkan import releases

MAIN = """
import importlib.metadata, sys
import simpleeval
print("release", {tag!r}, getattr(simpleeval, "MARK", "installed"), *sys.argv[1:])
"""
STUBS = {
    "comfy/options.py": "def enable_args_parsing(): pass",
    "comfy/cli_args.py": "class args: cpu = enable_manager = extra_model_paths_config = None",
    "folder_paths.py": "def get_folder_paths(name): return []",
    "utils/extra_config.py": "load_extra_path_config = None",
}


def git(repository, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", "-C", repository, *identity, *arguments], check=True, capture_output=True)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Tags a commit of a stand-in for ComfyUI. pip sees one wheel, which is newer than the installed package."""
    repository = tmp_path / "upstream"
    for name, text in STUBS.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)
    git(repository, "init")
    with zipfile.ZipFile(tmp_path / "simpleeval-99-py3-none-any.whl", "w") as wheel:
        wheel.writestr("simpleeval.py", "MARK = 'fetched'")
        wheel.writestr("simpleeval-99.dist-info/METADATA", "Metadata-Version: 2.1\nName: simpleeval\nVersion: 99\n")
        wheel.writestr("simpleeval-99.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("simpleeval-99.dist-info/RECORD", "")
    monkeypatch.setenv("COMFYUI_VULKAN_REPOSITORY", repository.as_uri())
    monkeypatch.setenv("COMFYUI_VULKAN_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))

    def tag(name, requirements="torch"):
        (repository / "main.py").write_text(MAIN.format(tag=name))
        (repository / "requirements.txt").write_text(requirements)
        git(repository, "add", ".")
        git(repository, "commit", "-m", name)
        git(repository, "tag", name)

    return tag


def launch(release):
    command = [sys.executable, "-m", "comfyui_vulkan.launcher", "--comfyui", release]
    return subprocess.run(command, capture_output=True, text=True)


def test_latest_release_runs_on_its_own_requirements_and_later_offline(publish, tmp_path):
    publish("v0.10.0", "torch\n# a comment\nsimpleeval==99\n")
    for other in ("v0.9.0", "v0.11.0-rc1", "nightly"):
        publish(other)
    first = launch("latest")
    assert "release v0.10.0 fetched" in first.stdout, first.stderr
    assert "comfyui-latest.db" in first.stdout
    [packages] = (tmp_path / "data" / "releases" / "v0.10.0").glob("packages-*")
    assert not list(packages.glob("torch*"))
    assert subprocess.run([sys.executable, "-c", "from simpleeval import MARK"], capture_output=True).returncode

    os.rename(tmp_path / "upstream", tmp_path / "unreachable")
    offline = launch("latest")
    assert "release v0.10.0 fetched" in offline.stdout
    assert "Using v0.10.0, which was fetched before" in offline.stderr
    assert "Installing" not in offline.stderr


def test_new_release_is_taken_and_the_old_one_stays(publish, tmp_path):
    store = tmp_path / "releases"
    for name in ("v1.0.0", "v1.0.1"):
        publish(name)
        assert name in (releases.fetch("latest", store) / "main.py").read_text()
    assert "v1.0.0" in (releases.fetch("v1.0.0", store) / "main.py").read_text()


@pytest.mark.parametrize(
    ("release", "message"), [("v2.0.0", "v2.0.0 could not be fetched"), ("v1.0.0", "could not be installed")]
)
def test_what_cannot_be_had_is_named_and_leaves_nothing_half_made(publish, tmp_path, release, message):
    publish("v1.0.0", "torch>=99")
    result = launch(release)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not list((tmp_path / "data" / "releases").glob("*/pa*"))
