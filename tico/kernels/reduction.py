"""Kernels that combine elements along axes. Unlike torch's, they keep the dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tico.ir import ops
from tico.kernels.registry import KERNELS, kernel

KERNELS[ops.SUM] = lambda x, *, axes, keep_dims: x.sum(axes, keep_dims, dtype=x.dtype)
KERNELS[ops.MEAN] = lambda x, *, axes, keep_dims: x.mean(axes, keep_dims)
KERNELS[ops.REDUCE_MAX] = lambda x, *, axes, keep_dims: x.amax(axes, keep_dims)
KERNELS[ops.REDUCE_MIN] = lambda x, *, axes, keep_dims: x.amin(axes, keep_dims)
KERNELS[ops.REDUCE_ANY] = lambda x, *, axes, keep_dims: x.any(axes, keep_dims)
KERNELS[ops.REDUCE_ALL] = lambda x, *, axes, keep_dims: x.all(axes, keep_dims)
KERNELS[ops.ARG_MAX] = lambda x, *, axis, dtype: x.argmax(axis).to(dtype.to_torch())
KERNELS[ops.ARG_MIN] = lambda x, *, axis, dtype: x.argmin(axis).to(dtype.to_torch())
KERNELS[ops.CUMSUM] = lambda x, *, axis: x.cumsum(axis, dtype=x.dtype)
KERNELS[ops.SOFTMAX] = lambda x, *, beta: (x if beta == 1 else x * beta).softmax(-1)
KERNELS[ops.LOG_SOFTMAX] = lambda x: x.log_softmax(-1)


@kernel(ops.REDUCE_PROD)
def reduce_prod(x: Tensor, *, axes: Sequence[int], keep_dims: bool) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, keep_dims, dtype=x.dtype)
    return x


@kernel(ops.TOPK_V2)
def topk(x: Tensor, *, k: int) -> tuple[Tensor, Tensor]:
    # torch.topk leaves the order of ties open; Circle does not.
    values, indices = x.sort(dim=-1, descending=True, stable=True)
    return values[..., :k], indices[..., :k].to(torch.int32)
