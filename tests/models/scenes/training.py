"""ComfyUI's Train LoRA node."""

import torch
from comfy_extras import nodes_train

from models.scenes.diffusion import _latent, _model, _prompts

SETTINGS = {
    "batch_size": 1,
    "steps": 3,
    "grad_accumulation_steps": 1,
    "learning_rate": 1e-3,
    "rank": 4,
    "optimizer": "SGD",
    "loss_function": "MSE",
    "seed": 0,
    "training_dtype": "fp32",
    "lora_dtype": "fp32",
    "quantized_backward": False,
    "algorithm": "LoRA",
    "gradient_checkpointing": True,
    "checkpoint_depth": 1,
    "offloading": False,
    "existing_lora": "[None]",
    "bucket_mode": False,
}


def train(architecture, bypass, **changes):
    """Returns the losses, and the weights that began as zeros."""
    with torch.inference_mode(False):
        model = _model.__wrapped__(architecture)
    model.cached_patcher_init = (lambda **_: model, ())
    settings = {name: [value] for name, value in (SETTINGS | changes | {"bypass_mode": bypass}).items()}
    torch.manual_seed(0)
    lora, losses, _ = nodes_train.TrainLoraNode.execute(
        [model], [{"samples": _latent(model)}], [_prompts(architecture)[0]], **settings
    )
    learned = [
        weight.flatten().cpu() for name, weight in lora.items() if name.endswith((".diff", ".diff_b", "down.weight"))
    ]
    return [torch.tensor(losses["loss"]), torch.cat(learned)]
