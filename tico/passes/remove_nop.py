from collections.abc import Callable
from typing import Any

from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true, sym_eq

from tico.passes.base import PassBase, PassResult, registry
from tico.passes.core.editing import arguments, aten, calls, example, finish, is_functional, replace


def _always(node: fx.Node) -> bool:
    return True


def _same_type(node: fx.Node) -> bool:
    old, new = example(node.args[0]), example(node)
    return old.dtype == new.dtype and statically_known_true(sym_eq(tuple(old.shape), tuple(new.shape)))


def _is_contiguous(fake: Any) -> bool:
    """torch cannot tell where a size depends on values."""
    return not free_unbacked_symbols((fake.shape, fake.stride())) and fake.is_contiguous()


def _drops_nothing(node: fx.Node) -> bool:
    _, probability, training = arguments(node)
    return not training or probability == 0


VIEWS = (aten.view.default, aten._unsafe_view.default)
_SAME_MEMORY: dict[Any, Callable[[fx.Node], bool]] = {
    **dict.fromkeys((aten.alias.default, aten.detach.default, aten.detach_.default), _always),
    **dict.fromkeys((*VIEWS, aten.reshape.default, aten.expand.default, aten.slice.Tensor), _same_type),
    **dict.fromkeys((aten.dropout.default, aten.feature_dropout.default), _drops_nothing),
    **dict.fromkeys((aten.alpha_dropout.default, aten.feature_alpha_dropout.default), _drops_nothing),
}
_COPIES: dict[Any, Callable[[fx.Node], bool]] = {
    **dict.fromkeys((aten.clone.default, aten.contiguous.default, aten.lift_fresh_copy.default), _always),
    **dict.fromkeys((aten._to_copy.default, aten.to.dtype, aten.to.device, aten.to.dtype_layout), _same_type),
    aten.type_as.default: _same_type,
}
READ_MEMORY = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default, aten.view.dtype)


@registry.register
class RemoveNop(PassBase):
    """Remove calls that return their input's values: aliases, copies, idle dropout, and casts, views and slices
    that change nothing.

    Before: y = relu(clone(dropout(x, 0.1, train=False)))
    After:  y = relu(x)
    """

    def call(self, exported_program: ExportedProgram) -> PassResult:
        # A copy matters where something writes to it, or looks at how it lies in memory.
        copies_matter = not is_functional(exported_program) or calls(exported_program, READ_MEMORY)
        tests = _SAME_MEMORY if copies_matter else _SAME_MEMORY | _COPIES
        nops = [node for node in calls(exported_program, tests) if tests[node.target](node)]
        strides_changed = any(node.target in _COPIES and not _is_contiguous(example(node.args[0])) for node in nops)
        replace(exported_program, {node: node.all_input_nodes[0] for node in nops})
        if strides_changed:
            # A view may have relied on a copy that made its input contiguous.
            for node in calls(exported_program, VIEWS):
                node.target = aten.reshape.default
        return finish(exported_program, bool(nops))
