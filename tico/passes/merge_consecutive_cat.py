from torch import fx
from torch.export import ExportedProgram

from tico.passes.base import PassBase, PassResult, registry
from tico.passes.core.editing import arguments, aten, calls, example, finish, is_functional

_CATS = (aten.cat.default, aten.concat.default, aten.concatenate.default)

_MOST_PARTS = 64
"""A wider concatenation is left alone, and none gets wider from one that stays: a growing cache would be quadratic."""


def _axis(cat: fx.Node) -> int:
    return arguments(cat)[1] % example(cat).ndim


def _continues(inner: fx.Node, outer: fx.Node) -> bool:
    if inner.target not in _CATS or example(inner).ndim != example(outer).ndim or _axis(inner) != _axis(outer):
        return False
    # With mixed dtypes, the inner one may round its parts on the way.
    return all(example(part).dtype == example(outer).dtype for part in arguments(inner)[0])


def _merged(cat: fx.Node) -> list[fx.Node]:
    parts: list[fx.Node] = []
    pending = [(part, True) for part in reversed(arguments(cat)[0])]
    while pending:
        part, is_only_ours = pending.pop()
        is_only_ours &= len(part.users) == 1
        inner = arguments(part)[0] if part.target in _CATS else ()
        if (is_only_ours or len(parts) + len(pending) + len(inner) <= _MOST_PARTS) and _continues(part, cat):
            pending += [(x, is_only_ours) for x in reversed(inner)]
        else:
            parts.append(part)
    return parts


@registry.register
class MergeConsecutiveCat(PassBase):
    """Make one concatenation of nested ones on the same axis. An inner one stays for its other users.

    Before: y = cat([cat([a, b], 3), c], -1)
    After:  y = cat([a, b, c], -1)
    """

    def call(self, exported_program: ExportedProgram) -> PassResult:
        cats, modified = calls(exported_program, _CATS), False
        for node in reversed(cats) if cats and is_functional(exported_program) else ():
            parts, dim = arguments(node)
            if not node.users:  # an outer one has taken its parts
                exported_program.graph.erase_node(node)
                modified = True
            elif len(parts) <= _MOST_PARTS and (merged := _merged(node)) != list(parts):
                node.args, node.kwargs, modified = (merged, dim), {}, True
        return finish(exported_program, modified)
