from collections.abc import Sequence

from tico.ir import Builder, Graph, Node, Value, ops, rewrites
from tico.ir.control import Build, branch, inline, is_known, loop, passed_on


@rewrites(ops.IF)
def take_known_branch(g: Builder, node: Node) -> Sequence[Value] | None:
    """Keep only the branch that a constant chooses, as a test of a dynamic size does once the size is known.

    Before: y = if(true, x, then=exp, else=log)
    After:  y = exp(x)
    """
    predicate, *operands = node.inputs
    if predicate.scalar is None:
        return None
    return inline(g, node.attrs["then_branch" if predicate.scalar else "else_branch"], operands)


def _part(graph: Graph, passed: Sequence[int], returned: Sequence[int]) -> Build:
    """`graph` with only these of its inputs and outputs."""

    def build(g: Builder, *given: Value) -> list[Value]:
        operands = [Value(*x.type) if 0 not in x.shape else g.full(x.shape, 0, x.dtype) for x in graph.inputs]
        for place, x in zip(passed, given):
            operands[place] = x
        outputs = inline(g, graph, operands)
        return [outputs[place] for place in returned]

    return build


@rewrites(ops.IF, ops.WHILE)
def narrow_control(g: Builder, node: Node) -> Sequence[Value] | None:
    """Pass only what is read, return only what is used, and move constants inside, where a product sees its weight.

    Before: y, z = if(p, x, unread, w, then=..., else=...), where nothing reads z
    After:  y = if(p, x, then=..., else=...)
    """
    operands, is_loop = passed_on(node), node.op is ops.WHILE
    returned = [place for place, x in enumerate(node.outputs) if 0 not in x.shape and (is_loop or x.uses)]
    carried, others = (returned, range(len(node.outputs), len(operands))) if is_loop else ([], range(len(operands)))
    shared = [at for at in others if 0 not in operands[at].shape and any(x.inputs[at].uses for x in node.graphs)]
    is_whole = len(returned) == len(node.outputs) and len(carried) + len(shared) == len(operands)
    if not returned or (is_whole and not any(is_known(operands[place]) for place in shared)):
        return None
    given, passed = [operands[place] for place in shared], [*carried, *shared]
    if is_loop:
        graphs = _part(node.attrs["condition"], passed, [0]), _part(node.attrs["body"], passed, returned)
        made = loop(g, [operands[place] for place in carried], given, *graphs)
    else:
        sides = (_part(node.attrs[side], passed, returned) for side in ("then_branch", "else_branch"))
        made = branch(g, node.inputs[0], given, *sides)
    results = dict(zip(returned, made))
    return [results.get(place) or g.full(x.shape, 0, x.dtype) for place, x in enumerate(node.outputs)]


@rewrites(ops.CHECK)
def drop_passed_check(g: Builder, node: Node) -> Value | None:
    """Drop a check that constants satisfy.

    Before: y = check(x, true)
    After:  y = x
    """
    return node.inputs[0] if node.inputs[1].scalar else None
