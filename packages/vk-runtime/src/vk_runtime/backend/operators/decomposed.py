"""Operators for which a kernel of their own would buy nothing: the queue fuses their parts."""

from .. import private
from ..registry import aten, register

for _operator in (
    aten.glu.default,
    aten.log_sigmoid_forward.default,
    aten.linalg_cross.default,
    aten.channel_shuffle.default,
    aten.renorm.default,
    aten.trace.default,
    aten.mse_loss.default,
    aten.mse_loss_backward.default,
    aten.huber_loss.default,
    aten.huber_loss_backward.default,
    aten.smooth_l1_loss.default,
    aten.smooth_l1_loss_backward.default,
    aten.binary_cross_entropy.default,
    aten.binary_cross_entropy_backward.default,
    aten.nll_loss_forward.default,
    aten.nll_loss_backward.default,
    aten.glu_backward.default,
    aten.log_sigmoid_backward.default,
    aten._prelu_kernel_backward.default,
    aten.embedding_dense_backward.default,
    aten.native_batch_norm_backward.default,
    aten.unfold_backward.default,
    aten._weight_norm_interface.default,
):
    register(_operator, private.decomposition(_operator))
