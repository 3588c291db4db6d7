"""Where LiteRT's own kernels give other values than PyTorch, and why."""

from fnmatch import fnmatchcase

_REASONS = {
    "Its ADD, SUB, MUL and DIV clamp a result to the finite floats, so an infinity becomes 3.4e38.": (
        "atanh digamma erfinv lgamma log10 log2 reciprocal masked.logsumexp special.ndtri *polygamma*"
    ),
    "Its REDUCE_MAX, REDUCE_MIN, ARG_MAX and ARG_MIN pass over a NaN, where PyTorch picks it.": (
        "masked.amax masked.amin masked.argmax masked.argmin masked.norm"
    ),
    "Its TOPK_V2 gives NaN no fixed place in the order.": "masked.median",
}

UNEXPLAINED = "Not explained."


def why_it_differs(name):
    return next(
        (reason for reason, names in _REASONS.items() if any(fnmatchcase(name, pattern) for pattern in names.split())),
        UNEXPLAINED,
    )
