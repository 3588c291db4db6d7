"""Changes to a file: of its bytes, of its tables' fields, of its operators, and of the values in its metadata."""

import copy
import struct

import numpy as np

from tests.fuzz.files import MALFORMED, Parts, resealed
from tico.circle.options import set_options
from tico.circle.reading.decode import DECODERS
from tico.ir import ops
from tico_schema import circle as schema
from tico_schema.layout import ENUMS

_EDGES = (0, 0, 1, 1, 2, 3, 4, 5, 8, -1, -1, -2, 64, 127, 255, 1000, 65536, 2**24, 2**30, 2**31 - 1, -(2**31))
_SYMBOL = {"terms": [[1, {"symbol": ["s0", 1, None]}]]}
_VALUES = (
    *(None, True, False, 0.5, float("nan"), float("inf"), 2**40, 2**63, 10**40, [], {}, [[]], "", "\ud800", "a\n\x1b"),
    *("tensor", "number", "constant", "tuple", "dict", "namedtuple", "record", "float16", "int64", "bool", "1e-5"),
    *("collections:OrderedDict", "tico.ir.graph:Source", "tico.ir.graph:Origin", "builtins:int", "os:system"),
    *(_SYMBOL, {"floordiv": [7, _SYMBOL]}, {"symbol": ["other", 0, 9]}, {"dtype": "int32"}, *ops.ACTIVATIONS),
)
_BUILTINS = sorted(DECODERS.keys() & ENUMS["BuiltinOperator"][1].keys())
_SCALES = (0.0, -1.0, 1e-45, 1e-30, 3e38, float("inf"), float("nan"))
_TYPES = list(ENUMS["TensorType"][1].values())


def _number(rng, old=0):
    return rng.choice([rng.choice(_EDGES), old + rng.choice((-1, 1)), rng.randrange(12), old * 2])


def _wrapped(number):
    return (number + 2**31) % 2**32 - 2**31


def _changed_list(rng, items, new):
    items, place = list(items), rng.randrange(len(items) or 1)
    match rng.randrange(6) if items else 0:
        case 0:
            items.insert(place, new(None))
        case 1:
            del items[place]
        case 2:
            other = rng.randrange(len(items))
            items[place], items[other] = items[other], items[place]
        case _:
            items[place] = new(items[place])
    return items


def _tables(table):
    yield table
    for item in vars(table).values():
        for part in item if isinstance(item, list) else [item]:
            if hasattr(part, "Pack"):
                yield from _tables(part)


def _change_field(rng, table):
    name, old = rng.choice(list(vars(table).items()))
    if isinstance(old, bool):
        new = not old
    elif isinstance(old, int):
        new = _number(rng, old)
    elif isinstance(old, float):
        new = rng.choice((0.0, -1.0, 1e38, float("inf"), float("nan")))
    elif isinstance(old, bytes):
        new = rng.choice((b"", None, b"\xff", old + b"@1,0", old + b"~", b"circle", b"args_0", b"forward"))
    elif isinstance(old, np.ndarray):
        new = _changed_list(rng, old.tolist(), lambda n: _wrapped(_number(rng, int(n or 0))))
        new = np.array(new).astype(old.dtype)
    elif isinstance(old, list) and old:
        new = _changed_list(rng, old, lambda _: copy.deepcopy(rng.choice(old)))
    else:
        new = None
    setattr(table, name, new)


def field(rng, parts):
    _change_field(rng, rng.choice(list(_tables(parts.model))))


def option(rng, parts):
    _change_field(rng, rng.choice([op.builtinOptions for op in parts.graph.operators if op.builtinOptions]))


def integers(rng, parts):
    """Shapes, axes, padding and indices are constants."""
    kinds = {schema.TensorType.INT32: np.int32, schema.TensorType.INT64: np.int64}
    tensor = rng.choice([tensor for tensor in parts.graph.tensors if tensor.buffer and tensor.type in kinds])
    numbers = parts.model.buffers[tensor.buffer].data.view(kinds[tensor.type]).copy()
    place = rng.randrange(len(numbers))
    numbers[place] = _wrapped(_number(rng, int(numbers[place])))
    tensor.buffer = parts.buffer(numbers.tobytes())


def resize(rng, parts):
    """One size becomes another in every input, so that the operators still agree."""
    inputs = [parts.graph.tensors[index] for index in parts.graph.inputs]
    old = int(rng.choice(list(rng.choice(inputs).shape)))
    new = _wrapped(_number(rng, old))
    for tensor in inputs:
        tensor.shape = np.where(tensor.shape == old, new, tensor.shape).astype(np.int32)
        if tensor.shapeSignature is not None:
            tensor.shapeSignature = np.where(tensor.shapeSignature == old, new, tensor.shapeSignature).astype(np.int32)
    if parts.notes:
        entry = parts.notes["entries"][0]
        entry["shapes"] = [[new if dim == old else dim for dim in shape] for shape in entry["shapes"]]


