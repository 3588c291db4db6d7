"""Kernels of a mixture of experts. Each chosen expert multiplies its own rows, and its weights are read in place."""

from itertools import groupby

import torch
from torch import Tensor

from tico.ir import ops
from tico.kernels.registry import kernel


def _products(x: Tensor, choices: Tensor, weights: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    """A row for each choice. `x` has one too, or one for each token."""
    matrices = weights if transposed else weights.mT
    experts, order = choices.flatten().sort(stable=True)
    numbers = experts.tolist()
    results = x.new_empty(len(numbers), matrices.shape[2])
    if not numbers:
        return results
    if numbers[0] < 0 or numbers[-1] >= len(weights):
        wrong = numbers[0] if numbers[0] < 0 else numbers[-1]
        raise IndexError(f"expert {wrong} is chosen, but only 0 to {len(weights) - 1} exist")
    chosen, counts = zip(*((expert, len(list(run))) for expert, run in groupby(numbers)))
    rows = x.index_select(0, order if len(x) == len(order) else order // choices.shape[1])
    for expert, own, result in zip(chosen, rows.split_with_sizes(counts), results.split_with_sizes(counts)):
        if len(own) == 1:  # as in decoding; in half floats mm takes up to three times as long
            torch.mv(matrices[expert].t(), own[0], out=result[0])
        else:
            torch.mm(own, matrices[expert], out=result)
    if bias is not None:
        results.add_(bias.index_select(0, experts))
    return results.index_select(0, order.argsort())


@kernel(ops.EXPERTS_IN)
def experts_in(x: Tensor, choices: Tensor, weights: Tensor, bias: Tensor | None = None, *, transposed: bool) -> Tensor:
    return _products(x, choices, weights, bias, transposed)


@kernel(ops.EXPERTS_OUT)
def experts_out(
    x: Tensor, choices: Tensor, scores: Tensor, weights: Tensor, bias: Tensor | None = None, *, transposed: bool
) -> Tensor:
    rows = _products(x, choices, weights, bias, transposed).unflatten(0, choices.shape)
    scaled = rows.mul_(scores[..., None]) if scores.dtype is rows.dtype else rows * scores[..., None]
    return scaled.sum(1).to(x.dtype)
