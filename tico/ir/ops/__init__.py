"""The operators of a Graph. Each is declared by the function that infers its result.

Operands of one operator have one dtype; converters cast first. Axes are never negative. What Circle passes as a
constant operand (a shape, a permutation, axes, padding) is an attribute here, and may hold symbolic dimensions.
"""

from tico.ir.ops.control import *  # noqa: F403
from tico.ir.ops.counted import *  # noqa: F403
from tico.ir.ops.declare import ACTIVATIONS as ACTIVATIONS
from tico.ir.ops.declare import BY_NAME as BY_NAME
from tico.ir.ops.declare import broadcast_shapes as broadcast_shapes
from tico.ir.ops.elementwise import *  # noqa: F403
from tico.ir.ops.experts import *  # noqa: F403
from tico.ir.ops.indexing import *  # noqa: F403
from tico.ir.ops.movement import *  # noqa: F403
from tico.ir.ops.network import *  # noqa: F403
from tico.ir.ops.paged import *  # noqa: F403
from tico.ir.ops.quantized import *  # noqa: F403
from tico.ir.ops.recurrent import RECURRENT as RECURRENT
from tico.ir.ops.reduction import *  # noqa: F403
from tico.ir.ops.spatial import *  # noqa: F403
