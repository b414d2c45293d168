"""torch.autocast("vk") casts what CUDA's does."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import devices
from .registry import aten, library

_everything = torch.library.Library("_", "IMPL")

NARROWED = """
    _convolution addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear
    lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""
# CUDA gives the sums among these `dtype=torch.float32` instead, which has the same result.
IN_FP32 = """
    acos asin cosh erfinv exp expm1 log log10 log1p log2 pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor reciprocal rsqrt
    sinh softplus tan
    group_norm layer_norm native_layer_norm rms_norm
    cdist cosine_similarity dist frobenius_norm.dim linalg_matrix_norm linalg_matrix_norm.str_ord linalg_matrix_sqrth
    linalg_vector_norm norm.Scalar norm.ScalarOpt_dim nuclear_norm nuclear_norm.dim pdist renorm
    cumprod cumsum log_softmax.int logsumexp prod prod.dim_int softmax.int sum sum.dim_IntList
    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss huber_loss kl_div
    l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d poisson_nll_loss
    smooth_l1_loss soft_margin_loss triplet_margin_loss
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""
PROMOTED = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"


def _is_cast(value: Any) -> bool:
    is_narrow = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
    return is_narrow and value.device.type == devices.NAME


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _is_cast(value) else value


def _narrow(args: Sequence[Any]) -> torch.dtype:
    return torch.get_autocast_dtype(devices.NAME)


def _widest(args: Sequence[Any]) -> torch.dtype:
    dtype = _narrow(args)
    return dtype if all(value.dtype == dtype for value in filter(_is_cast, args)) else torch.float32


def _run(operator: Any, choose: Callable[[Sequence[Any]], torch.dtype], *args: Any, **kwargs: Any) -> Any:
    dtype = choose(args)
    torch.set_autocast_enabled(devices.NAME, False)
    try:
        return operator(*_cast(list(args), dtype), **{name: _cast(value, dtype) for name, value in kwargs.items()})
    finally:
        torch.set_autocast_enabled(devices.NAME, True)


def install() -> None:
    _everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, choose in ((NARROWED, _narrow), (IN_FP32, lambda args: torch.float32), (PROMOTED, _widest)):
        for name in names.split():
            packet, _, overload = name.partition(".")
            if not hasattr(aten, packet):  # it came with a later PyTorch
                continue
            operator = getattr(getattr(aten, packet), overload or "default")
            library.impl(operator, functools.partial(_run, operator, choose), "AutocastPrivateUse1")
