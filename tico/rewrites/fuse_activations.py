"""Letting an operator apply the activation after it. Each device says which pairs it has a kernel for."""

from collections.abc import Callable

from tico.ir import Builder, Node, Op, Rewrite, Value, ops
from tico.rewrites.match import before_reshapes

Fusion = Callable[[Builder, Node, Node], Value | None]


def fuses(*activations: Op, through_reshapes: bool = True) -> Callable[[Fusion], Rewrite]:
    """Make a Rewrite of a function that gets a layer and the activation that alone reads its result.

    The function returns the layer with the activation fused in, or None.
    """

    def as_rewrite(fusion: Fusion) -> Rewrite:
        def apply(g: Builder, activation: Node) -> Value | None:
            x = before_reshapes(activation.inputs[0], alone=True) if through_reshapes else activation.inputs[0]
            if x.node is None or len(x.uses) != 1:
                return None
            g.source = x.node.source
            fused = fusion(g, x.node, activation)
            return fused and g.reshape(fused, activation.output.shape)

        return Rewrite(fusion.__name__, frozenset(activations), apply)

    return as_rewrite


@fuses(ops.RELU, ops.RELU6, ops.RELU_N1_TO_1, through_reshapes=False)
def fuse_activations(g: Builder, layer: Node, activation: Node) -> Value | None:
    """Make one of Circle's fused activations an attribute of the operator before it.

    Before: y = relu(conv(x, w, b))
    After:  y = conv(x, w, b, activation=RELU)
    """
    if layer.attrs.get("activation") != "NONE":
        return None
    return g.clone_with(layer, *layer.inputs, activation=activation.op.name)