def release(rng, parts):
    """A constant becomes an input, or a fixed dimension of an input a dynamic one."""
    index = int(rng.choice(list(rng.choice(parts.graph.operators).inputs)))
    if (tensor := parts.graph.tensors[index]).buffer:
        tensor.buffer, parts.graph.inputs = 0, np.array([*parts.graph.inputs, index], np.int32)
    else:
        tensor.shapeSignature = np.array([rng.choice((size, -1)) for size in tensor.shape], np.int32)


def retype(rng, parts):
    old, new = rng.choice(parts.graph.tensors).type, rng.choice(_TYPES)
    dtypes = {number: name.lower().replace("bfloat", "float") for name, number in ENUMS["TensorType"][1].items()}
    for tensor in parts.graph.tensors:
        if tensor.type == old:
            tensor.type, data = new, parts.model.buffers[tensor.buffer].data
            if data is not None and not (dtypes[old] + dtypes[new]).count("int4"):
                with np.errstate(all="ignore"):
                    tensor.buffer = parts.buffer(data.view(dtypes[old]).astype(dtypes[new]).tobytes())


def requantize(rng, parts):
    """A tensor gets scales, by an axis or by blocks, or those that it has are changed."""
    tensors = parts.graph.tensors
    tensor = rng.choice([tensor for tensor in tensors if tensor.quantization and rng.random() < 0.5] or tensors)
    if tensor.quantization and rng.random() < 0.3:
        return _change_field(rng, tensor.quantization.details or tensor.quantization)
    axis = rng.randrange(-1, len(tensor.shape) + 1)
    count = min(rng.choice([1, 1, 2, *map(int, tensor.shape[axis : axis + 1])]), 999)
    scales = [rng.choice(_SCALES) if rng.random() < 0.2 / count else 0.25 for _ in range(count)]
    zeros = [rng.choice((0, 0, 1, _number(rng)))] * rng.choice((count, count, count, 0, 1, 3))
    tensor.quantization = table = schema.QuantizationParametersT(scale=scales, zeroPoint=zeros, quantizedDimension=axis)
    if rng.random() < 0.1:
        table.detailsType, table.quantizedDimension, parts.identifier = 2, 0, b"TFL3"
        table.details = schema.BlockwiseQuantizationT(rng.randrange(len(tensors)), -1, _number(rng, 32))
    if not tensor.buffer and rng.random() < 0.5:
        tensor.type = rng.choice(_TYPES)


def _operand(rng, parts, last):
    if rng.random() < 0.5:
        return rng.randrange(last + 1)
    rank = len(parts.graph.tensors[last].shape)
    shape = rng.choice(([], [1], [2], [rank], [rank], [rank, 2]))
    numbers = np.array([_wrapped(_number(rng, 1)) if rng.random() < 0.3 else 1 for _ in np.ndindex(*shape)], np.int32)
    parts.graph.tensors.append(schema.TensorT(shape, schema.TensorType.INT32, parts.buffer(numbers.tobytes())))
    return len(parts.graph.tensors) - 1


def recode(rng, parts):
    """An operator becomes any other that the reader knows, sometimes with other operands."""
    operator, name = rng.choice(parts.graph.operators), rng.choice(_BUILTINS)
    operator.opcodeIndex, operator.builtinOptionsType, operator.builtinOptions = len(parts.model.operatorCodes), 0, None
    parts.model.operatorCodes.append(schema.OperatorCodeT(builtinCode=ENUMS["BuiltinOperator"][1][name]))
    set_options(operator, name, {})
    for _ in range(rng.randrange(4) if operator.builtinOptions else 0):
        _change_field(rng, operator.builtinOptions)
    if rng.random() < 0.6:
        first = int(operator.inputs[0])
        operator.inputs = [first, *(_operand(rng, parts, first) for _ in range(rng.randrange(4)))]


