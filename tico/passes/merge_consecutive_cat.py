from torch import fx
from torch.export import ExportedProgram

from tico.passes._editing import arguments, aten, calls, example, finish, is_functional
from tico.passes.base import PassBase, PassResult, registry

_CATS = (aten.cat.default, aten.concat.default, aten.concatenate.default)


def _axis(cat: fx.Node) -> int:
    return arguments(cat)[1] % example(cat).ndim


def _continues(inner: fx.Node, outer: fx.Node) -> bool:
    if inner.target not in _CATS or example(inner).ndim != example(outer).ndim or _axis(inner) != _axis(outer):
        return False
    # With mixed dtypes, the inner one may round its parts on the way.
    return all(example(part).dtype == example(outer).dtype for part in arguments(inner)[0])


@registry.register
class MergeConsecutiveCat(PassBase):
    """Make one concatenation of nested ones on the same axis. An inner one stays for its other users.

    Before: y = cat([cat([a, b], 3), c], -1)
    After:  y = cat([a, b, c], -1)
    """

    def call(self, exported_program: ExportedProgram) -> PassResult:
        modified = False
        for node in calls(exported_program, _CATS) if is_functional(exported_program) else ():
            parts, dim = arguments(node)
            merged = [x for part in parts for x in (arguments(part)[0] if _continues(part, node) else [part])]
            if merged != list(parts):
                node.args, node.kwargs, modified = (merged, dim), {}, True
        return finish(exported_program, modified)
