"""Lists the public interface, a fact a line. `python -m tests.promises.interface` adds the new ones to the listing."""

import dataclasses
import enum
import inspect
import warnings
from pathlib import Path

import click
import torch

import tico
from tests.devices.models import Mlp, X, converted
from tests.generation import tiny
from tests.support import Function
from tico.devices.registry import DEVICES
from tico.ir.ops import BY_NAME
from tico.verification.report import Comparison, Divergence, Kernel, Layer, Report, Source
from tico_cli import main

LISTING = Path(__file__).with_name("interface.txt")
PUBLIC_PARTS = {
    "Builder": ("op", "constant", "cast", "reshape", "transpose", "add", "sub", "mul", "div"),
    "Value": ("shape", "dtype", "rank"),
    "DType": (),
}
"""The rest of these classes is private, as docs/api.md says."""
MADE_FOR_THE_USER = ("Session", "Pipeline", "Generation", "CircleModel", "Builder", "Value", "DType")
"""Their constructors are private."""


def signature(function):
    whole = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in whole.parameters.values()]
    return str(whole.replace(parameters=bare, return_annotation=whole.empty))


def members(name, kind):
    own = {key for base in kind.__mro__ if base.__module__.startswith("tico") for key in vars(base)}
    if dataclasses.is_dataclass(kind):
        own |= {field.name for field in dataclasses.fields(kind)}
    special = {"__call__", "__enter__", "__exit__", "__iter__", "__next__", "__bool__"}
    for key in PUBLIC_PARTS.get(kind.__name__, {key for key in own if key[0] != "_" or key in special}):
        if key in own:
            member = getattr(kind, key, None)
            yield f"{name}.{key}{signature(member) if inspect.isfunction(member) else ''}"
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{key}" for key in kind.__members__)


def named(name, item):
    if inspect.isfunction(item):
        yield name + signature(item)
    elif inspect.isclass(item):
        bases = [base.__name__ for base in item.__mro__[1:] if base.__name__ in (*tico.__all__, "PassBase", "Warning")]
        is_made = dataclasses.is_dataclass(item) and item.__name__ not in MADE_FOR_THE_USER
        yield f"{name}{signature(item) if is_made else ''}: class{''.join(f', a {base}' for base in bases)}"
        yield from members(name, item)
    else:
        yield name


def python_facts():
    for module in (tico, tico.passes, tico.extend, tico.testing):
        for key in module.__all__:
            yield from named(f"{module.__name__}.{key}", getattr(module, key))
    yield from members("tico.passes.registry", type(tico.passes.registry))
    yield from (f"tico.passes.registry[{key!r}]" for key in tico.passes.registry)
    yield from (f"tico.extend.ops.{key}" for key in BY_NAME)
    yield from (f"tico.load: device={device!r}" for device in DEVICES)
    for kind in (Report, Comparison, Divergence, Kernel, Layer, Source):
        yield from members(f"tico.verify: {kind.__name__}", kind)
    with tico.load(model := tiny.exported("gpt2")[1], "cpu") as session, tico.pipeline(model, "cpu") as pipeline:
        for item in (session, pipeline, tico.generate(session, "a")):
            yield from (f"tico.{type(item).__name__}.{key}" for key in vars(item) if key[0] != "_")


def report_keys(label, model, device, **options):
    with warnings.catch_warnings(record=True), tico.load(model, device, **options) as session:
        report = session.report()
    yield from (f"report, {label}: {key}" for key in report)
    yield from (f"report, {label}: host_ops[].{key}" for operator in report["host_ops"] for key in operator)


def report_facts():
    """`launches` needs the real ttnn, and tests/cli pins it."""
    mlp, on_host = converted(Mlp(), X.repeat(2, 1)), converted(Function(lambda a: a + 2**40), torch.tensor([1]))
    yield from report_keys("cpu", mlp, "cpu")
    yield from report_keys("ttnn devices", on_host, "emulator")
    for parallel in ("data", "tensor"):
        yield from report_keys(f"{parallel} mesh", mlp, "emulator", mesh=(1, 2), parallel=parallel)


def command_facts(name, command):
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    yield " ".join([name, *(p.name.upper() + "?" * (not p.required) + "..." * (p.nargs < 0) for p in arguments)])
    for option in (p for p in command.params if isinstance(p, click.Option)):
        traits = ["flag" if option.is_flag else "number" if option.type in (click.INT, click.FLOAT) else "text"]
        traits += ["required"] * option.required + ["repeatable"] * option.multiple
        if isinstance(option.default, str | int | float) and option.default is not False:
            traits.append(f"default {option.default}")
        yield from (f"{name} {flag}: {', '.join(traits)}" for flag in (*option.opts, *option.secondary_opts))
        yield from (f"{name} {option.opts[-1]} {choice}" for choice in getattr(option.type, "choices", ()))
    for word, inner in getattr(command, "commands", {}).items():
        yield from command_facts(f"{name} {word}", inner)


def facts():
    return {*python_facts(), *report_facts(), *command_facts("tt-export", main)}


def listed():
    return set(LISTING.read_text().splitlines())


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for line in sorted(listed() | facts())))
