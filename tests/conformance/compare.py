"""When a result counts as PyTorch's."""

import torch

RELATIVE = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
DEFAULT_RELATIVE = 1e-4
ABSOLUTE = 1e-5
"""Times the largest expected magnitude, taken as 1 at least and 100 at most: sums cancel."""

UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
OPEN_AMONG_EQUALS = {"topk", "kthvalue", "median", "nanmedian", "sort", "argsort"}


def difference(got, expected):
    """None, or how two tensors or numbers differ."""
    if not isinstance(expected, torch.Tensor):
        return None if type(got) is type(expected) and got == expected else f"{got!r}, not {expected!r}"
    if not isinstance(got, torch.Tensor) or (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"{got!r}, not {expected.dtype}{list(expected.shape)}"
    if torch.equal(got, expected):
        return None
    same = got == expected
    if expected.is_floating_point():
        largest = expected.nan_to_num(0, 0, 0).abs().max().clamp(1, 100).item()
        same = torch.isclose(got, expected, RELATIVE.get(got.dtype, DEFAULT_RELATIVE), ABSOLUTE * largest, True)
    return None if same.all() else f"{got[~same][:3].tolist()}, not {expected[~same][:3].tolist()}"


def _picked(call, indices):
    """The elements that the indices of an order statistic point at."""
    (x, *args), kwargs = call.arguments(iter(call.tensors))
    args = args[1:] if call.entry.name in ("topk", "kthvalue") else args
    dim = kwargs.get("dim", args[0] if args else -1)
    if not x.ndim:
        return indices
    picked = x.gather(dim, indices if indices.ndim == x.ndim else indices.unsqueeze(dim))
    distinct = indices.sort(dim).values.diff(dim=dim).all() if indices.ndim == x.ndim else True
    return picked if distinct else None


def _settled(call, results):
    """Without what PyTorch leaves open: fresh memory, and which of several equal elements an index names."""
    name = call.entry.name
    if name in UNINITIALISED:
        return [torch.zeros_like(x) for x in results]
    if name in ("resize_", "resize_as_"):
        return [torch.zeros_like(results[0]), results[0].flatten()[: call.tensors[0].numel()]]
    stable = call.arguments(iter(call.tensors))[1].get("stable")
    if name in OPEN_AMONG_EQUALS and not stable and (len(results) == 2 or name == "argsort"):
        *values, indices = results
        return [*values, torch.zeros_like(indices), _picked(call, indices)]
    return results


def differences(calls, got, expected):
    """A line for each call whose results are not PyTorch's."""
    lines = []
    for call, ours, theirs in zip(calls, got, expected, strict=True):
        pairs = zip(_settled(call, ours), _settled(call, theirs), strict=True)
        if found := next(filter(None, (difference(*pair) for pair in pairs)), None):
            lines.append(f"{call}: {found}")
    return lines
