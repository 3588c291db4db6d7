"""Where LiteRT's own kernels give other values than PyTorch, and why."""

_REASONS = {}

UNEXPLAINED = "Not explained."


def why_it_differs(name):
    return next((reason for reason, names in _REASONS.items() if name in names.split()), UNEXPLAINED)
