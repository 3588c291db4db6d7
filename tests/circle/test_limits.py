"""A small file that asks for too much is refused before anything is allocated, and a large model is not."""

import io
import struct
from functools import reduce

import numpy as np
import pytest
import torch

import tico
from tests.fuzz.files import Parts, Sketch
from tests.fuzz.target import STORED
from tests.support import ROOT, Function
from tico.circle import read_model, write_model
from tico.circle.limits import LIMITS
from tico.ir import Builder, DType, Entry, Graph, Model, Parameter, Tree, Value, ops
from tico_schema import circle as schema

M, TOP = 2**20, 2**31 - 1
POOL = dict(stride_h=1, stride_w=1, filter_height=1, filter_width=1, padding="SAME")
S0 = {"symbol": ["s0", 1, None]}


def opened(parts):
    return read_model(memoryview(parts if isinstance(parts, bytes) else parts.packed()), "m.circle")


def refused(parts, limit):
    with pytest.raises(tico.FileFormatError, match=f"asks for .* {LIMITS[limit].what}, and the limit is"):
        opened(parts)


def length_of(s, x):
    return s.op("SHAPE", [x], [1], "int32", out_type="INT32")


def many_at_once(s):
    parts = [s.op("TILE", [s.input([1, 1]), s.constant([M, 2**15])], [M, 2**15]) for _ in range(8)]
    reduce(lambda a, b: s.op("ADD", [a, b], [M, 2**15]), parts)


def many_copies(s):
    s.graph.outputs = [s.op("BROADCAST_TO", [s.input([1]), s.constant([2**28])], [2**28])] * 1000


def squared_sum(s):
    sizes = [length_of(s, s.input([-1])) for _ in range(4)]
    size = reduce(lambda a, b: s.op("ADD", [a, b], [1], "int32"), sizes)
    for _ in range(40):
        size = s.op("MUL", [size, size], [1], "int32")


def nested(s, twice):
    size = length_of(s, s.input([-1]))
    for step in range(100):
        part = s.op("FLOOR_DIV", [size, s.constant([step + 2])], [1], "int32")
        size = s.op("ADD", [part, size], [1], "int32") if twice else part


def transposed_convolution(s):
    operands = [s.constant([1, 1, 1, 1]), s.constant([[[[1]]]], "float32"), s.input([1, 2, 2, 1])]
    s.op("TRANSPOSE_CONV", operands, [1, 1, 1, 1], stride_h=M, stride_w=M, padding="VALID")


GREEDY = {
    "input": ("tensor", lambda s: s.op("NEG", [s.input([M, M])], [M, M])),
    "empty input": ("tensor", lambda s: s.op("NEG", [s.input([0, TOP, TOP, TOP])], [0, TOP, TOP, TOP])),
    "broadcast": ("tensor", lambda s: s.op("BROADCAST_TO", [s.input([1]), s.constant([M, M])], [M, M])),
    "fill": ("tensor", lambda s: s.op("FILL", [s.constant([M, M]), s.constant(1, "float32")], [-1, -1])),
    "tile": ("tensor", lambda s: s.op("TILE", [s.input([1, 1]), s.constant([M, M])], [M, M])),
    "pad": ("tensor", lambda s: s.op("PAD", [s.input([1, 1]), s.constant([[0, M]] * 2)], [-1, -1])),
    "range": ("tensor", lambda s: s.op("RANGE", [s.constant(n, "int64") for n in (0, M * M, 1)], [-1], "int32")),
    "outer sum": ("tensor", lambda s: s.op("ADD", [s.input([M, 1]), s.input([M])], [M, M])),
    "resize": ("tensor", lambda s: s.op("RESIZE_BILINEAR", [s.input([1] * 4), s.constant([M, M])], [1, M, M, 1])),
    "stack": ("tensor", lambda s: s.op("BATCH_MATMUL", [s.input([M, 1, 1, 99]), s.input([9999, 99, 1])], [-1] * 4)),
    "padded pool": (
        "tensor",
        lambda s: s.op("MAX_POOL_2D", [s.input([1] * 4)], [1] * 4, **POOL | dict(filter_height=M, filter_width=M)),
    ),
    "uncut convolution": ("tensor", transposed_convolution),
    "kernel": ("window", lambda s: s.op("MAX_POOL_2D", [s.input([1] * 4)], [1] * 4, **POOL | dict(filter_width=TOP))),
    "stride": ("window", lambda s: s.op("MAX_POOL_2D", [s.input([1] * 4)], [1] * 4, **POOL | dict(stride_h=TOP))),
    "many at once": ("memory", many_at_once),
    "many copies": ("memory", many_copies),
    "rank": ("rank", lambda s: s.op("NEG", [s.input([1] * 65)], [1] * 65)),
    "reshaped rank": ("rank", lambda s: s.op("RESHAPE", [s.input([1]), s.constant([1] * 65)], [1])),
    "squared sum": ("terms", squared_sum),
    "product of sums": ("product", lambda s: s.op("PAD", [s.input([-1] * 30), s.constant([[0, 1]] * 30)], [-1] * 30)),
    "deep size": ("depth", lambda s: nested(s, twice=False)),
    "doubling size": ("factors", lambda s: nested(s, twice=True)),
}


