"""The tokenizers that ComfyUI expects inside a text encoder's file, rebuilt from GGUF's fields."""

import base64
import json

import torch
from gguf import TokenType
from gguf.vocab import bytes_to_unicode
from sentencepiece import sentencepiece_model_pb2 as proto
from torch import Tensor

from comfyui_vulkan.lowbit.gguf_file import GGUFFile

_T5_VOCABULARY = 32128  # ComfyUI brings this one itself


def embedded(file: GGUFFile) -> dict[str, Tensor]:
    kind = file.get("tokenizer.ggml.model")
    if file.get("tokenizer.ggml.pre") == "tekken":
        return {"tekken_model": _bytes(_tekken(file))}
    if kind in ("t5", "llama"):
        tokens = file.get("tokenizer.ggml.tokens", [])
        if kind == "llama" or len(tokens) != _T5_VOCABULARY:
            return {"spiece_model": _bytes(_sentencepiece(file, tokens, unigram=kind == "t5"))}
    return {}


def _bytes(contents: bytes) -> Tensor:
    return torch.frombuffer(bytearray(contents), dtype=torch.uint8)


def _sentencepiece(file: GGUFFile, tokens: list[str], unigram: bool) -> bytes:
    model = proto.ModelProto()  # type: ignore[attr-defined]
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    trainer.model_type = trainer.UNIGRAM if unigram else trainer.BPE
    normalizer.add_dummy_prefix = file.get("tokenizer.ggml.add_space_prefix", True)
    normalizer.remove_extra_whitespaces = file.get("tokenizer.ggml.remove_extra_whitespaces", False)
    normalizer.precompiled_charsmap = bytes(file.get("tokenizer.ggml.precompiled_charsmap", []))
    silent = set()
    for role, field in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        if (number := file.get(f"tokenizer.ggml.{field}_token_id")) is not None:
            setattr(trainer, f"{role}_piece", tokens[number])
            silent.add(tokens[number])
    # Converters make a chat's turn marker the end of text, and call every special token a control token.
    silent |= {"<s>", "</s>", "<bos>", "<eos>"}
    silent -= {"<end_of_turn>"}
    if trainer.eos_piece == "<end_of_turn>":
        trainer.eos_piece = "<eos>"
    scores, kinds = file.get("tokenizer.ggml.scores"), file.get("tokenizer.ggml.token_type")
    for token, score, kind in zip(tokens, scores, kinds, strict=True):
        if token == "<unk>":
            kind = TokenType.UNKNOWN
        elif kind == TokenType.CONTROL and token not in silent:
            kind = TokenType.USER_DEFINED
        model.pieces.add(piece=token.replace(" ", "▁"), score=score, type=kind)
    trainer.byte_fallback = TokenType.BYTE in kinds
    return model.SerializeToString()


def _tekken(file: GGUFFile) -> bytes:
    tokens, kinds = file.get("tokenizer.ggml.tokens"), file.get("tokenizer.ggml.token_type")
    first = kinds.index(TokenType.NORMAL)
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    ordinary = (bytes(map(byte_of.__getitem__, token)) for token in tokens[first:])
    model = {
        "config": {"default_vocab_size": len(tokens)},
        "special_tokens": [{"rank": rank, "token_str": token} for rank, token in enumerate(tokens[:first])],
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode()} for rank, token in enumerate(ordinary)
        ],
    }
    return json.dumps(model).encode()
