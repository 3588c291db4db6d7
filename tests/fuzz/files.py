"""Taking a file apart and putting it together again, without the writer, which refuses to make a bad one."""

import json
import struct
from contextlib import suppress

import flatbuffers
import numpy as np
import xxhash

from tico.circle.options import set_options
from tico_schema import circle as schema

NOTES, CHECKSUMS = b"tico", b"tico.checksums"
MALFORMED = (struct.error, LookupError, ValueError, TypeError, AttributeError, OverflowError, RecursionError)
"""What the bindings, which check nothing, raise on a broken file."""

_MOST_TABLES = 20_000


def _few(count):
    if count > _MOST_TABLES:
        raise ValueError("the bindings would take too long")
    return range(count)


def resealed(content):
    """With checksums that fit the bytes, as docs/format.md defines them, so that a change gets past them."""
    content = bytearray(content)
    with suppress(*MALFORMED, StopIteration):
        root = schema.Model.GetRootAs(content)
        entries = map(root.Metadata, _few(root.MetadataLength()))
        table = root.Buffers(next(entry.Buffer() for entry in entries if entry.Name() == CHECKSUMS))._tab
        start = table.Vector(table.Offset(4))
        (length,), at = struct.unpack_from("<Q", content, start), start + 8
        weights = [buffer for buffer in map(root.Buffers, _few(root.BuffersLength())) if buffer.Offset() > 1]
        for place, buffer in enumerate(weights, 1):
            weight = content[buffer.Offset() : buffer.Offset() + buffer.Size()]
            struct.pack_into("16s", content, at + 16 * place, xxhash.xxh3_128_digest(weight))
        graph = content[:4] + content[8:at] + content[at + 16 : length]
        struct.pack_into("16s", content, at, xxhash.xxh3_128_digest(graph))
    return bytes(content)


class Parts:
    """A file as the bindings' objects, with every buffer's bytes in its `data`.

    `notes` is our metadata: parsed, or else bytes to be written as they are, or None for another tool's file.
    """

    def __init__(self, content):
        self.model, self.notes = schema.ModelT.InitFromPackedBuf(bytearray(content)), None
        self.identifier = bytes(content[4:8])
        for buffer in self.model.buffers:
            if buffer.offset > 1:
                buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset).copy()
                buffer.offset = buffer.size = 0
        for entry in self.model.metadata or ():
            if entry.name == NOTES:
                self.notes = json.loads(self.model.buffers[entry.buffer].data.tobytes())
                del self.model.buffers[entry.buffer :]
                self.model.metadata = None
                break

    focus = 0
    """The subgraph that `graph` gives."""

    @property
    def graph(self):
        return self.model.subgraphs[self.focus]

    def buffer(self, content):
        self.model.buffers.append(schema.BufferT(np.frombuffer(content, np.uint8).copy()))
        return len(self.model.buffers) - 1

    def as_foreign(self):
        """Without our metadata, and so without checksums."""
        if self.notes is not None:
            self.notes, self.model.description = None, b"another tool"
        return self

    def packed(self):
        """Every buffer goes inside the flatbuffer."""
        count, metadata = len(self.model.buffers), self.model.metadata
        if self.notes is not None:
            text = self.notes if isinstance(self.notes, bytes) else json.dumps(self.notes).encode()
            marks = {NOTES: text, CHECKSUMS: b"length??" + bytes(16)}
            self.model.metadata = [schema.MetadataT(name, self.buffer(data)) for name, data in marks.items()]
        builder = flatbuffers.Builder(1 << 12)
        builder.Finish(self.model.Pack(builder), self.identifier)
        self.model.buffers, self.model.metadata = self.model.buffers[:count], metadata
        content = bytes(builder.Output())
        if self.notes is None:
            return content
        return resealed(content.replace(b"length??", struct.pack("<Q", len(content))))


class Sketch(Parts):
    """Another tool's file, put together an operator at a time. The latest result is its output."""

    identifier = b"CIR0"

    def __init__(self):
        graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model, self.notes = schema.ModelT(3, [], [graph], b"another tool", [schema.BufferT()]), None

    def tensor(self, shape, dtype="float32", buffer=0):
        """-1 is a dynamic dimension."""
        kind, fixed = getattr(schema.TensorType, dtype.upper()), [1 if n == -1 else n for n in shape]
        self.graph.tensors.append(schema.TensorT(fixed, kind, buffer, shapeSignature=list(shape)))
        return len(self.graph.tensors) - 1

    def input(self, shape, dtype="float32"):
        self.graph.inputs.append(self.tensor(shape, dtype))
        return self.graph.inputs[-1]

    def constant(self, numbers, dtype="int32"):
        array = np.array(numbers, dtype)
        return self.tensor(array.shape, dtype, self.buffer(array.tobytes()))

    def op(self, builtin, operands, shape, dtype="float32", **options):
        self.graph.outputs = [self.tensor(shape, dtype)]
        self.graph.operators.append(schema.OperatorT(len(self.model.operatorCodes), operands, self.graph.outputs))
        self.model.operatorCodes.append(schema.OperatorCodeT(builtinCode=getattr(schema.BuiltinOperator, builtin)))
        set_options(self.graph.operators[-1], builtin, options)
        return self.graph.outputs[0]
