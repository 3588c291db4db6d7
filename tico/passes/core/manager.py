"""Running passes to a fixed point, checking the program after each."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.export import ExportedProgram

from tico.errors import ExportError, TicoError
from tico.passes.base import PassBase, PassResult
from tico.passes.core.editing import infer_example, needs_code, nested_programs
from tico.passes.core.trace import ProgramListing

_MOST_ROUNDS = 50


def _check(program: ExportedProgram) -> None:
    program.graph.lint()
    signature = program.graph_signature
    if not signature.output_specs and not signature.input_specs:  # that of a branch or a loop
        return
    placeholders = program.graph.find_nodes(op="placeholder")
    (output,) = program.graph.find_nodes(op="output")
    if len(placeholders) != len(signature.input_specs) or len(output.args[0]) != len(signature.output_specs):
        raise ValueError("the graph's inputs and outputs no longer match its signature")


def _refresh_examples(program: ExportedProgram) -> None:
    """Infer every shape again, so that a user's pass need not keep them, and cannot leave calls that do not fit."""
    for node in program.graph.nodes:
        if node.op == "call_function" and isinstance(node.meta.get("val", Tensor()), Tensor | list | tuple):
            infer_example(node)


def _is_ours(one: PassBase) -> bool:
    return type(one).__module__.startswith("tico.passes.")


def _run(one: PassBase, program: ExportedProgram) -> bool:
    try:
        result = one.call(program)
    except TicoError:
        raise
    except Exception as error:
        raise ExportError(f"The pass {one.name} failed: {type(error).__name__}: {error}") from error
    if not isinstance(getattr(result, "modified", None), bool):
        raise ExportError(f"The pass {one.name} returned {result!r}. Return {PassResult.__name__}(modified=...).")
    try:
        if result.modified or not _is_ours(one):
            _check(program)
        if result.modified and not _is_ours(one):
            _refresh_examples(program)
            program.graph_module.recompile()
    except Exception as error:
        raise ExportError(f"The pass {one.name} left a broken graph: {error}") from error
    return result.modified


def run_passes(
    program: ExportedProgram, passes: Sequence[PassBase], trace: Callable[[str], None] | None = None
) -> None:
    """`trace` is told what each pass changed, in the graph and in the constants.

    The module's code is kept up to date with its graph only if there is a user's pass, which might call it.
    """
    token = needs_code.set(not all(map(_is_ours, passes)))
    try:
        if needs_code.get():
            program.graph_module.recompile()
        _to_fixed_point(program, passes, trace)
        needs_code.set(True)  # a branch is run by its code
        for nested in nested_programs(program):
            _to_fixed_point(nested, list(filter(_is_ours, passes)), trace)
    finally:
        needs_code.reset(token)


def _to_fixed_point(program: ExportedProgram, passes: Sequence[PassBase], trace: Callable[[str], None] | None) -> None:
    before = ProgramListing(program) if trace else None
    for round_ in range(1, _MOST_ROUNDS + 1):
        changed = []
        for one in passes:
            if _run(one, program):
                changed.append(one.name)
            if trace and before:
                after = ProgramListing(program)
                changes = after.changes_since(before)
                if changes or round_ == 1:
                    trace("\n".join([f"{one.name}, round {round_}:{'' if changes else ' no change'}", *changes]))
                before = after
        if not changed:
            return
    raise ExportError(
        f"After {_MOST_ROUNDS} rounds these passes still report changes: {', '.join(changed)}. "
        "A pass returns PassResult(modified=False) once it has nothing left to do, and must not undo another."
    )
