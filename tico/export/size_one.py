"""torch.export traces as if no dynamic size were 1, so it misses Python that treats 1 differently."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, combinations, islice
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from tico.comparison.variations import example_sizes, resized, varied, without_indices
from tico.errors import TicoError, TicoWarning
from tico.export.capture.sources import source_of
from tico.export.capture.torch_export import capture
from tico.export.registry import aten
from tico.ir import Entry, Model
from tico.ir.dims import Symbol, as_linear, symbol
from tico.passes.core.editing import calls, example, writes_in_place
from tico.runtime.structure import bind
from tico.support.arguments import Examples
from tico.support.user_code import is_library, package_of

_MOST_TRIALS = 31
"""This is enough for every subset of five dynamic sizes."""
_TRIAL_SIZES = {3, *(1 << power for power in range(1, 17))}
_COPY_UNLESS_CONTIGUOUS = (aten.contiguous.default, aten.reshape.default, aten.flatten.using_ints, aten.ravel.default)


def _may_turn_at_one(test: Any, answer: bool) -> bool:
    try:
        return any(test.subs(size, 1) not in (answer, test) for size in test.free_symbols)
    except Exception:  # the test has no value there, as when it divides by zero
        return True


@contextmanager
def _size_tests(note: Callable[[Any, bool, str], object]) -> Iterator[None]:
    """`note` gets each test of a dynamic size in the model's own code, its answer, and its line."""

    def watching(decide: Callable[[torch.SymBool], int]) -> Callable[[torch.SymBool], int]:
        def watched(test: torch.SymBool) -> int:
            expression, answer, frame = test.node.expr, decide(test), sys._getframe(1)
            if frame.f_code.co_name == "__bool__" and frame.f_back:  # that of a SymInt
                frame = frame.f_back
            if not is_library(frame.f_code.co_filename):
                note(expression, bool(answer), f"{frame.f_code.co_filename}:{frame.f_lineno}")
            return answer

        return watched

    tests = torch.SymBool
    with patch.multiple(tests, __bool__=watching(tests.__bool__), __int__=watching(tests.__int__)):
        yield


@contextmanager
def branches_at_one() -> Iterator[list[str]]:
    """Collects the model's lines that test a dynamic size, where a size of 1 might get the other answer."""
    lines: list[str] = []

    def note(test: Any, answer: bool, line: str) -> None:
        if _may_turn_at_one(test, answer):
            lines.append(line)

    with _size_tests(note):
        yield lines


def copies_at_one(program: ExportedProgram) -> list[str]:
    """The lines that make a copy which at a size of 1 may be a view, if the program writes in place and could tell."""
    if not program.range_constraints or not any(map(writes_in_place, program.graph.nodes)):
        return []
    return [
        str(source_of(node))
        for node in calls(program, _COPY_UNLESS_CONTIGUOUS)
        if example(node).untyped_storage()._cdata != example(node.args[0]).untyped_storage()._cdata
    ]


def _may_be_one(entry: Entry) -> dict[Symbol, str]:
    return {
        linear[0]: f"dimension {axis} of {value.name}"
        for value in reversed(entry.graph.inputs)
        for axis, dim in enumerate(value.shape)
        if (linear := as_linear(dim)) and linear[0].low == 1
    }


def warn_of_size_one(entry: Entry) -> None:
    """For a program that came without its Python, so that nothing can be compared."""
    if places := sorted(_may_be_one(entry).values()):
        warnings.warn(
            f"The program was traced as if {' and '.join(places)} could not be 1. If the model treats a size of 1 "
            "differently, as with `if batch == 1`, the file is wrong at that size. Convert the module itself, which "
            "checks this, or give the dimension min=3.",
            TicoWarning,
            stacklevel=5,
        )


