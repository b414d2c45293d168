"""ComfyUI's Train LoRA node."""

from unittest import mock

import comfy.model_management as management
import torch
from comfy_extras import nodes_train
from torch.nn.functional import mse_loss

from models.scenes.diffusion import TOKENS, _latent, _model
from testbed import seeded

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


def train(architecture, bypass, pictures=1, **changes):
    """Returns the losses, and the weights that began as zeros. Each picture has a caption of its own."""
    with torch.inference_mode(False):
        model = _model.__wrapped__(architecture)
        captions = [seeded.conditioning(architecture, TOKENS, tiny=True, seed=1 + seed) for seed in range(pictures)]
    model.cached_patcher_init = (lambda **_: model, ())
    settings = {name: [value] for name, value in (SETTINGS | changes | {"bypass_mode": bypass}).items()}
    torch.manual_seed(0)
    latents = {"samples": torch.cat([_latent(model).roll(shift, -1) for shift in range(pictures)])}
    lora, losses, _ = nodes_train.TrainLoraNode.execute([model], [latents], captions, **settings)
    learned = [
        weight.flatten().cpu() for name, weight in lora.items() if name.endswith((".diff", ".diff_b", "down.weight"))
    ]
    return [torch.tensor(losses["loss"]), torch.cat(learned)]


def train_on_a_data_set():
    """Gradients are summed over two batches, of which the later ones are replayed."""
    return train("flux", False, 4, grad_accumulation_steps=2)


def train_with_adamw():
    """Only the losses, as Adam takes a whole step along a gradient that is mere rounding."""
    return train("flux", False, optimizer="AdamW", learning_rate=1e-3)[:1]


def train_in_the_models_type():
    """The loss is divided as when 32 pictures of 1024² are accumulated, whose gradients are that small.

    The CPU trains in fp32. With a batch of one in fp16, stock ComfyUI's own loss is NaN.
    """
    share = _latent(_model("sdxl")).numel() / (32 * 4 * 128 * 128)
    dtype = "fp32" if management.get_torch_device().type == "cpu" else "none"
    with mock.patch.object(nodes_train, "_create_loss_function", lambda _: lambda *pair: share * mse_loss(*pair)):
        return train("sdxl", False, 2, steps=1, batch_size=2, training_dtype=dtype, gradient_checkpointing=False)
