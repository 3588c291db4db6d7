"""Dynamic dimensions as people type them: `--dynamic input_ids:0,1`."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ShapesCollection
from torch.utils import _pytree as pytree

from tico.errors import InputError
from tico.loading.companions import leader_of
from tico.loading.specs import split_numbers
from tico.loading.subject import Subject


def _named_tensors(module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Tensor]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"args_{i}" for i in range(len(args))]
    return {name: x for name, x in (dict(zip(names, args)) | kwargs).items() if isinstance(x, Tensor)}


def _parse(text: str, tensors: dict[str, Tensor]) -> tuple[str, list[int]]:
    name, _, listed = (part.strip() for part in text.replace("=", ":").partition(":"))
    if name not in tensors:
        raise InputError(f"--dynamic names {name!r}, and the model's tensor arguments are: {', '.join(tensors)}.")
    rank = tensors[name].ndim
    try:
        return name, [range(rank)[int(axis)] for axis in split_numbers(listed) or [""]]
    except (ValueError, IndexError):
        raise InputError(f"Cannot read --dynamic {text!r}. List dimensions below {rank}, as in {name}:0.") from None


def _ties(tensors: dict[str, Tensor]) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Each input that describes another, with that other and the axes of it that it has."""
    for name, tensor in tensors.items():
        if known := leader_of(name, tensors):
            choices = [known]
        else:
            others = [other for other in tensors if name.endswith("mask") and not other.endswith("mask")]
            choices = [(other, tuple(range(tensor.ndim))) for other in others if tensors[other].ndim >= tensor.ndim]
        fitting = [
            (other, axes)
            for other, axes in choices
            if [tensors[other].shape[axis] for axis in axes] == list(tensor.shape[: len(axes)])
        ]
        if len(fitting) == 1:
            yield name, *fitting[0]


def _share_symbols(subject: Subject, tensors: dict[str, Tensor]) -> None:
    """Tell the capture that a mask is as large as what it masks.

    One named `Dim` for both would say so too, but torch then refuses a model that assumes anything about the size.
    """
    ties = list(_ties(tensors))

    def before_forward(module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        given = _named_tensors(module, args, kwargs)
        for name, leader, axes in ties:
            for size, axis in zip(given[name].shape if name in given else (), axes):
                if isinstance(size, torch.SymInt) and isinstance(given[leader].shape[axis], torch.SymInt):
                    torch._check(size == given[leader].shape[axis])

    if ties:
        subject.module.register_forward_pre_hook(before_forward, with_kwargs=True)


def make_dynamic(subject: Subject, texts: Sequence[str]) -> None:
    """The same dimension of the other inputs follows where it has the same size, as a mask follows its tokens."""
    if not texts:
        return
    if subject.program is not None:
        raise InputError("A .pt2 has its dynamic dimensions fixed. Leave out --dynamic, or export the source.")
    tensors = _named_tensors(subject.module, subject.args, subject.kwargs)
    asked = {(name, axis) for name, axes in (_parse(text, tensors) for text in texts) for axis in axes}
    sizes = {(axis, tensors[name].shape[axis]) for name, axis in asked}
    followers = {
        (name, own)
        for name, leader, axes in _ties(tensors)
        for own, axis in enumerate(axes)
        if (axis, tensors[leader].shape[axis]) in sizes
    }
    names, shapes = {id(tensor): name for name, tensor in tensors.items()}, ShapesCollection()

    def marked(tensor: Tensor) -> Tensor:
        name = names.get(id(tensor))
        dims: dict[int, Any] = {
            axis: Dim.DYNAMIC if (name, axis) in asked else Dim.AUTO
            for axis, size in enumerate(tensor.shape)
            if (axis, size) in sizes or (name, axis) in followers
        }
        # torch.export takes a size of 1 as fixed, so such an example is doubled.
        grown = tensor.expand([max(size, 2) if axis in dims else size for axis, size in enumerate(tensor.shape)])
        grown = grown.clone(memory_format=torch.contiguous_format)
        shapes[grown] = dims
        return grown

    subject.args, subject.kwargs = pytree.tree_map_only(torch.Tensor, marked, (subject.args, subject.kwargs))
    subject.dynamic_shapes = shapes
    _share_symbols(subject, tensors)
