"""`tico.convert`, `convert_from_exported_program` and `convert_from_pt2`."""

import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tico.errors import InputError
from tico.export.adapters import merged
from tico.export.cancellation import mark_cancellation
from tico.export.capture.decompose import decomposed
from tico.export.capture.strides import check_strides
from tico.export.capture.torch_export import capture, load_pt2
from tico.export.importer import import_program
from tico.export.size_one import branches_at_one, copies_at_one, refuse_diverging_size_one, warn_of_size_one
from tico.export.snapshots import Snapshots
from tico.ir import Model, check_graph
from tico.ir.model import DEFAULT_ENTRY
from tico.passes import PassBase, registry
from tico.passes.core.manager import run_passes
from tico.rewrites import REWRITES, simplify
from tico.runtime.circle_model import CircleModel
from tico.support.arguments import as_call
from tico.support.files import PathLike
from tico.support.gc_tuning import few_collections
from tico.support.turns import one_at_a_time

Passes = Sequence[PassBase | type[PassBase]] | None


@one_at_a_time
def convert(
    module: torch.nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    strict: bool = False,
    passes: Passes = None,
    *,
    disable: Collection[str] = (),
    trace_passes: bool = False,
) -> CircleModel:
    """Export a module, given example arguments. The module and the arguments are not changed.

    Args:
        dynamic_shapes, strict: As in `torch.export.export`.
        passes: More passes, which run with the registered ones.
        disable: Names of passes and rewrites to switch off.
        trace_passes: Print what each pass changes, to stderr.
    """
    module = merged(module)
    with few_collections():
        with branches_at_one() as branches:
            program, positional = capture(module, args, kwargs, dynamic_shapes, strict)
            branches += copies_at_one(program)
            program = decomposed(program, just_captured=True)  # a user's decomposition may branch too
        model = to_model(program, passes, disable, trace_passes, positional)
    if branches or strict:  # dynamo does not show its branches
        refuse_diverging_size_one(module, model, as_call(args, kwargs), branches)
    return CircleModel(model)


@one_at_a_time
@few_collections()
def convert_from_exported_program(
    program: ExportedProgram, passes: Passes = None, *, disable: Collection[str] = (), trace_passes: bool = False
) -> CircleModel:
    """As `convert`, from the result of `torch.export.export`, which is not changed."""
    if not isinstance(program, ExportedProgram):
        raise InputError(
            f"Expected an ExportedProgram, got {type(program).__name__}. For a module, use tico.convert()."
        )
    check_strides(program, pytree.tree_leaves(program.example_inputs), stacklevel=5)
    model = to_model(decomposed(program, just_captured=False), passes, disable, trace_passes)
    warn_of_size_one(model.main)
    return CircleModel(model)


def convert_from_pt2(
    path: PathLike, passes: Passes = None, *, disable: Collection[str] = (), trace_passes: bool = False
) -> CircleModel:
    """As `convert`, from a file of `torch.export.save`. Opening such a file can run code from it."""
    return convert_from_exported_program(load_pt2(os.fspath(path)), passes, disable=disable, trace_passes=trace_passes)


def _chosen_passes(extra: Passes, disable: Collection[str]) -> list[PassBase]:
    chosen = []
    for item in (*registry.values(), *(extra or ())):
        one = item() if isinstance(item, type) and issubclass(item, PassBase) else item
        if not isinstance(one, PassBase):
            raise InputError(f"{item!r} is no pass. Derive it from tico.passes.PassBase.")
        chosen.append(one)
    known = [*(one.name for one in chosen), *(rule.name for rule in REWRITES)]
    if unknown := [name for name in disable if name not in known]:
        raise InputError(f"There is no pass or rewrite {unknown[0]!r} to disable. There are: {', '.join(known)}.")
    return [one for one in chosen if one.name not in disable]


@contextmanager
def _one_thread() -> Iterator[None]:
    """The last bit of a folded constant depends on how torch splits the work, and a file's bytes must not."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


@_one_thread()
def to_model(
    program: ExportedProgram,
    passes: Passes = None,
    disable: Collection[str] = (),
    trace_passes: bool = False,
    positional: Sequence[str] = (),
    snapshots: Snapshots | None = None,
) -> Model:
    """`program` is decomposed, and is changed. `positional` names the parameters of `forward` that need no keyword."""
    disable = [disable] if isinstance(disable, str) else disable
    chosen = _chosen_passes(passes, disable)
    run_passes(program, chosen, (lambda text: print(text, file=sys.stderr)) if trace_passes else None)
    entry, state = import_program(program, snapshots or Snapshots(), positional)
    simplify(entry.graph, disable)
    check_graph(entry.graph)
    mark_cancellation(entry, state, program.example_inputs)
    return Model({DEFAULT_ENTRY: entry}, state, passes=chosen)
