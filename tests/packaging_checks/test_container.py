"""The image's entry command, as a user with no passwd entry, where nothing but /data and /tmp can be written.

bubblewrap stands in for the container engine, and this environment for the packages that Nix builds.
"""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import requests

from packs.wheels import write_wheel
from scripts.provision import NATIVE, ROOT

PROBE_NODE = """
import json, os, sys, extra_package, torch
report = {"torch": torch.__file__, "extra": extra_package.__file__, "patched": "comfyui_vulkan.patching" in sys.modules}
from comfyui_manager.common.manager_util import make_pip_cmd
report["installer"] = make_pip_cmd([])
with open("/data/starts", "a") as file:
    print(json.dumps(report), file=file)
NODE_CLASS_MAPPINGS = {}
"""


class Container:
    def __init__(self, config, bwrap, folder):
        self.config, self.data, self.log = config, folder / "data", folder / "log"
        commands, drivers = folder / "bin", folder / "drivers"
        for each in (self.data, commands, drivers):
            each.mkdir()
        shutil.copy(next(NATIVE.glob("share/vulkan/icd.d/lvp_icd*.json")), drivers / "pinned_lvp.json")
        python = [sys.executable, "-P", str(ROOT / "nix/enter.py"), str(drivers), sys.executable]
        for name, command in {"python": python, "comfyui-vulkan": [*python, "-Pm", "comfyui_vulkan.launcher"]}.items():
            (commands / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
            (commands / name).chmod(0o755)

        wrapper_sets = ("COMFYUI_PATH", "VKRT_SHADERC", "LD_LIBRARY_PATH", "PIP_", "OMP_")
        self.variables = {name: value for name, value in os.environ.items() if name.startswith(wrapper_sets)}
        self.variables |= dict(setting.split("=", 1) for setting in config["Env"])
        self.variables["PATH"] = f"{commands}:{os.defpath}"

        own = {"data", "dev", "opt", "proc", "tmp"}
        visible = [path for path in Path("/").iterdir() if path.name not in own] + list(Path("/opt").glob("*"))
        self.engine = [bwrap, "--unshare-user", "--uid", "54321", "--gid", "54321", "--unshare-pid", "--as-pid-1"]
        self.engine += ["--die-with-parent", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"]
        for path in (*visible, ROOT, sys.base_prefix, commands, drivers):
            self.engine += ["--ro-bind-try", path, path]
        self.engine += ["--ro-bind", ROOT, "/opt/comfyui-vulkan", "--bind", self.data, "/data"]
        self.engine += ["--remount-ro", "/", "--chdir", config["WorkingDir"]]
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = str(free.getsockname()[1])
        self.url = f"http://127.0.0.1:{self.port}"

    def run(self, *arguments):
        command = [*self.engine, *self.config["Entrypoint"], *arguments]
        return subprocess.run(command, env=self.variables, capture_output=True, text=True, timeout=300)

    def is_healthy(self):
        check = [word.replace("8188", self.port) for word in self.config["Healthcheck"]["Test"][1:]]
        return subprocess.run(check, capture_output=True).returncode == 0

    def wait_until(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.3)

    @contextmanager
    def serving(self, *flags):
        command = [*self.engine, *self.config["Entrypoint"], "--port", self.port, "--listen", "127.0.0.1", *flags]
        with self.log.open("w") as log:
            # As an engine does. A shell's background job would pass on that it ignores SIGINT.
            self.process = subprocess.Popen(
                ["env", "--default-signal", *command], env=self.variables, stdout=log, stderr=log
            )
        try:
            self.wait_until(self.is_healthy)
            yield
            (first_process,) = psutil.Process(self.process.pid).children()
            first_process.send_signal(getattr(signal, self.config["StopSignal"]))
            assert self.process.wait(60) == 0, self.log.read_text()
        finally:
            self.process.kill()
            self.process.wait()


@pytest.fixture
def container(evaluate, tools, tmp_path):
    container = Container(evaluate("import ./nix/image-config.nix"), tools / "bwrap", tmp_path)
    refusal = container.run("true").stderr
    if refusal and not os.environ.get("CI"):
        pytest.skip(f"this system allows no user namespace: {refusal}")
    return container


def write_node(folder, requirements, code="NODE_CLASS_MAPPINGS = {}"):
    folder.mkdir(parents=True)
    (folder / "requirements.txt").write_text(requirements, encoding="utf-8-sig", newline="\r\n")
    (folder / "__init__.py").write_text(code)


def test_the_stand_in_is_read_only_and_knows_no_user(container):
    assert "getpwuid" in container.run("python", "-c", "import os, pwd; pwd.getpwuid(os.getuid())").stderr
    assert "Read-only" in container.run("python", "-c", "import os; open(os.__file__ + '.new', 'w')").stderr


@pytest.mark.slow
def test_serves_on_vulkan_from_an_empty_data_folder(container):
    assert not container.is_healthy()
    with container.serving("--vulkan", "force"):
        assert "llvmpipe" in requests.get(f"{container.url}/system_stats").json()["devices"][0]["name"]
        assert "<html" in requests.get(container.url).text
    assert "Traceback" not in container.log.read_text()
    assert (container.data / "user/comfyui.db").is_file()
    assert (container.data / "models/checkpoints").is_dir()


def test_says_why_it_cannot_use_the_data_folder(container):
    container.data.chmod(0o555)
    result = container.run()
    assert result.returncode == 1
    assert "--user" in result.stderr


@pytest.mark.network
@pytest.mark.slow
def test_custom_nodes_get_their_packages_and_the_manager_restarts_the_launcher(container):
    data = container.data
    write_wheel(data / "wheels", "extra_package", "1.0", ["torch"])
    write_wheel(data / "wheels", "torch", "0.1")
    write_wheel(data / "wheels", "needs_old_torch", "1.0", ["torch==0.1"])
    offline = "--no-index\n--find-links /data/wheels\n"
    write_node(data / "elsewhere/probe", offline + "torch==0.1  # as nodes do\nextra_package\n", PROBE_NODE)
    write_node(data / "custom_nodes/demanding", offline + "needs_old_torch\n")
    write_node(data / "custom_nodes/off.disabled", offline + "absent\n")
    (data / "extra_model_paths.yaml").write_text("mine: {custom_nodes: elsewhere}")
    (data / "user/__manager").mkdir(parents=True)
    (data / "user/__manager/config.ini").write_text("[default]\nnetwork_mode = offline\nuse_uv = True\n")

    with container.serving("--vulkan", "off", "--enable-manager", "--disable-api-nodes"):
        assert "4." in requests.get(f"{container.url}/v2/manager/version").text
        (packages,) = data.glob("python/*/lib/*/site-packages")
        assert not (packages / "torch").exists()
        shutil.unpack_archive(data / "wheels/torch-0.1-py3-none-any.whl", packages, "zip")  # as a rogue install.py may
        with pytest.raises(requests.ConnectionError):
            requests.post(f"{container.url}/v2/manager/reboot", json={})
        container.wait_until(lambda: (data / "starts").read_text().count("\n") == 2 and container.is_healthy())

    first, second = map(json.loads, (data / "starts").read_text().splitlines())
    assert first == second
    assert first["patched"] and first["extra"].startswith("/data/python/") and first["torch"].startswith(sys.prefix)
    assert first["installer"][0].startswith("/data/python/") and first["installer"][1:] == ["-m", "pip"]
    log = container.log.read_text()
    assert log.count("Installing the requirements of probe") == 1
    assert "probe asks for torch==0.1" in log
    assert log.count("demanding may fail to load") == 2
    assert "requirements of off" not in log
