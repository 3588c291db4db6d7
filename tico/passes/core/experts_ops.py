"""EXPERTS_IN and EXPERTS_OUT as torch operators, which a capture records whole."""

import torch
from torch import Tensor

from tico.ir import ops
from tico.kernels import KERNELS


@torch.library.custom_op("tico::experts_in", mutates_args=())
def experts_in(x: Tensor, choices: Tensor, weights: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    return KERNELS[ops.EXPERTS_IN](x, choices, weights, bias, transposed=transposed)


@torch.library.custom_op("tico::experts_out", mutates_args=())
def experts_out(
    x: Tensor, choices: Tensor, scores: Tensor, weights: Tensor, bias: Tensor | None, transposed: bool
) -> Tensor:
    return KERNELS[ops.EXPERTS_OUT](x, choices, scores, weights, bias, transposed=transposed)


@experts_in.register_fake
def _rows(x: Tensor, choices: Tensor, weights: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    return x.new_empty(choices.numel(), weights.shape[2 if transposed else 1])


@experts_out.register_fake
def _sums(x: Tensor, choices: Tensor, scores: Tensor, weights: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    return x.new_empty(choices.shape[0], weights.shape[2 if transposed else 1])


EXPERTS_IN = torch.ops.tico.experts_in.default
EXPERTS_OUT = torch.ops.tico.experts_out.default
