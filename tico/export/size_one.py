"""torch.export traces as if no dynamic size were 1, so it misses Python that treats 1 differently."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, combinations, islice
from typing import Any
from unittest.mock import patch

import torch
from torch.utils import _pytree as pytree

from tico.errors import TicoError, TicoWarning
from tico.ir import Entry, Model
from tico.ir.dims import Symbol, as_linear, substitute, symbol
from tico.support.arguments import Examples
from tico.support.user_code import is_library

_MOST_TRIALS = 31
"""This is enough for every subset of five dynamic sizes."""


def _may_turn_at_one(test: Any, answer: bool) -> bool:
    try:
        return any(test.subs(size, 1) not in (answer, test) for size in test.free_symbols)
    except Exception:  # the test has no value there, as when it divides by zero
        return True


@contextmanager
def branches_at_one() -> Iterator[list[str]]:
    """Collects the model's lines that test a dynamic size, where a size of 1 might get the other answer."""
    lines: list[str] = []

    def watching(decide: Callable[[torch.SymBool], int]) -> Callable[[torch.SymBool], int]:
        def watched(test: torch.SymBool) -> int:
            expression, answer, frame = test.node.expr, decide(test), sys._getframe(1)
            if frame.f_code.co_name == "__bool__" and frame.f_back:  # that of a SymInt
                frame = frame.f_back
            if not is_library(frame.f_code.co_filename) and _may_turn_at_one(expression, bool(answer)):
                lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            return answer

        return watched

    tests = torch.SymBool
    with patch.multiple(tests, __bool__=watching(tests.__bool__), __int__=watching(tests.__int__)):
        yield lines


def refuse_diverging_size_one(module: torch.nn.Module, model: Model, examples: Examples, lines: list[str]) -> None:
    """Compare the model with the module at sizes of 1. Where they differ, add a condition that refuses the size."""
    entry = model.main
    places = {
        linear[0]: f"dimension {axis} of {value.name}"
        for value in reversed(entry.graph.inputs)
        for axis, dim in enumerate(value.shape)
        if (linear := as_linear(dim)) and linear[0].low == 1
    }
    examples = pytree.tree_map_only(torch.Tensor, _varied, examples)
    for ones in _sets_of(tuple(sorted(places, key=str))):
        if _differs(module, model, examples, ones) and not _differs(module, model, examples, ()):
            entry.conditions.append(sum(symbol(one.name, one.low, one.high) - 1 for one in ones) - 1)
            where = f" (see {', '.join(list(dict.fromkeys(lines))[:3])})" if lines else ""
            warnings.warn(
                f"The model takes another path at a size of 1 in {' and '.join(places[one] for one in ones)}{where}. "
                "A file has one path, so it refuses that size. Export a second file for it, with the size fixed.",
                TicoWarning,
                stacklevel=3,
            )


def _sets_of(sizes: tuple[Symbol, ...]) -> list[tuple[Symbol, ...]]:
    """Subsets of `sizes`, the smallest first. The last is always the full set."""
    parts = chain.from_iterable(combinations(sizes, count) for count in range(1, len(sizes)))
    return [*islice(parts, _MOST_TRIALS - 1), sizes] if sizes else []


def _varied(example: torch.Tensor) -> torch.Tensor:
    """A new tensor object, with noise added if it is constant: on zeros, two paths would too easily agree."""
    example = example.detach()
    if not example.is_floating_point() or example.numel() < 2 or example.min() != example.max():
        return example
    return example + torch.rand(example.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(example) / 2


def _differs(module: torch.nn.Module, model: Model, examples: Examples, ones: tuple[Symbol, ...]) -> bool:
    from tico.comparison.expected import StructureDiffers, run_module
    from tico.comparison.trial import Trial, tolerance_name

    attributes = [(vars(part), dict(vars(part))) for part in module.modules()]
    try:
        expected = run_module(module, model, _cut(model.main, examples, {one.name: 1 for one in ones}))
        return not Trial(expected, model.main.output_names, tolerance_name(model, [])).passes(model)
    except StructureDiffers:
        return True
    except TicoError:  # the file refuses the size already, or the module gives nothing to compare with
        return False
    finally:
        for now, before in attributes:
            now.clear()
            now.update(before)


def _cut(entry: Entry, examples: Examples, sizes: Mapping[str, int]) -> Examples:
    from tico.runtime.inputs import sizes_of
    from tico.runtime.structure import bind

    tensors = bind(entry, *examples)
    sizes = {**sizes_of(entry, tensors), **sizes}
    shapes = {id(tensor): substitute(value.shape, sizes) for tensor, value in zip(tensors, entry.graph.inputs)}
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor[tuple(map(slice, shapes[id(tensor)]))], examples)
