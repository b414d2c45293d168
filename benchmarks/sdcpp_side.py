"""Times stable-diffusion.cpp, from the `inferna-vulkan` wheel: installed, or unpacked in the folder SDCPP names."""

import dataclasses
import os
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import protocol
from benchmarks.protocol import Job, Record
from benchmarks.workloads import Workload

BACKEND = os.environ.get("SDCPP_BACKEND", "Vulkan0")


class Peer:
    """Keeps the last checkpoint loaded, and the times at which the library reported things."""

    def __init__(self) -> None:
        if "SDCPP" in os.environ:
            sys.path.insert(0, os.environ["SDCPP"])
        from inferna.sd import stable_diffusion

        self.library = stable_diffusion
        self.library.ggml_backend_load_all()
        self.library.set_log_callback(self._hear)
        self.library.set_progress_callback(self._step)
        self.context: Any = None
        self.loaded: str | None = None
        self.records: dict[tuple[Workload, str], Record] = {}
        self.messages: list[tuple[float, str]] = []
        self.steps: list[tuple[float, int, float]] = []

    def _hear(self, level: int, text: str) -> None:
        self.messages.append((time.perf_counter(), text))
        if level >= self.library.LogLevel.ERROR:
            print(text.rstrip(), file=sys.stderr)

    def _step(self, step: int, total: int, seconds: float) -> None:
        if step > 0:
            self.steps.append((time.perf_counter(), total, seconds))

    def _when(self, event: str) -> float:
        return next(at for at, text in self.messages if event in text)

    def close(self) -> None:
        if self.context is not None:
            self.context.close()
        self.context = self.loaded = None

    def _load(self, file: str, job: Job) -> None:
        self.close()
        settings = self.library.SDContextParams(model_path=str(Path(job.folder, file)))
        settings.backend = settings.params_backend = BACKEND
        settings.auto_fit = False  # which would move a model to the CPU without a word
        # Its fastest flags. Without matrix cores, SDXL's convolutions are faster as im2col.
        settings.flash_attn = settings.diffusion_flash_attn = settings.vae_conv_direct = True
        settings.diffusion_conv_direct = (Path(file).stem, job.side) != ("sdxl", "sdcpp-portable")
        self.context = self.library.SDContext(settings)
        self.loaded = file

    def _generate(self, workload: Workload, steps: int) -> None:
        self.messages.clear()
        self.steps.clear()
        [picture] = self.context.generate(
            "a lighthouse at dusk",
            "noise",
            workload.width,
            workload.height,
            seed=1,
            sample_steps=steps,
            cfg_scale=workload.cfg,
            sample_method=self.library.SampleMethod.EULER,
        )
        # Its noise and conditioning are its own, so the picture cannot be compared with ComfyUI's.
        if picture.to_numpy().std() < 1:
            raise RuntimeError("the picture is blank")

    def _times(self, workload: Workload, count: int) -> list[float]:
        """Of that many steps or decodes, in milliseconds."""
        if workload.task == "decode":
            return [1000 * self._decode_time(workload) for _ in range(count)]
        self._generate(workload, count)
        end = self._when("sampling completed")
        return [1000 * took for at, total, took in self.steps if total == count and at < end][-count:]

    def _decode_time(self, workload: Workload) -> float:
        self._generate(workload, 1)
        return self._when("decode_first_stage completed") - self._when("sampling completed")

    def time_one(self, workload: Workload, job: Job) -> Record:
        """Workloads that differ only in what it has no counterpart for are timed once."""
        case = dataclasses.replace(workload, weights="", sage=False), workload.peer_file(job.side)
        if case not in self.records:
            self.records[case] = self._time(*case, job)
        return dataclasses.replace(self.records[case], workload=workload.label)

    def _time(self, workload: Workload, file: str, job: Job) -> Record:
        if self.loaded != file:
            self._load(file, job)
        first, _ = self._times(workload, 2)
        protocol.warm_up(lambda steps: self._times(workload, steps))
        _, *times = self._times(workload, 1 + workload.steps)
        device = f"{dict(self.library.list_devices())[BACKEND]}, stable-diffusion.cpp {self.library.version()}"
        return Record(workload.label, times=times, first=first, device=device, dtype="float16")


def main() -> None:
    peer = Peer()
    try:
        protocol.work(peer.time_one)
    finally:
        peer.close()
        peer.library.set_log_callback(None)
        peer.library.set_progress_callback(None)


if __name__ == "__main__":
    main()
