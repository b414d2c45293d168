"""extra_model_paths.yaml as people write it, read by ComfyUI's own loader with our patch."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from comfyui_vulkan.model_paths import BadModelPaths, read_sections

EXAMPLE = Path(os.environ["COMFYUI_PATH"], "extra_model_paths.yaml.example").read_text()
CLEAN = "mine:\n  base_path: /models\n  loras: |\n    a\n    b\n"
LIST_PATHS = """
import json, os, sys
from pathlib import Path
if sys.argv[1] == "patched":
    from comfyui_vulkan import launcher, session
    launcher.prepare(session.Session("off", Path(os.environ["COMFYUI_PATH"])))
else:
    sys.path.insert(0, os.environ["COMFYUI_PATH"])
import folder_paths, utils.extra_config
utils.extra_config.load_extra_path_config(os.environ["FILE"])
print(json.dumps({kind: paths for kind, (paths, _) in folder_paths.folder_names_and_paths.items()}))
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "extra_model_paths.yaml"


def read(file, content):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_sections(file).values())


def load(file, how):
    command = [sys.executable, "-c", LIST_PATHS, how]
    return subprocess.run(command, env=os.environ | {"FILE": str(file)}, capture_output=True, text=True)


@pytest.mark.parametrize("content", ["", "\n", "---\n", EXAMPLE, "mine:\n", "mine:\n  loras:\n  vae: ''\n"])
def test_nothing_is_no_error(file, content):
    assert not any(read(file, content))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "  \n"),
        CLEAN.replace("    b", "    \tb\n\n  vae:"),
        "mine:\n  base_path: '/models'\n  loras: [a, b]",
        "mine:\n  base_path: /models\n  loras: a\n  loras: b",
        "mine:\n  <<: {base_path: /models}\n  loras:\n    - a\n    - b",
        json.dumps({"mine": {"base_path": "/models", "loras": "a\nb"}}),
    ],
)
def test_spellings_of_one_file(file, content):
    assert read(file, content) == [{"base_path": "/models", "loras": "a\nb"}]


def test_folders_stay_as_typed_and_no_section_is_lost(file):
    content = "a:\n  base_path: ~\n  vae: 010\n  is_default: 'false'\na:\n  loras: D:\\new\n  is_default: yes"
    assert read(file, content) == [
        {"base_path": "~", "vae": "010", "is_default": False},
        {"loras": "D:\\new", "is_default": True},
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("mine:\n\tloras: a", "line 2: there is a tab"),
        ("mine:\n  vae: a\n  loras:\tb", "line 3: there is a tab"),
        ("#mine:\n  loras: a", "line 2: expected lines such as"),
        ("\n/models", "line 2: expected a section's name"),
        ("mine:\n  loras:\n    vae: a", "line 3: expected a folder"),
        ("mine:\n    loras: a\n  vae: b", "line 3: .* begins in line 1"),
        ("mine:\n  base_path: [a, b]", "line 2: base_path takes one"),
        ('mine:\n  loras: "C:\\models"', "line 2: a backslash"),
        ('mine:\n  loras: "C:\\temp"', "line 2: a backslash"),
        ('mine:\n  loras: "C:\\Users"', "line 2: a backslash"),
        ("mine:\n  loras: mod\xe8les".encode("cp1252"), "line 2: .* UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_line(file, content, message):
    with pytest.raises(BadModelPaths, match=f"{re.escape(str(file))}, {message}"):
        read(file, content)


def test_comfyuis_example_gives_the_paths_that_it_gives_unpatched(file):
    file.write_text(re.sub(r"^#(?=\w+:$| {5})", "", EXAMPLE, flags=re.MULTILINE).replace("#is_default", "is_default"))
    paths = json.loads(load(file, "patched").stdout)
    assert paths["loras"][0] == str(file.parent / "path/to/comfyui/models/loras")
    assert paths == json.loads(load(file, "stock").stdout)


@pytest.mark.parametrize(("content", "message"), [("mine:\n\tloras: a", ", line 2"), (None, " cannot be read")])
def test_start_up_stops_without_a_traceback(file, content, message):
    if content:
        file.write_text(content)
    result = load(file, "patched")
    assert result.returncode == 1
    assert result.stderr.startswith(f"[comfyui-vulkan] {file}{message}")
