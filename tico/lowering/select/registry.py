"""The table of rules. `tico.lowering.rules` explains how to write one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from tico.ir import Op
from tico.program.specs import Layout

RuleT = TypeVar("RuleT", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    apply: Callable[..., Any]
    layout: Layout | None = None
    sharded: bool = False


RULES: defaultdict[Op, list[Rule]] = defaultdict(list)
"""An operator's rules are tried in the order of their declaration."""


def lowers(*operators: Op, layout: Layout | None = None, sharded: bool = False) -> Callable[[RuleT], RuleT]:
    """Declare `rule(tt, *operands, **attributes)`, which returns the result, or a sequence of them.

    `layout` is the one that it wants its operands in; without one it works in either. `sharded` says that it needs so
    little L1 that sharded tensors can stay there while it runs, or that it makes room by itself.
    """

    def register(apply: RuleT) -> RuleT:
        for op in operators:
            RULES[op].append(Rule(apply, layout, sharded))
        return apply

    return register


def composes(*operators: Op) -> Callable[[RuleT], RuleT]:
    """Declare `rule(g, *operands, **attributes)`, which writes the operator in other operators with a Builder."""

    def register(compose: RuleT) -> RuleT:
        lowers(*operators, sharded=True)(lambda tt, *operands, **attrs: compose(tt.g, *operands, **attrs))
        return compose

    return register
