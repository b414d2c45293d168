"""A ComfyUI server in a child process, and workflows to post to it."""

import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil
import requests
from PIL import Image
from safetensors.numpy import load

CALLS_LINE = "[comfyui-vulkan] calls in this prompt: "
Workflow = dict[str, dict[str, Any]]


class Server:
    """Starts at once; the first request waits until it listens. `vulkan=None` is stock ComfyUI.

    `data` is its data folder. `models` may be shared between servers. `nodes` are files for its custom_nodes.
    """

    def __init__(
        self,
        data: Path,
        *flags: str,
        vulkan: str | None = "force",
        models: Path | None = None,
        environment: Mapping[str, str] | None = None,
        nodes: Sequence[Path] = (),
        front_end: bool = False,
        python: Sequence[str] = (sys.executable,),
    ) -> None:
        self.data = data
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._http = requests.Session()
        self._http.trust_env = False  # no proxy
        self._listening = False

        variables = {**os.environ, "COMFYUI_VULKAN_DATA": str(data), "PYTHONUNBUFFERED": "1", **(environment or {})}
        if search_path := variables.get("PYTHONPATH"):  # the server starts in another folder
            variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, search_path.split(os.pathsep)))
        (data / "custom_nodes").mkdir(parents=True, exist_ok=True)
        for path in (Path(__file__).with_name("probe_nodes.py"), *nodes):
            shutil.copy(path, data / "custom_nodes")
        if vulkan:
            command = ["-m", "comfyui_vulkan.launcher", "--vulkan", vulkan]
        else:
            command = [str(Path(variables["COMFYUI_PATH"], "main.py")), "--base-directory", str(data)]
            command += ["--database-url", "sqlite:///:memory:"]
        command += ["--port", str(port), "--disable-api-nodes", *flags]
        if models:
            (data / "models").symlink_to(models, target_is_directory=True)
        if not front_end:
            (data / "no-pages").mkdir(exist_ok=True)
            command += ["--front-end-root", str(data / "no-pages")]
        with (data / "server.log").open("wb") as log:
            self.process = subprocess.Popen([*python, *command], env=variables, stdout=log, stderr=log, cwd=data)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    @property
    def log(self) -> str:
        return (self.data / "server.log").read_text(errors="replace")

    def wait_for[T](self, condition: Callable[[], T | None], timeout: float = 600) -> T:
        """Polls until `condition` returns something."""
        deadline = time.monotonic() + timeout
        while not (outcome := condition()):
            if (status := self.process.poll()) is not None:
                raise RuntimeError(f"The server ended with status {status}:\n{self.log[-6000:]}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"The server hangs:\n{self.log[-6000:]}")
            time.sleep(0.02)
        return outcome

    def request(self, method: str, path: str, **options: Any) -> requests.Response:
        self._listening = self._listening or self.wait_for(lambda: "To see the GUI go to" in self.log)
        response = self._http.request(method, self.url + path, timeout=120, **options)
        if not response.ok:
            raise RuntimeError(f"{method} {path}: {response.status_code} {response.text}")
        return response

    def get(self, path: str) -> Any:
        return self.request("GET", path).json()

    def post(self, path: str, body: Any = None) -> requests.Response:
        return self.request("POST", path, json=body or {})

    def free(self, done: Callable[[], bool], **what: bool) -> None:
        """Asks again until it is `done`, as ComfyUI misses the request while it tidies up after a prompt."""
        for _ in range(6):
            self.post("/free", what)
            with suppress(TimeoutError):
                self.wait_for(done, timeout=20)  # a request too many would be carried out after the next prompt
                return
        raise TimeoutError(f"The server frees nothing:\n{self.log[-6000:]}")

    def memory_at_rest(self) -> tuple[int, int]:
        """MiB of VRAM in tensors, and of private RAM. Cached blocks and pages of model files are no leak."""
        [device] = self.get("/system_stats")["devices"]
        ram = psutil.Process(self.process.pid).memory_info()
        return (device["torch_vram_total"] - device["torch_vram_free"]) >> 20, (ram.rss - ram.shared) >> 20

    def forget_models(self) -> None:
        """Makes the next prompt read its models from their files."""
        log_from = len(self.log)
        self.free(lambda: " cache." in self.log[log_from:], free_memory=True)  # a new cache says which kind it is

    def upload(self, name: str, picture: Image.Image) -> None:
        """Makes a picture available to Load Image."""
        file = io.BytesIO()
        picture.save(file, "PNG")
        self.request("POST", "/upload/image", files={"image": (name, file.getvalue())}, data={"overwrite": "true"})

    def queue(self, workflow: Workflow) -> str:
        prompt_id: str = self.post("/prompt", {"prompt": workflow}).json()["prompt_id"]
        return prompt_id

    def outcome(self, prompt_id: str, log_from: int = 0) -> "Outcome":
        self.wait_for(lambda: "Prompt executed" in self.log[log_from:])  # requests would slow the worker thread
        history = self.wait_for(lambda: self.get(f"/history/{prompt_id}").get(prompt_id))
        return Outcome(self, history, self.log[log_from:])

    def run(self, workflow: Workflow, check: bool = True) -> "Outcome":
        """Queues a workflow and waits for it. A failure raises, if `check`."""
        log_from = len(self.log)
        outcome = self.outcome(self.queue(workflow), log_from)
        if check and outcome.error:
            raise RuntimeError(f"The prompt failed: {outcome.error}\n{outcome.log[-6000:]}")
        return outcome

    def cancel_midway(self, endless: Workflow) -> float:
        """Returns the seconds from Cancel to the prompt's end."""
        log_from = len(self.log)
        prompt_id = self.queue(endless)
        # The progress bar has moved, or the prompt has failed.
        self.wait_for(lambda: re.search(r"\| [1-9]\d*/\d+ \[|Prompt executed", self.log[log_from:]))
        began = time.perf_counter()
        self.post("/interrupt")
        if (error := self.outcome(prompt_id, log_from).error) != "interrupted":
            raise RuntimeError(f"The prompt was not cancelled: {error}")
        return time.perf_counter() - began


class Servers(ExitStack):
    """Servers that share a models folder, and that end with the block. So does all that they have written."""

    def __init__(self) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.models = self.folder / "models"
        (self.models / "checkpoints").mkdir(parents=True)

    def start(self, *flags: str, **settings: Any) -> Server:
        data = Path(tempfile.mkdtemp(dir=self.folder))
        return self.enter_context(Server(data, *flags, models=self.models, **settings))

    def start_stock(self, device: str, *flags: str, **settings: Any) -> Server:
        """Unpatched ComfyUI on "cpu" or "cuda"."""
        return self.start("--cpu" if device == "cpu" else "--disable-dynamic-vram", *flags, vulkan=None, **settings)


@dataclass(frozen=True)
class Outcome:
    """A finished prompt: its entry in the history, and what the server logged meanwhile."""

    server: Server
    history: dict[str, Any]
    log: str

    @property
    def error(self) -> str | None:
        messages = dict(self.history["status"]["messages"])
        if "execution_interrupted" in messages:
            return "interrupted"
        return messages["execution_error"]["exception_message"] if "execution_error" in messages else None

    @property
    def seconds(self) -> float:
        """By the server's clock."""
        times = [message["timestamp"] for _, message in self.history["status"]["messages"]]
        return (times[-1] - times[0]) / 1000

    @property
    def calls(self) -> dict[str, Any]:
        """The prompt's line in the log."""
        calls: dict[str, Any] = json.JSONDecoder().raw_decode(self.log.rpartition(CALLS_LINE)[2])[0]
        return calls

    @property
    def ran_on_gpu(self) -> bool:
        """Whether all of it did, at the first attempt."""
        calls = self.calls
        recovered = any(key.startswith("node ") for key in calls["recomputed"])
        return bool(calls["gpu"]) and not calls["cpu"] and not recovered

    def file(self, node: str) -> bytes:
        [files] = self.history["outputs"][node].values()
        return self.server.request("GET", "/view", params=files[0]).content

    def picture(self, node: str = "save") -> np.ndarray:
        """What a Save Image node saved, from 0 to 1."""
        return np.asarray(Image.open(io.BytesIO(self.file(node)))) / 255

    def tensor(self, node: str) -> np.ndarray:
        """What a Save Latent node saved."""
        return load(self.file(node))["latent_tensor"]


def node(kind: str, **inputs: Any) -> dict[str, Any]:
    return {"class_type": kind, "inputs": inputs}


def text_to_image(
    checkpoint: str = "sd15.safetensors", width: int = 64, height: int = 64, probes: bool = True, **sampling: Any
) -> Workflow:
    """ComfyUI's default workflow. `probes` also save its latent and pixels. `sampling` overrides KSampler's inputs."""
    defaults = {"seed": 1, "steps": 3, "cfg": 7.0, "sampler_name": "euler", "scheduler": "normal", "denoise": 1.0}
    links = {"model": ["loader", 0], "positive": ["positive", 0], "negative": ["negative", 0]}
    made = {
        "loader": node("CheckpointLoaderSimple", ckpt_name=checkpoint),
        "positive": node("CLIPTextEncode", clip=["loader", 1], text="a lighthouse at dusk, oil painting"),
        "negative": node("CLIPTextEncode", clip=["loader", 1], text="text, watermark"),
        "start": node("EmptyLatentImage", width=width, height=height, batch_size=1),
        "sampler": node("KSampler", latent_image=["start", 0], **(links | defaults | sampling)),
        "decode": node("VAEDecode", samples=["sampler", 0], vae=["loader", 2]),
        "latent": node("SaveLatent", samples=["sampler", 0], filename_prefix="latent"),
        **save_picture("decode"),
    }
    return {name: entry for name, entry in made.items() if probes or name not in ("latent", "probe", "pixels")}


def save_picture(source: str) -> Workflow:
    """Saves a node's picture as a PNG ("save") and unrounded ("pixels")."""
    return {
        "save": node("SaveImage", images=[source, 0], filename_prefix="picture"),
        "probe": node("PictureAsLatent", images=[source, 0]),
        "pixels": node("SaveLatent", samples=["probe", 0], filename_prefix="pixels"),
    }


def conclude(checks: Mapping[str, bool]) -> int:
    """Prints a benchmark's verdicts, and returns its exit status."""
    for name, passed in checks.items():
        print("passed:" if passed else "FAILED:", name)
    return int(not all(checks.values()))


def psnr(picture: np.ndarray, reference: np.ndarray) -> float:
    """In decibels, for values from 0 to 1."""
    with np.errstate(divide="ignore"):
        return float(-10 * np.log10(np.mean((picture.astype(np.float64) - reference) ** 2)))
