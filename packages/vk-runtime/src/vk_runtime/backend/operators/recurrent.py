"""One step of an LSTM or a GRU. PyTorch expects a GPU to have these fused, and the CPU has none to fall back on."""

import torch
from torch import Tensor

from ..registry import aten, library


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    from_input: Tensor, from_hidden: Tensor, cell: Tensor, bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    admit, forget, candidate, emit = (_biased(from_input, bias) + _biased(from_hidden, hidden_bias)).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    state: Tensor,
    bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    reset, update, candidate = _biased(from_input, bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_candidate = _biased(from_hidden, hidden_bias).chunk(3, 1)
    candidate = (candidate + (reset + hidden_reset).sigmoid() * hidden_candidate).tanh()
    return torch.lerp(candidate, state, (update + hidden_update).sigmoid()), state.new_empty(0)


# Above autograd, which then differentiates the parts and never reads the last result, a workspace.
for _key in ("PrivateUse1", "AutogradPrivateUse1"):
    library.impl(aten._thnn_fused_lstm_cell.default, _lstm_cell, _key)
    library.impl(aten._thnn_fused_gru_cell.default, _gru_cell, _key)
