"""State that the caller holds. A session writes back into tensors, and leaves the lists and dicts around them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils import _pytree as pytree


def _contents(item: Any) -> tuple[list[int], pytree.TreeSpec]:
    leaves, structure = pytree.tree_flatten(item)
    return list(map(id, leaves)), structure


@contextmanager
def changed_containers(root: nn.Module) -> Iterator[list[int | str]]:
    """Collects the arguments, by position or name, whose items a call replaces, adds or removes.

    One that the call returns is left out, since the caller gets the change that way.
    """
    changed: list[int | str] = []
    entered = []

    def enter(_: nn.Module, args: Any, kwargs: Any) -> None:
        given = dict(enumerate(args)) | kwargs
        # The leaves are kept, so that no new tensor gets the id of an old one.
        entered.append((given, {key: _contents(item) for key, item in given.items()}, pytree.tree_leaves(given)))

    def leave(_: nn.Module, __: Any, result: Any) -> None:
        given, before, _leaves = entered.pop()
        if not entered:  # the module may call itself
            returned = {id(result), *(map(id, result) if isinstance(result, tuple | list) else ())}
            changed.extend(key for key, x in given.items() if _contents(x) != before[key] and id(x) not in returned)

    with root.register_forward_pre_hook(enter, with_kwargs=True), root.register_forward_hook(leave):
        yield changed