@pytest.mark.parametrize("case", GREEDY)
def test_a_greedy_graph_is_refused(case):
    limit, build = GREEDY[case]
    build(sketch := Sketch())
    refused(sketch, limit)


def test_a_size_that_only_a_call_gives_is_refused_at_the_call():
    sketch = Sketch()
    sketch.op("ADD", [sketch.input([-1, 1]), sketch.input([-1])], [-1, -1])
    model = tico.CircleModel(opened(sketch))
    with pytest.raises(tico.InputError, match="bytes in one tensor"):
        model(torch.ones(M, 1), torch.ones(M))
    torch.testing.assert_close(model(torch.ones(2, 1), torch.ones(3)), torch.full((2, 3), 2.0))


def test_constant_arithmetic_wraps_around_and_does_not_grow():
    sketch, expected = Sketch(), torch.tensor([3], dtype=torch.int32)
    number = sketch.constant([3])
    for _ in range(60):
        number, expected = sketch.op("MUL", [number, number], [1], "int32"), expected * expected
    torch.testing.assert_close(tico.CircleModel(opened(sketch))(), expected)


def stored(name):
    parts = Parts((STORED / f"v1/{name}.circle").read_bytes())
    return parts, parts.notes["entries"][0]


def test_a_range_that_starts_too_high():
    parts, entry = stored("dynamic")
    entry["shapes"][0][0] = {"symbol": ["s0", 2**40, None]}
    refused(parts, "tensor")


def test_one_buffer_as_a_great_deal_of_state(monkeypatch):
    monkeypatch.setitem(LIMITS, "memory", LIMITS["memory"]._replace(most=10 * M))
    parts, _ = stored("state")
    place = [parts.buffer(bytes(M)), "uint8", [M]]
    parts.notes["state"] |= {str(count): place for count in range(11)}
    refused(parts, "memory")


def test_one_buffer_as_a_great_many_weights(monkeypatch):
    monkeypatch.setitem(LIMITS, "memory", LIMITS["memory"]._replace(most=10 * M))
    sketch = Sketch()
    x, buffer = sketch.input([M], "uint8"), sketch.buffer(bytes(M))
    for _ in range(12):
        x = sketch.op("ADD", [x, sketch.tensor([M], "uint8", buffer)], [M], "uint8")
    refused(sketch, "memory")


def test_nesting_in_the_metadata():
    parts, entry = stored("state")
    entry["result"] = reduce(lambda tree, _: ["list", None, [], [tree]], range(193), entry["result"])
    refused(parts, "structure")
    parts, entry = stored("dynamic")
    entry["conditions"] = [reduce(lambda dim, _: {"floordiv": [dim, 2]}, range(65), S0)]
    refused(parts, "depth")
    entry["conditions"] = [{"terms": [[{"terms": [[S0], [{"floordiv": [S0, n + 2]}]]} for n in range(40)]]}]
    refused(parts, "terms")
    parts.notes = b'{"\\\\":"]]\\"]",' + b'"a":' + b"[" * 100_000
    refused(parts, "json")


def test_a_span_whose_decomposition_would_be_endless_is_left_unfolded():
    image = torch.ones(1, 1, 6, 6)
    file = io.BytesIO()
    write_model(tico.convert(torch.nn.MaxPool2d(2, 1, dilation=2).eval(), (image,))._model, file)
    parts = Parts(file.getvalue())
    parts.notes["entries"][0]["spans"][0][1] |= {"kernel": [2**40, 2], "padding": [[0, 2**41], [0, 0]]}
    torch.testing.assert_close(tico.CircleModel(opened(parts))(image), torch.ones(1, 1, 4, 4))


