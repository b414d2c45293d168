"""Times text generation by Qwen3 4B with seeded weights: `python -m benchmarks.generation vk|cuda|cpu`.

The figure is the time that each further token adds, with the TextGenerate node's default sampling.
"""

import argparse
import statistics
import sys
import time
from typing import Any

import torch

from benchmarks.comfy_side import import_comfyui
from benchmarks.encoders import LLAMA, text_encoder
from benchmarks.protocol import warm_up

SAMPLING = {"temperature": 0.7, "top_k": 64, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.05, "seed": 0}
ROUNDS = 3


def _seconds(clip: Any, words: int, tokens: int) -> tuple[float, float]:
    """By the clock, and on this thread's processor."""
    prompt = clip.tokenize("word " * words)
    start, own = time.perf_counter(), time.thread_time()
    assert len(clip.generate(prompt, max_length=tokens, **SAMPLING)) == tokens
    return time.perf_counter() - start, time.thread_time() - own


@torch.inference_mode()
def measure(options: argparse.Namespace) -> None:
    import comfy.model_management as management
    from comfy.text_encoders import z_image

    shrunk = LLAMA if options.tiny else {}
    dtype = getattr(torch, options.dtype)
    clip = text_encoder(z_image.te(dtype), z_image.ZImageTokenizer, qwen3_4b_model_config=shrunk)
    tokens = options.tokens
    first, _ = _seconds(clip, 1, 4)
    warm_up(lambda steps: _seconds(clip, 1, 16 * steps))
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
        f"{2 * (tokens + 2)} words, {first:.1f} s to load and write four tokens"
    )
    if options.profile and options.device == "vk":
        with sys.modules["vk_runtime"].profile() as profile:
            _seconds(clip, 1, 10)
        print(f"A short prompt and ten tokens:\n{profile.table()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["vk", "cuda", "cpu"])
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16", help="of the weights")
    parser.add_argument("--tiny", action="store_true", help="all the layers, but narrow: shows the host's share")
    parser.add_argument("--profile", action="store_true")
    options, flags = parser.parse_known_args()
    import_comfyui(options.device, flags)
    measure(options)


if __name__ == "__main__":
    main()