def isolate(rng, parts):
    """One operator is left, with its operands as inputs, so that no other has to agree with a change."""
    graph, operator = parts.graph, rng.choice(parts.graph.operators)
    kept = [int(index) for index in dict.fromkeys([*operator.inputs, *operator.outputs]) if index >= 0]
    graph.tensors, graph.operators = [graph.tensors[index] for index in kept], [operator]
    operator.inputs = np.array([kept.index(index) if index >= 0 else -1 for index in operator.inputs], np.int32)
    graph.outputs = operator.outputs = np.array([kept.index(index) for index in operator.outputs], np.int32)
    graph.inputs = [i for i, tensor in enumerate(graph.tensors) if not tensor.buffer and i not in graph.outputs]
    buffers, parts.model.buffers = parts.model.buffers, [schema.BufferT()]
    for tensor in graph.tensors:
        tensor.buffer = tensor.buffer and parts.buffer(buffers[tensor.buffer].data.tobytes())
    parts.model.subgraphs, parts.model.signatureDefs, parts.focus = [graph], None, 0


def recall(rng, parts):
    """An IF or a WHILE calls another subgraph, or a copy of one, which nests them deeper."""
    subgraphs, kinds = parts.model.subgraphs, (schema.IfOptionsT, schema.WhileOptionsT)
    options = [op.builtinOptions for graph in subgraphs for op in graph.operators or ()]
    table, index = rng.choice([table for table in options if isinstance(table, kinds)]), rng.randrange(len(subgraphs))
    if rng.random() < 0.4:
        subgraphs.append(copy.deepcopy(subgraphs[index]))
        if parts.notes:
            parts.notes["subgraphs"].append([*parts.notes["entries"], *parts.notes["subgraphs"]][index])
        index = len(subgraphs) - 1
    setattr(table, rng.choice(list(vars(table))), index)


def loosen(rng, parts):
    """Results are declared dynamic, so that a changed shape is not refused for differing from the declared one."""
    for operator in parts.graph.operators:
        for index in operator.outputs:
            parts.graph.tensors[index].shapeSignature = [-1] * len(parts.graph.tensors[index].shape)


def _slots(item):
    for key in range(len(item)) if isinstance(item, list) else item if isinstance(item, dict) else ():
        yield item, key
        yield from _slots(item[key])


def note(rng, parts):
    entry = rng.choice([*parts.notes["entries"], *parts.notes.get("subgraphs", ())])
    topic = rng.choice([parts.notes, entry["spans"], entry["spans"], *entry.values(), parts.notes["settings"]])
    holder, key = rng.choice(list(_slots(topic)))
    old, roll = holder[key], rng.random()
    if roll < 0.1:
        del holder[key]
    elif roll < 0.3:
        other, place = rng.choice(list(_slots(topic)))
        holder[key] = copy.deepcopy(other[place])
    elif roll < 0.7 and isinstance(old, int | float):
        holder[key] = _number(rng, old)
    elif roll < 0.7 and isinstance(old, list):
        holder[key] = _changed_list(rng, old, lambda _: copy.deepcopy(rng.choice(old or _VALUES)))
    else:
        holder[key] = copy.deepcopy(rng.choice(sorted(ops.BY_NAME) if old in list(ops.BY_NAME) else _VALUES))


_ANY_FILE = (field, field, option, option, integers, integers, resize, retype, requantize, recode, recode)


def mutate_bytes(rng, content):
    content = bytearray(content)
    for _ in range(rng.choice((1, 1, 2, 4))):
        place = rng.randrange(len(content))
        if rng.random() < 0.5 and (word := place // 4 * 4) + 4 <= len(content):
            (old,) = struct.unpack_from("<i", content, word)
            struct.pack_into("<i", content, word, _wrapped(_number(rng, old)))
        else:
            content[place] ^= 1 << rng.randrange(8)
    return bytes(content[: rng.randrange(len(content))] if rng.random() < 0.02 else content)


def mutate_structure(rng, content):
    """None where the file is too broken for the bindings, or the change does not apply."""
    try:
        parts = Parts(content)
        choices = (*_ANY_FILE, *[note] * 8) if parts.notes else (*_ANY_FILE, resize, release)
        if len(parts.model.subgraphs) > 2:
            parts.focus, choices = rng.randrange(len(parts.model.subgraphs)), (*choices, recall, recall, recall)
        alone = not parts.notes and rng.random() < 0.5
        if alone:
            isolate(rng, parts)
        for _ in range(rng.choice((1, 1, 1, 2, 3))):
            rng.choice(choices)(rng, parts)
        if alone or rng.random() < 0.4:
            loosen(rng, parts)
        return parts.packed()
    except (*MALFORMED, AssertionError):
        return None


def mutate(rng, content, other_bytes=mutate_bytes):
    """Checksums, if the file has them, fit the result."""
    changed = mutate_structure(rng, content) if rng.random() < 0.6 else None
    return changed or resealed(other_bytes(rng, content))
