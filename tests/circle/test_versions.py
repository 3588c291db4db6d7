"""Operator versions. The expected ones are those of LiteRT's converter, in its op_version.cc."""

import importlib

import pytest
import torch

import tico
from tests.litert import run_on_litert
from tests.support import Function
from tico.circle.writing.versions import _BY_OPERAND, _VERSIONS

X = torch.arange(1.0, 13.0).reshape(3, 4)
CASES = [
    ("FLOOR_DIV", 2, lambda x: x // (x - 0.5), X),
    ("FLOOR_DIV", 1, lambda x: x // (x + 1), X.int()),
    ("TRANSPOSE", 6, lambda x: x.permute(5, 4, 3, 2, 1, 0), torch.arange(64.0).reshape([2] * 6)),
    ("TRANSPOSE", 5, lambda x: x.T, X.short()),
    ("CAST", 5, lambda x: x.double(), X),
    ("CAST", 3, lambda x: x.float(), X.char()),
    ("CONCATENATION", 3, lambda x: torch.cat([x, x]), X.short()),
    ("REVERSE_V2", 3, lambda x: x.flip(0), X.char()),
]


def schema(name):
    return importlib.import_module(f"circle_schema.v0_10.circle.{name}")


@pytest.mark.parametrize(("builtin", "version", "function", "x"), CASES, ids=[f"{a}-{b}" for a, b, *_ in CASES])
def test_a_builtin_has_litert_s_version_and_runs_there(tmp_path, builtin, version, function, x):
    tico.convert(Function(function), (x,)).save(path := tmp_path / "m.circle")
    codes = schema("Model").ModelT.InitFromPackedBuf(path.read_bytes(), 0).operatorCodes
    wanted = getattr(schema("BuiltinOperator").BuiltinOperator, builtin)
    assert [code.version for code in codes if code.builtinCode == wanted] == [version]
    torch.testing.assert_close(run_on_litert(path, [x]), [function(x)])


def test_litert_has_a_kernel_for_every_version_that_we_write():
    import flatbuffers
    from ai_edge_litert import interpreter
    from ai_edge_litert import schema_py_generated as lite

    pairs = {(builtin, version) for builtin, versions in _VERSIONS.items() for version in versions}
    pairs |= {(builtin, version) for (builtin, _), version in _BY_OPERAND.items()}

    def is_known(builtin, version):
        code, model, builder = lite.OperatorCodeT(), lite.ModelT(), flatbuffers.Builder()
        code.builtinCode, code.version = getattr(lite.BuiltinOperator, builtin), version
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        model.version, model.operatorCodes, model.buffers, model.subgraphs = (
            3,
            [code],
            [lite.BufferT()],
            [lite.SubGraphT()],
        )
        builder.Finish(model.Pack(builder), b"TFL3")
        try:
            interpreter.Interpreter(model_content=bytes(builder.Output()))
        except ValueError as error:
            return "Didn't find op" not in str(error)
        return True

    assert not is_known("FLOOR_DIV", 99)
    assert [pair for pair in sorted(pairs) if not is_known(*pair)] == []
