"""The model that the command line names, with its example inputs."""

import inspect
import os
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tico.errors import InputError, TicoWarning
from tico.export.capture.torch_export import load_pt2
from tico.loading.checkpoints import load_weights
from tico.loading.companions import add_companions
from tico.loading.hub import load_pretrained
from tico.loading.model_file import load_model_file
from tico.loading.specs import InputSpec, parse_dtype
from tico.support.files import start_of

_OF_EACH_TOKEN = ("input_ids", "attention_mask", "token_type_ids")


@dataclass
class Subject:
    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    program: ExportedProgram | None = None
    """It is set only for a .pt2, whose examples may be missing."""
    dynamic_shapes: Any = None
    defaults: dict[str, int] = field(default_factory=dict)
    """The keyword arguments that a call may leave out, each with the number that then fills it."""

    @property
    def can_run(self) -> bool:
        return self.program is None or self.program.example_inputs is not None


def _positional_names(subject: Subject) -> list[str]:
    """The names that `tt-export inspect` prints. The examples for `*rest` are rest_0, rest_1 and so on."""
    parameters = inspect.signature(subject.module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return names + [f"{rest}_{i}" for i in range(len(subject.args) - len(names))]


def with_inputs(subject: Subject, specs: Sequence[InputSpec], limit: int = 2) -> Subject:
    parameters = inspect.signature(subject.module.forward).parameters.values()
    named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    args, kinds, positional = list(subject.args), {p.kind for p in parameters}, _positional_names(subject)
    named += [name for name in positional if name not in named]
    for spec in specs:
        place = positional.index(spec.name) if spec.name in positional else len(args)
        old = args[place] if place < len(args) else subject.kwargs.get(spec.name)
        example = spec.example(getattr(old, "dtype", torch.float32), limit if spec.name.endswith("input_ids") else 2)
        if spec.name not in named and inspect.Parameter.VAR_POSITIONAL in kinds:
            args.append(example)
        elif spec.name not in named and inspect.Parameter.VAR_KEYWORD not in kinds:
            raise InputError(f"forward() has no parameter {spec.name!r}. It takes: {', '.join(named)}.")
        elif place < len(args):
            args[place] = example
        else:
            subject.kwargs[spec.name] = example
    subject.args = tuple(args)
    return subject


def _from_pt2(path: str) -> Subject:
    start_of(path)
    program = load_pt2(path)
    args, kwargs = program.example_inputs or ((), {})
    return Subject(program.module(), args, kwargs, program)


def _from_hub(
    name: str, specs: Sequence[InputSpec], weights: str | None, dtype: torch.dtype | None, is_for_generation: bool
) -> Subject:
    module, examples = load_pretrained(name, dtype)
    if weights:
        load_weights(module, weights)
    usual = set(examples)
    subject = with_inputs(Subject(module, (), examples), specs, getattr(module.config, "vocab_size", 2))
    given = {spec.name for spec in specs}
    if "input_ids" in usual and (sized := [key for key in _OF_EACH_TOKEN if key in given]):
        for other in usual.intersection(_OF_EACH_TOKEN) - given:
            examples[other] = InputSpec(other, tuple(examples[sized[0]].shape[:2]), torch.int64).example()
    if not is_for_generation:
        subject.defaults = add_companions(name, module, examples)
    return subject


def parse_weights_dtype(dtype: str | None) -> torch.dtype | None:
    wanted = parse_dtype(dtype) if dtype else None
    if wanted and not wanted.is_floating_point:
        raise InputError(f"--dtype is {dtype}, and weights are floats. Choose float32, bfloat16 or float16.")
    return wanted


def load_subject(
    name: str,
    inputs: Sequence[str] = (),
    weights: str | None = None,
    dtype: str | None = None,
    *,
    is_for_generation: bool = False,
) -> Subject:
    """`name` is model.py, model.py:NAME, model.pt2, hf:ORG/NAME or a Hugging Face folder."""
    specs, wanted = [InputSpec.parse(text) for text in inputs], parse_weights_dtype(dtype)
    if twice := [label for label, count in Counter(spec.name for spec in specs).items() if count > 1]:
        raise InputError(f"--input gives {', '.join(twice)} twice. Give each input once.")
    if weights == "":  # as an unset shell variable gives
        warnings.warn("--weights names no file, so the model keeps the weights it has.", TicoWarning, stacklevel=2)
    if name.lower().endswith(".pt2"):
        if specs or wanted:
            raise InputError(
                "A .pt2 has its shapes and dtypes fixed. Leave out --input and --dtype, or export the source."
            )
        subject = _from_pt2(name)
        if weights:
            load_weights(subject.module, weights)  # the program shares the module's tensors
        return subject
    if name.startswith("hf:") or os.path.isdir(name):
        return _from_hub(name.removeprefix("hf:"), specs, weights, wanted, is_for_generation)

    subject = with_inputs(Subject(*load_model_file(name, needs_examples=not specs)), specs)
    if weights:
        load_weights(subject.module, weights)
    if wanted:
        subject.module.to(wanted)
        subject.args, subject.kwargs = pytree.tree_map_only(
            torch.Tensor, lambda x: x.to(wanted) if x.is_floating_point() else x, (subject.args, subject.kwargs)
        )
    return subject