def with_tensors(count, letters):
    """A subgraph whose vector of tensors has `count` offsets, which all lead to one tensor with a long name."""
    sketch = Sketch()
    sketch.op("NEG", [sketch.input([1])], [1])
    shared, places = schema.TensorT([1], name="n" * letters), []

    class Again:
        def Pack(self, builder):
            return places[0] if places else places.append(shared.Pack(builder)) or places[0]

    sketch.graph.tensors += [Again()] * count
    return sketch


def test_a_table_that_is_shared_many_times():
    assert opened(with_tensors(1000, 10)).main.graph.nodes
    refused(with_tensors(1000, 100_000), "sharing")
    refused(with_tensors(20_000, 0), "sharing")


def test_a_long_path():
    parts, _ = stored("state")
    parts.notes["sources"][0][3] = "." * 5000
    refused(parts, "name")


def test_a_vector_that_is_longer_than_the_file():
    sketch = Sketch()
    sketch.op("NEG", [sketch.input([12345])], [12345])
    content = sketch.packed().replace(struct.pack("<2i", 1, 12345), struct.pack("<2i", TOP, 12345))
    with pytest.raises(tico.FileFormatError, match=f"vector of {TOP} items"):
        opened(content)


@pytest.mark.parametrize("limit", ["operators", "tensors", "subgraphs"])
def test_counts(monkeypatch, limit):
    monkeypatch.setitem(LIMITS, limit, LIMITS[limit]._replace(most=1))
    refused((STORED / "v1/calls/signatures.circle").read_bytes(), limit)


@pytest.mark.parametrize(
    ("function", "limit"),
    [
        (lambda x: x.expand(M, M), "tensor"),
        (lambda x: x.reshape([1] * 65), "rank"),
        (lambda x: reduce(lambda inner, _: [inner], range(193), -x), "structure"),
    ],
)
def test_the_writer_refuses_what_the_reader_would(tmp_path, function, limit):
    with pytest.raises(tico.ExportError, match=f"would not open: .*{LIMITS[limit].what}"):
        tico.convert(Function(function), (torch.ones(1),)).save(tmp_path / "m.circle")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_the_highest_rank_of_pytorch_and_the_deepest_structure_run(tmp_path, dtype):
    def function(x):
        return reduce(lambda inner, _: [inner], range(192), torch.nn.functional.pad(x + 1, (1, 0)).transpose(0, -1))

    x = torch.arange(6, dtype=dtype).reshape(2, *[1] * 62, 3)
    tico.convert(Function(function), (x,)).save(tmp_path / "m.circle")
    results = tico.CircleModel.load(tmp_path / "m.circle")(x), function(x)
    assert torch.equal(*(reduce(lambda outer, _: outer[0], range(192), result) for result in results))


def test_scores_over_many_dynamic_pieces_run(tmp_path):
    module = Function(lambda *pieces: torch.outer(torch.cat(pieces), torch.cat(pieces)))
    shapes = {"args": ({0: torch.export.Dim.AUTO},) * 24}
    example, others = (tuple(torch.randn(2 + place % n) for place in range(24)) for n in (3, 4))
    tico.convert(module, example, dynamic_shapes=shapes).save(tmp_path / "m.circle")
    torch.testing.assert_close(tico.CircleModel.load(tmp_path / "m.circle")(*others), module(*others))


def test_a_long_context_is_within_the_limits():
    """The caches, attention and logits of a model of 70B parameters on 128K tokens at once, in float32."""
    g, tokens = Builder(), 2**17
    q = Value((1, 64, tokens, 128), DType.FLOAT32, name="q")
    caches = [Value((1, 8, tokens, 128), DType.FLOAT32, name=f"cache{place}") for place in range(160)]
    x = q
    for k, v in zip(caches[::2], caches[1::2]):
        x = g.op(ops.ATTENTION, x, k, v, scale=0.1, causal=True)
    head = g.broadcast_to(g.constant(np.ones(1), DType.FLOAT32), (128_256, 8192))
    logits = g.op(ops.FULLY_CONNECTED, g.reshape(x, (tokens, 8192)), head)
    graph = Graph([q, *caches], g.nodes, [logits])
    parameters = [Parameter(value.name, Tree("tensor", place)) for place, value in enumerate(graph.inputs)]
    write_model(Model({"forward": Entry(graph, parameters, Tree("tensor", 0), ["logits"])}), file := io.BytesIO())
    assert opened(file.getvalue()).main.graph.outputs[0].shape == (tokens, 128_256)


def test_the_manual_has_the_table():
    rows = [f"| {limit.most:,} | {limit.what} |" for limit in LIMITS.values()]
    assert "\n".join(rows) in (ROOT / "docs/format.md").read_text()
