from torch.export import ExportedProgram

from tico.passes.base import PassBase, PassResult, registry
from tico.passes.core.editing import aten, calls, finish

ASSERTIONS = (
    aten._assert_tensor_metadata.default,
    aten._assert_scalar.default,
    aten._assert_async.default,
    aten._assert_async.msg,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)


@registry.register
class RemoveRedundantAssertionNodes(PassBase):
    """Remove assertions, and what only they needed. A session checks its inputs' shapes and dtypes itself.

    Before: _assert_tensor_metadata(x, dtype=float32); y = relu(x)
    After:  y = relu(x)
    """

    def call(self, exported_program: ExportedProgram) -> PassResult:
        assertions = [node for node in calls(exported_program, ASSERTIONS) if not node.users]
        for node in assertions:
            exported_program.graph.erase_node(node)
        return finish(exported_program, bool(assertions))
