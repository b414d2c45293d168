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
    aten.native_group_norm.default,
    aten._weight_norm_interface.default,
):
    register(_operator, private.decomposition(_operator))
