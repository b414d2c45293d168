"""The NixOS module's unit, read back by the rules of systemd.syntax and systemd.service."""

import json
import re

import pytest

DEFAULTS = {
    "listenAddress": "127.0.0.1",
    "port": 8188,
    "dataDir": "/var/lib/comfyui-vulkan",
    "user": "comfyui-vulkan",
    "group": "comfyui-vulkan",
    "extraModelPaths": {},
    "device": None,
    "mode": "auto",
    "customNodes": {},
    "extraArgs": [],
    "environment": {},
}
AWKWARD = '/srv/100%h "my" it\'s \\ $HOME ${USER}: é'


@pytest.fixture
def unit(evaluate):
    arguments = 'program = "/serve"; createFolder = "/create"; nodesFolder = "/nodes"; writeJSON = builtins.toJSON;'
    return lambda **options: evaluate(f"import ./nix/service.nix {{ cfg = given; {arguments} }}", DEFAULTS | options)


def expand(text, sign):
    """A doubled sign stands for itself. A single one would be replaced by systemd."""
    assert sign not in text.replace(sign * 2, "")
    return text.replace(sign * 2, sign)


def words(line):
    quoted = re.findall(r'"(?:[^"\\\n]|\\.)*"', line)
    assert " ".join(quoted) == line
    return [expand(json.loads(word), "%") for word in quoted]


def command(line):
    return [expand(word, "$") for word in words(line)]


def test_defaults_serve_on_loopback_without_privileges(unit):
    service = unit()["serviceConfig"]
    assert command(service["ExecStart"])[:4] == ["/serve", "--vulkan=auto", "--listen=127.0.0.1", "--port=8188"]
    assert service["CapabilityBoundingSet"] == ""
    assert unit(port=80)["serviceConfig"]["AmbientCapabilities"] == "CAP_NET_BIND_SERVICE"


def test_users_strings_stay_text(unit):
    extra = [AWKWARD, "two\nlines", ";", ""]
    result = unit(dataDir=AWKWARD, extraArgs=extra, device=0, environment={"NOTE": "50%"})
    service = result["serviceConfig"]
    assert command(service["ExecStart"])[-len(extra) :] == extra
    assert command(service["ExecStartPre"].removeprefix("+"))[1] == AWKWARD
    assert words(service["BindPaths"][0]) == ["-" + AWKWARD]
    environment = {name: expand(value, "%") for name, value in result["environment"].items()}
    assert environment.items() >= {"COMFYUI_VULKAN_DATA": AWKWARD, "NOTE": "50%", "PYTORCH_VULKAN_DEVICE": "0"}.items()


def test_model_folders_are_awaited_bound_and_passed_on(unit):
    paths = {
        "nas": {"base_path": AWKWARD, "is_default": True, "loras": ["lora", "lycoris"]},
        "home": {"vae": "/home/me/vae"},
    }
    result = unit(extraModelPaths=paths, customNodes={"mine": "/home/me/node"})
    folders = {AWKWARD, "/home/me/vae", "/home/me/node"}
    service = result["serviceConfig"]
    assert set(words(" ".join(result["unitConfig"]["RequiresMountsFor"]))) == folders | {DEFAULTS["dataDir"]}
    assert set(words(" ".join(service["BindReadOnlyPaths"]))) == {"-" + folder for folder in folders}
    assert json.loads(command(service["ExecStart"])[4].removeprefix("--extra-model-paths-config=")) == {
        "nas": {"base_path": AWKWARD, "is_default": True, "loras": "lora\nlycoris"},
        "home": {"vae": "/home/me/vae"},
        "nixos-module": {"custom_nodes": "/nodes"},
    }
