"""A Program as a script and its weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import torch

from tico._version import __version__
from tico.devices.ttnn.chips.chip import L1_SMALL_BYTES
from tico.devices.ttnn.execution.transfers import exact_range, to_device
from tico.ir import Entry, ops
from tico.program.calls import FUNCTIONS
from tico.program.listing import format_source
from tico.program.sharding import memory_config_of
from tico.program.specs import Spec, TtnnObject
from tico.program.steps import (
    Branch,
    Call,
    DeviceTensor,
    Download,
    HostStep,
    HostTensor,
    Loop,
    Program,
    Release,
    Step,
    Tensor,
    Upload,
    Yield,
    map_tensors,
)
from tico.standalone.source import INDENT, block, call_lines, comment, filled

SCRIPT, WEIGHTS = "ttnn_model.py", "ttnn_weights.pt"


def form_of(spec: Spec) -> tuple[Any, ...]:
    return spec.dtype, spec.layout, memory_config_of(spec)


def _torch_dtype(tensor: HostTensor) -> TtnnObject:
    return TtnnObject(f"torch.{tensor.dtype}")


class Script:
    """`text` and `saved`, the content of the weights file, for a Program without fallbacks."""

    def __init__(self, program: Program, entry: Entry, arch: str, ttnn_version: str) -> None:
        self.saved: dict[str, torch.Tensor] = {}
        self._forms: dict[str, tuple[Any, ...]] = {}
        self._configs: dict[str, str] = {}
        self._counts: Counter[str] = Counter()
        self._names: dict[Tensor, str] = {x: f"x{place}" for place, x in enumerate(program.inputs)}
        self._numbers = count()
        self._recipes = {weight.tensor: weight.make for each in program.programs() for weight in each.weights}
        self._yielding_to: list[str] = []
        for state in program.states:
            self._names[state.tensor] = self._keep(f"{state.name}/state", state.initial(), state.tensor.spec)
        body = [*self._assumptions(program), *self._steps(program.steps), "", *self._ending(program, entry)]
        self.text = filled(
            "script.py.txt",
            version=__version__,
            ttnn_version=ttnn_version,
            arch=arch,
            script_file=SCRIPT,
            weights_file=WEIGHTS,
            l1_small_size=L1_SMALL_BYTES,
            inputs=block((f"{(x.name, x.shape, _torch_dtype(x))!r}," for x in program.inputs), 1),
            defaults={entry.graph.inputs[place].name: fill for place, fill in entry.defaults.items()},
            weights=block((f"{name!r}: {form!r}," for name, form in self._forms.items()), 1),
            configs=block(self._config_lines(), 0),
            parameters=", ".join(["self", *(self._names[x] for x in program.inputs)]),
            body=block(body, 2),
        )

    def _assumptions(self, program: Program) -> Iterator[str]:
        """A session has another Program for other inputs, and a script has not."""
        for place, size in program.guard.multiples.items():
            complaint = f"{program.inputs[place].name} has to be a multiple of {size}."
            yield from (f"if (x{place} % {size}).any():", f"{INDENT}raise ValueError({complaint!r})")

    def _numbered(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] - 1}"

    def _keep(self, key: str, data: torch.Tensor, spec: Spec) -> str:
        # A copy, or torch would save the whole storage of a view.
        self.saved[key] = to_device(data, spec, f"The constant {key!r}").clone()
        self._forms[key] = form_of(spec)
        return f"w[{key!r}]"

    def _name(self, tensor: Tensor, module: str = "") -> TtnnObject:
        """A weight is named after the module that first uses it."""
        if tensor in self._names:
            return TtnnObject(self._names[tensor])
        if isinstance(tensor, DeviceTensor) and tensor in self._recipes:
            name = self._keep(self._numbered(f"{module}/"), self._recipes[tensor](), tensor.spec)
        elif isinstance(tensor, HostTensor) and tensor.constant is not None:
            self.saved[key := self._numbered("host constant ")] = tensor.constant().clone()
            name = f"self.saved[{key!r}].clone()"
        else:
            name = f"{'t' if isinstance(tensor, DeviceTensor) else 'y'}{next(self._numbers)}"
        return TtnnObject(self._names.setdefault(tensor, name))

    def _steps(self, steps: list[Step]) -> Iterator[str]:
        heading = ""
        for step in steps:
            if isinstance(step, Call) and step.source:
                parts = (step.source.module, format_source(step.source), step.source.text)
                if (title := "  ".join(filter(None, parts))) not in (heading, ""):
                    heading = title
                    yield from ("", comment(title))
            yield from self._step(step)

    def _step(self, step: Step) -> list[str]:
        module = step.source.module if step.source else ""
        for operand in step.operands:
            self._name(operand, module)
        if isinstance(step, Release):
            name = self._name(step.tensor)
            return [f"ttnn.deallocate({name})" if step.force else f"del {name}"]
        if isinstance(step, Branch | Loop):
            return self._control(step)
        if isinstance(step, HostStep):
            x, given = map(self._name, step.operands)
            if step.node.op is ops.CHECK:
                return [f"if not {given}:", f"{INDENT}raise ValueError({step.node.attrs['complaint']!r})"]
            return [
                f"{self._listed(step.results)} = {x}[tuple(slice(n if n >= 0 else None) for n in {given}.tolist())]"
            ]
        if isinstance(step, Yield):
            return [f"{self._yielding_to[-1]} = {self._listed(step.operands)}"]
        function, args, kwargs = self._action(step)
        results = ", ".join(self._name(result).path for result in step.results)
        return call_lines(f"{results} = {function}", args, kwargs, 2)

    def _listed(self, tensors: Sequence[Tensor]) -> str:
        return ", ".join(self._name(x).path for x in tensors)

    def _nested(self, program: Program, arguments: Sequence[Tensor]) -> list[str]:
        on_host, on_device = ([x for x in arguments if isinstance(x, kind)] for kind in (HostTensor, DeviceTensor))
        pairs: Iterable[tuple[Any, Any]] = zip(
            (*program.inputs, *program.arguments), (*on_host, *on_device), strict=True
        )
        self._names |= {inner: self._name(outer).path for inner, outer in pairs}
        return [line and INDENT + line for line in self._steps(program.steps)]

    def _control(self, step: Branch | Loop) -> list[str]:
        self._yielding_to.append(results := self._listed(step.results))
        if isinstance(step, Branch):
            then, otherwise = (self._nested(program, step.arguments) for program in step.programs.values())
            lines = [f"if {self._name(step.predicate)}:", *then, "else:", *otherwise]
        else:
            count = len(step.results)
            operands = [*step.results, *step.arguments[count:]]
            lines = [f"{results} = {self._listed(step.arguments[:count])}", "while True:"]
            lines += self._nested(step.condition, operands)
            lines += [f"{INDENT}if not {self._name(step.condition.outputs[0])}:", f"{INDENT * 2}break"]
            lines += self._nested(step.body, operands)
        self._yielding_to.pop()
        return lines

    def _action(self, step: Step) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
        if isinstance(step, Upload):
            spec, bounds = step.result.spec, _bounds(step)
            given = TtnnObject(step.expression(self._name(step.host).path)), spec.shape, *form_of(spec)
            return "self.upload", given, {"bounds": bounds} if bounds else {}
        if isinstance(step, Download):
            return "self.download", (self._name(step.tensor), step.result.shape, _torch_dtype(step.result)), {}
        assert isinstance(step, Call)
        shared = {keyword: self._shared(keyword, item) for keyword, item in step.kwargs.items()}
        args, kwargs = map_tensors((step.args, shared), self._name)
        if FUNCTIONS[step.function].prepares:
            return "self.preparing", (self._numbered("conv"), TtnnObject(step.function), *args), kwargs
        return step.function, args, kwargs

    def _shared(self, keyword: str, item: Any) -> Any:
        """A config stands once, at the top, where it can be tuned for all its calls."""
        if not isinstance(item, TtnnObject) or not item.kwargs or "device" in repr(item):
            return item
        text = "\n".join(call_lines(item.path, item.args or (), dict(item.kwargs), 6))
        if text not in self._configs:
            self._configs[text] = self._numbered(f"{keyword.upper()}_")
        return TtnnObject(self._configs[text])

    def _config_lines(self) -> list[str]:
        return [f"{name} = {text}" for text, name in self._configs.items()]

    def _ending(self, program: Program, entry: Entry) -> Iterator[str]:
        # An output that is an input as it came is copied before the inputs are written.
        outputs = [f"{self._name(y)}{'.clone()' * (y in program.inputs)}" for y in program.outputs]
        yield "outputs = {"
        yield from (f"{INDENT}{name!r}: {y}," for name, y in zip(entry.output_names, outputs))
        yield "}"
        for written, place in entry.written_inputs.items():
            yield f"x{written}.copy_(outputs[{entry.output_names[place]!r}])"
        yield "return outputs"


def _bounds(step: Upload) -> tuple[int, int] | None:
    """What a session checks on this upload."""
    spec, dtype = step.result.spec, getattr(torch, step.host.dtype)
    if dtype is torch.bool or step.cast or (dtype.is_floating_point and spec.dtype.is_float):
        return None
    lowest, highest = exact_range(spec)
    low, high = step.bounds or (lowest, highest)
    return max(low, lowest), min(high, highest)