def refuse_diverging_size_one(module: torch.nn.Module, model: Model, examples: Examples, lines: list[str]) -> None:
    """Compare the model with the module at sizes of 1. Where they differ, add a condition that refuses the size."""
    entry, places = model.main, _may_be_one(model.main)
    differs = partial(_differs, module, model, examples)
    # transformers tests for 1 only to choose a kernel, and more traces would triple the time of its exports.
    is_plain = bool(lines) and all(package_of(line) == "transformers" for line in lines)
    for ones in _sets_of(tuple(sorted(places, key=str))):
        sizes = dict.fromkeys((one.name for one in ones), 1)
        trials = chain([sizes], () if is_plain else _across_later_tests(module, entry, examples, sizes))
        if any(map(differs, trials)) and not differs({}):
            entry.conditions.append(sum(symbol(one.name, one.low, one.high) - 1 for one in ones) - 1)
            where = f" (see {', '.join(list(dict.fromkeys(lines))[:3])})" if lines else ""
            warnings.warn(
                f"The model takes another path at a size of 1 in {' and '.join(places[one] for one in ones)}{where}. "
                "A file has one path, so it refuses that size. Export a second file for it, with the size fixed.",
                TicoWarning,
                stacklevel=4,
            )


def _across_later_tests(
    module: torch.nn.Module, entry: Entry, examples: Examples, ones: dict[str, int]
) -> Iterator[dict[str, int]]:
    """`ones`, with another size on the far side of each test that the model makes of it there.

    `batch == 1 and length > 512` never tests the length in the first trace, so this takes another.
    """
    others = {name: size for name, size in example_sizes(entry, examples).items() if name not in ones}
    tests: dict[Any, bool] = {}
    if others:
        args, kwargs = resized(entry, examples, ones)
        shapes = ShapesCollection()
        for tensor, value in zip(bind(entry, args, kwargs), entry.graph.inputs):
            shapes[tensor] = {axis: Dim.AUTO for axis, dim in enumerate(value.shape) if not isinstance(dim, int)}
        watching = _size_tests(lambda test, answer, _: tests.setdefault(test, answer))
        with watching, suppress(TicoError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            capture(module, args, kwargs, shapes)
    for size in sorted({size for test, answer in tests.items() for size in islice(_turning_sizes(test, answer), 1)}):
        yield from ({**ones, name: size} for name in others)


def _turning_sizes(test: Any, answer: bool) -> Iterator[int]:
    """Sizes that may give the test its other answer, the smallest first."""
    near = {abs(int(number)) + step for number in test.atoms(sympy.Integer, sympy.Float) for step in (-1, 0, 1)}
    for size in sorted(size for size in near | _TRIAL_SIZES if 1 < size <= max(_TRIAL_SIZES)):
        with suppress(ArithmeticError, TypeError):
            if bool(test.subs(dict.fromkeys(test.free_symbols, size))) != answer:
                yield size


def _sets_of(sizes: tuple[Symbol, ...]) -> list[tuple[Symbol, ...]]:
    """Subsets of `sizes`, the smallest first. The last is always the full set."""
    parts = chain.from_iterable(combinations(sizes, count) for count in range(1, len(sizes)))
    return [*islice(parts, _MOST_TRIALS - 1), sizes] if sizes else []


def _differs(module: torch.nn.Module, model: Model, examples: Examples, sizes: dict[str, int]) -> bool:
    from tico.comparison.expected import StructureDiffers, run_module
    from tico.comparison.trial import Trial, tolerance_name

    sized = resized(model.main, examples, sizes)
    # On zeros, two paths would too easily agree. An index of the example may lie beyond a smaller size.
    for call in (varied(sized, 0), without_indices(sized)):
        try:
            example_sizes(model.main, call)
            expected = run_module(module, model, call)
            return not Trial(expected, model.main.output_names, tolerance_name(model, [])).passes(model)
        except StructureDiffers:
            return True
        except TicoError:  # the file refuses the size already, or the module gives nothing to compare with
            continue
    return False
