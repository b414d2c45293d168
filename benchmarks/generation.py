"""Times the TextGenerate node on Qwen3 4B with seeded weights: `python -m benchmarks.generation vk|cuda|cpu`.

The figure is the time that each further token adds, with the node's default sampling. The prompt's time is apart.
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks import seeded
from comfyui_vulkan.launcher import prepare
from comfyui_vulkan.session import Session

TINY = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
SAMPLING = {
    "sampling_mode": "on",
    "temperature": 0.7,
    "top_k": 64,
    "top_p": 0.95,
    "min_p": 0.05,
    "repetition_penalty": 1.05,
    "seed": 0,
}
ROUNDS = 3


def text_encoder(model: type, tokenizer: type, **options: Any) -> Any:
    """A seeded `comfy.sd.CLIP`. The options are ComfyUI's `model_options`."""
    import comfy.sd

    target = SimpleNamespace(clip=model, tokenizer=tokenizer, params={})
    clip = comfy.sd.CLIP(target, model_options={"initial_device": torch.device("cpu"), **options})
    seeded.fill(clip.cond_stage_model)
    return clip


def generate(clip: Any, prompt: str, tokens: int, sampling: dict[str, Any] = SAMPLING) -> str:
    from comfy_extras.nodes_textgen import TextGenerate

    return TextGenerate.execute(clip, prompt, tokens, sampling).args[0]


def _seconds(clip: Any, words: int, tokens: int) -> tuple[float, float]:
    """By the clock, and on this thread's processor."""
    start, own = time.perf_counter(), time.thread_time()
    generate(clip, "word " * words, tokens)
    return time.perf_counter() - start, time.thread_time() - own


@torch.inference_mode()
def measure(options: argparse.Namespace) -> None:
    import comfy.model_management as management
    from comfy.text_encoders import z_image

    shrunk = TINY if options.tiny else {}
    dtype = getattr(torch, options.dtype)
    clip = text_encoder(z_image.te(dtype), z_image.ZImageTokenizer, qwen3_4b_model_config=shrunk)
    tokens = options.tokens
    first, _ = _seconds(clip, 1, 1 + tokens)
    rounds = []
    for number in range(1, ROUNDS + 1):
        words = number * (tokens + 2)  # every token meets a length that is new to the device, as in real use
        _seconds(clip, words, 1)
        prompt, whole = _seconds(clip, words, 1), _seconds(clip, words, 1 + tokens)
        rounds.append([prompt[0], *((after - before) / tokens for before, after in zip(prompt, whole, strict=True))])
    prompt_time, token_time, host_time = (1e3 * statistics.median(column) for column in zip(*rounds, strict=True))
    print(
        f"{management.get_torch_device_name(management.get_torch_device())}, {options.dtype}: "
        f"{token_time:.2f} ms a token ({host_time:.2f} ms of the host's time), {prompt_time:.0f} ms for a prompt of "
        f"{2 * (tokens + 2)} words, {first:.1f} s for the first run with loading"
    )
    if options.profile and options.device == "vk":
        with sys.modules["vk_runtime"].profile() as profile:
            _seconds(clip, 1, 10)
        print(f"A short prompt and ten tokens:\n{profile.table()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["vk", "cuda", "cpu"])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16", help="of the weights")
    parser.add_argument("--tiny", action="store_true", help="all the layers, but narrow: shows the host's share")
    parser.add_argument("--profile", action="store_true")
    options, flags = parser.parse_known_args()
    if options.device == "vk":
        prepare(Session("force", Path(os.environ["COMFYUI_PATH"])), flags)
    else:
        seeded.import_stock_comfyui(*flags, *(["--cpu"] if options.device == "cpu" else []))
    measure(options)


if __name__ == "__main__":
    main()
