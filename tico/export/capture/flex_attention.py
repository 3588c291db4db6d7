"""`flex_attention` as ordinary attention. Like eager PyTorch, it applies the mask function and ignores the blocks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from tico.export.registry import aten
from tico.passes.remove_redundant_assertion_nodes import ASSERTIONS


def _tensors(operator: Any) -> list[bool]:
    return [isinstance(argument.type, torch.TensorType) for argument in operator._schema.arguments]


def _as_operand(item: Any, operands: Sequence[Any]) -> Tensor:
    if isinstance(item, Tensor):
        return item
    other = next(x for x in operands if isinstance(x, Tensor))
    return torch.full((), item, dtype=torch.result_type(other, 1 if isinstance(item, torch.SymInt) else item))


class _Function(fx.Interpreter):
    """A score or mask function, under vmap."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target in ASSERTIONS:  # they describe single numbers
            return None
        if getattr(target, "_overloadname", "").startswith("Tensor") and torch.Tag.pointwise in target.tags:
            # vmap would cast a number that stands for a tensor, in a call that no converter takes.
            args = [_as_operand(item, args) if is_tensor else item for item, is_tensor in zip(args, _tensors(target))]
        return super().call_function(target, args, kwargs)


def _everywhere(
    function: fx.GraphModule, sizes: Sequence[Any], captured: Sequence[Any], *scores: Tensor, has_scores: bool = False
) -> Tensor:
    """The function at every batch, head, query and key. An axis whose index it does not read stays at size 1."""
    indices = function.graph.find_nodes(op="placeholder")[len(scores) :]
    counts = [size if has_scores or node.users else 1 for size, node in zip(sizes, indices)]

    def mapped(*operands: Tensor) -> Tensor:
        return _Function(function).run(*operands, *captured)

    for axis in reversed(range(4)):
        dims = (*[0 if has_scores else None] * len(scores), *(0 if other == axis else None for other in range(4)))
        mapped = torch.vmap(mapped, dims)
    return mapped(*scores, *map(torch.arange, counts))


def _is_minus_infinity(item: Any) -> bool:
    is_scalar = isinstance(item, fx.Node) and item.target is aten.scalar_tensor.default
    return (item.args[0] if is_scalar else item) == -math.inf


def _only_adds(function: fx.GraphModule) -> bool:
    """Whether it gives the score plus something that does not depend on the score, or else -inf."""
    shifted = {function.graph.find_nodes(op="placeholder")[0]}
    for node in function.graph.nodes:
        places = [place for place, item in enumerate(node.args) if isinstance(item, fx.Node) and item in shifted]
        if shifted.isdisjoint(node.all_input_nodes) or node.target in ASSERTIONS or node.op == "output":
            continue
        packet = getattr(node.target, "overloadpacket", None)
        is_sum = (packet is aten.add and places in ([0], [1])) or (packet is aten.sub and places == [0])
        hides = packet is aten.where and places in ([1], [2]) and _is_minus_infinity(node.args[3 - places[0]])
        if node.kwargs or not (is_sum or hides):
            return False
        shifted.add(node)
    return not shifted.isdisjoint(function.graph.output_node().all_input_nodes)


def _calls(function: fx.GraphModule) -> list[Any]:
    return [node.target for node in function.graph.nodes if node.op == "call_function"]


def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_function: fx.GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_operands: Sequence[Any] = (),
    mask_operands: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's log-sum-exp in base 2. What nothing reads is dropped afterwards.

    The third result is for the rows' maxima, which PyTorch refuses to give on a CPU.
    """
    sizes, mask_function = (*q.shape[:3], k.shape[2]), block_mask[-1]
    wide = torch.promote_types(q.dtype, torch.float32)
    k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
    keys, values = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    is_unmasked = _calls(mask_function) == [aten.new_ones.default]
    sees = None if is_unmasked else _everywhere(mask_function, sizes, mask_operands)

    scores = _everywhere(score_function, sizes, score_operands, (q @ keys.mT).to(wide) * scale, has_scores=True)
    scores = scores if sees is None else torch.where(sees, scores, -math.inf)
    largest = scores.amax(-1, keepdim=True)
    is_hidden = largest == -math.inf
    total = largest + torch.where(is_hidden, 0, scores - largest).exp().sum(-1, keepdim=True).log()

    if not _only_adds(score_function):
        result = torch.where(is_hidden, 0, torch.where(is_hidden, 0, scores).softmax(-1).to(q.dtype) @ values)
    else:
        mask = sees
        if _calls(score_function):
            bias = _everywhere(score_function, sizes, score_operands, torch.zeros((), dtype=wide)).to(wide)
            mask = bias if sees is None else torch.where(sees, bias, -math.inf)
        result = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    return result, total.squeeze(-1) / math.log(2), q.new_empty(0)
