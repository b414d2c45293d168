"""Writes stable-diffusion.cpp's checkpoints: `python -m benchmarks.peer_files FOLDER FILE...`.

Its own conversion at load takes minutes for Flux, so a low-bit checkpoint is written as GGUF here.
"""

import functools
import sys
from pathlib import Path

import gguf
import numpy as np

from testbed import seeded

FASTEST_WITHOUT_MATRIX_CORES = gguf.GGMLQuantizationType.Q4_0
_BLOCKS = 65521  # a prime, so that no two rows are alike


def _save_gguf(tensors: seeded.Weights, path: Path) -> None:
    """The diffusion model's linear layers get quantised noise of their own deviation."""
    kind = FASTEST_WITHOUT_MATRIX_CORES
    block = gguf.GGML_QUANT_SIZES[kind][0]
    packed = {
        name: tensor.shape
        for name, tensor in tensors.items()
        if name.startswith("model.") and tensor.dim() == 2 and tensor.shape[1] % 256 == 0
    }

    @functools.cache
    def pool(k: int) -> np.ndarray:
        noise = np.random.default_rng(0).standard_normal((_BLOCKS, block), np.float32) / k**0.5
        most = max(n for n, length in packed.values() if length == k) * k // block
        return np.tile(gguf.quantize(noise, kind), (1 + most // _BLOCKS, 1))

    writer = gguf.GGUFWriter(partial := path.with_suffix(".partial"), path.stem)
    for name, tensor in tensors.items():
        if name in packed:
            n, k = packed[name]
            writer.add_tensor(name, pool(k)[: n * k // block].reshape(n, -1), raw_dtype=kind)
        elif tensor.is_floating_point():
            writer.add_tensor(name, np.atleast_1d(tensor.half().numpy()))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(path)


def main() -> None:
    folder, *names = sys.argv[1:]
    seeded.import_stock_comfyui("--cpu")
    checkpoint = functools.lru_cache(1)(seeded.checkpoint)
    for path in (Path(folder, name) for name in names):
        (_save_gguf if path.suffix == ".gguf" else seeded.save)(checkpoint(path.stem), path)


if __name__ == "__main__":
    main()
