"""Text encoders with seeded weights, and the changes that shrink each family's configuration."""

from types import SimpleNamespace
from typing import Any

import torch

from testbed import seeded

CLIP = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_hidden_layers": 3}
T5 = {"d_model": 128, "d_ff": 256, "num_heads": 2, "num_layers": 2}
LLAMA = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}


def text_encoder(model: type, tokenizer: type, **options: Any) -> Any:
    """A `comfy.sd.CLIP`. The options are ComfyUI's `model_options`, such as `t5xxl_model_config`."""
    import comfy.sd

    target = SimpleNamespace(clip=model, tokenizer=tokenizer, params={})
    clip = comfy.sd.CLIP(target, model_options={"initial_device": torch.device("cpu"), **options})
    seeded.fill(clip.cond_stage_model)
    for name, weight in clip.cond_stage_model.named_parameters():
        if name.endswith("SelfAttention.q.weight"):  # T5 leaves the scale of its scores to these weights
            weight.data = weight / 8
    for module in clip.cond_stage_model.modules():
        if getattr(module, "add", False) is True:  # Gemma's norms store their gain less one
            module.weight.data = module.weight - 1
    return clip
