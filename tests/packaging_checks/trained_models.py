"""A plain PyTorch program: trained models from Hugging Face give on `vk` what they give on the CPU."""

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer

import vk_runtime


def compare(name, on_gpu, on_cpu, kinds):
    assert on_gpu.device.type == "vk"
    error = ((on_gpu.cpu() - on_cpu).norm() / on_cpu.norm()).item()
    calls = vk_runtime.statistics.take()
    print(f"{name}: relative error {error:.1e}, {calls}")
    assert error < 1e-4
    assert all(calls["gpu"].get(kind) for kind in kinds) and not calls["cpu"]


def resnet():
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    picture = torch.nn.functional.interpolate(torch.randn(1, 3, 7, 7), size=224, mode="bicubic")
    expected = model(picture).logits
    compare("ResNet-50", model.to("vk")(picture.to("vk")).logits, expected, ["convolution", "linear"])


def gpt2():
    model, tokenizer = (kind.from_pretrained("openai-community/gpt2") for kind in (AutoModelForCausalLM, AutoTokenizer))
    prompt = tokenizer(["The lighthouse keeper said"], return_tensors="pt")
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**prompt, **options)
    result = model.to("vk").generate(**prompt.to("vk"), **options)
    assert result.sequences.tolist() == expected.sequences.tolist()
    text = tokenizer.decode(result.sequences[0])
    compare(f"GPT-2, {text!r}", torch.stack(result.logits), torch.stack(expected.logits), ["attention", "linear"])


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        resnet()
        gpt2()
