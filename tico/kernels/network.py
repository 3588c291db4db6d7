"""Kernels of matrix products, norms and attention."""

import torch.nn.functional as F
from torch import Tensor

from tico.ir import ops
from tico.kernels.registry import activated, kernel


@kernel(ops.FULLY_CONNECTED)
def fully_connected(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str) -> Tensor:
    return activated(F.linear(x, weight, bias), activation)


@kernel(ops.BATCH_MATMUL)
def batch_matmul(a: Tensor, b: Tensor, *, adjoint_lhs: bool, adjoint_rhs: bool) -> Tensor:
    return (a.mT if adjoint_lhs else a) @ (b.mT if adjoint_rhs else b)


@kernel(ops.LAYER_NORM)
def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, epsilon: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, epsilon)


@kernel(ops.RMS_NORM)
def rms_norm(x: Tensor, weight: Tensor | None = None, *, epsilon: float) -> Tensor:
    return F.rms_norm(x, [x.shape[-1]], weight, epsilon)


@kernel(ops.ATTENTION)
def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, scale: float, causal: bool) -> Tensor:
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped)
