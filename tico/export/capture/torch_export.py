"""Running `torch.export`, and saying in the user's terms why it failed."""

import dataclasses
import inspect
import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from importlib import import_module
from io import StringIO
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tico.errors import ExportError, InputError, TicoWarning
from tico.export.capture.patches import patched_torch
from tico.export.capture.python_branches import with_control_flow
from tico.export.capture.sources import exact_lines
from tico.export.capture.strides import check_strides
from tico.export.quantized.eager import quantized_tensors
from tico.export.quantized.packed import unpacked
from tico.export.state.arguments import changed_containers
from tico.export.state.carrying import Carrier, drop_second_names, writes_to_constants
from tico.export.state.finding import State, find_state
from tico.ir.data import storage_key
from tico.support.arguments import Examples, as_call
from tico.support.memory import Memory, is_registered, restored
from tico.support.turns import one_at_a_time
from tico.support.user_code import cause_of, library_advice, package_at_fault, user_line

_DATA_DEPENDENT = "its control flow or a shape depends on the values in a tensor, which a trace cannot follow"
_CHANGED_ARGUMENT = (
    "forward() adds, removes or replaces items of its argument {}, and a session leaves that argument as it is. If the "
    "caller needs the change, return the new values, or write into the tensors with copy_()."
)
_FIXED = re.compile(r"You marked (.+?) as dynamic but your code specialized it to be a constant \((\d+)\)")


@contextmanager
def quiet_torch() -> Iterator[None]:
    """On a failure torch logs and prints whole graphs, which would bury the one error that we raise."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.filterwarnings("ignore", category=FutureWarning)
            warnings.filterwarnings("ignore", "The tensor attribute")  # we make it state, or refuse it
            yield
    finally:
        logging.disable(before)


def _too_wide(text: str) -> str:
    """torch lists every guard that a named Dim breaks, in its own notation. What helps is its suggestion."""
    names = text.partition("Constraints violated (")[2].partition(")")[0] or "a dimension"
    fixes = text.partition("Suggested fixes:")[2].partition("\n\n")[0].replace(", max=oo", "").rstrip()
    advice = "Mark it Dim.AUTO, and a session will refuse the other sizes"
    advice += f", or declare these sizes:{fixes}" if fixes else "."
    return f"the model does not work for every size that dynamic_shapes allows for {names}. {advice}"


def explain(error: BaseException, doing: str, *, scripted: bool = False) -> ExportError:
    """One error with the cause, and the last line of the user's own code that ran."""
    where = user_line(error)
    name = type(error).__name__
    if isinstance(error, ExportError):
        return ExportError(f"{doing}: {error}{where}")
    if "DataDependent" in name or "Unbacked" in name or "data-dependent" in str(error)[:300].lower():
        if package := package_at_fault(error):
            return ExportError(f"{doing}: {_DATA_DEPENDENT}.{where}\n{library_advice(package)}")
        if rewritten := with_control_flow(error):
            return ExportError(f"{doing}: {_DATA_DEPENDENT}.{where}\nWrite it like this:\n{rewritten}")
        advice = "Use torch.where, a mask or torch.cond, or state what holds, as in torch._check(x.shape[0] > 0)"
        return ExportError(f"{doing}: {_DATA_DEPENDENT}. {advice}.{where}")
    if fixed := _FIXED.findall(str(error)):
        sizes = " and ".join(f"{dimension} to {size}" for dimension, size in dict(fixed).items())
        return ExportError(
            f"{doing}: a dimension is marked as dynamic, but the model specialized {sizes}, as a weight's shape or a "
            f"number in a reshape does. Leave it static, or if the number is in your own code, compute it from the "
            f"input's shape.{where}"
        )
    if "Constraints violated" in str(error):
        return ExportError(f"{doing}: {_too_wide(str(error))}")
    cause = cause_of(error)
    if scripted:
        cause += "\nThe model has TorchScript in it, which torch.export may not follow. Export the original nn.Module."
    return ExportError(f"{doing}: {cause}{where}")


def _register_dataclasses(item: Any) -> None:
    """torch.export only takes the dataclasses that it has been told of."""
    for leaf in pytree.tree_leaves(item):
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            if type(leaf) not in pytree.SUPPORTED_NODES:
                torch.export.register_dataclass(type(leaf))
            _register_dataclasses([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])


def _plain_examples(examples: Any) -> Any:
    """Make the examples contiguous and unshared. Given one tensor twice, the capture would read only one input."""
    seen = set()

    def plain(tensor: torch.Tensor) -> torch.Tensor:
        storage = storage_key(tensor)[0]
        if storage in seen or not tensor.is_contiguous() or tensor.storage_offset() or tensor.is_inference():
            return tensor.detach().clone(memory_format=torch.contiguous_format)
        seen.add(storage)
        return tensor.detach()

    return pytree.tree_map_only(torch.Tensor, plain, examples)


def positional_names(module: torch.nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def require_values(module: torch.nn.Module) -> None:
    """Refuse a module whose weights have shapes and no values."""
    tensors = dict((*module.named_parameters(), *module.named_buffers()))
    if lazy := [name for name, tensor in tensors.items() if torch.nn.parameter.is_lazy(tensor)]:
        raise ExportError(f"{lazy[0]} belongs to a lazy module, and has no values yet. Call the model once first.")
    if tensors and all(tensor.is_meta for tensor in tensors.values()):
        raise ExportError(
            f"{type(module).__name__} is on the meta device, so its weights have no values. "
            "Load the weights first, as with load_state_dict(weights, assign=True)."
        )


@dataclasses.dataclass
class Method:
    """One thing to capture."""

    root: torch.nn.Module
    """The module, or a stand-in that has one of its methods as `forward`."""
    examples: Examples
    dynamic_shapes: Any = None
    changed_arguments: Sequence[str] = ()
    """The lists and dicts whose items it changes, once it has been traced."""


def _trace(carrier: Carrier, method: Method, strict: bool) -> ExportedProgram:
    root, shapes = method.root, method.dynamic_shapes
    if isinstance(shapes, torch.export.ShapesCollection):  # it goes by identity, which copies lose
        shapes = shapes.dynamic_shapes(root, *method.examples)
    changed: list[int | str] = []
    try:
        with quiet_torch(), exact_lines(), patched_torch(strict), torch.no_grad(), ExitStack() as hooks:
            if not strict:
                hooks.enter_context(quantized_tensors(root))
                hooks.enter_context(carrier.around(root))
                changed = hooks.enter_context(changed_containers(root))
                hooks.enter_context(root.register_forward_hook(lambda _, __, result: _register_dataclasses(result)))
            program = torch.export.export(root, *_plain_examples(method.examples), dynamic_shapes=shapes, strict=strict)
    except Exception as error:
        scripted = any(isinstance(part, torch.jit.ScriptModule) for part in root.modules())
        raise explain(error, f"torch.export cannot capture {type(root).__name__}", scripted=scripted) from error
    names: dict[int | str, str] = dict(enumerate(positional_names(root)))
    method.changed_arguments = [names.get(key, str(key)) for key in changed]
    return program


def _traces(
    module: torch.nn.Module, methods: Sequence[Method], states: Sequence[State] = (), strict: bool = False
) -> tuple[list[ExportedProgram], Carrier]:
    with unpacked(module) as is_quantized, restored(Memory(module)) as memory:
        for path, tensor in memory.tensors.items():
            if not is_registered(path) and not isinstance(tensor, torch.nn.Parameter):
                memory.keep_values(tensor)  # a trace swaps only buffers and parameters for fakes
        carrier = Carrier(module, states)
        return [_trace(carrier, method, strict and not is_quantized) for method in methods], carrier


@one_at_a_time
def capture_methods(module: torch.nn.Module, methods: Sequence[Method], strict: bool = False) -> list[ExportedProgram]:
    """A program for each method, in which all state is in buffers. The module is left as it was.

    Most modules change nothing but buffers in place, and one trace shows that. Any other is run to find its state.
    """
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"Expected a torch.nn.Module, got {type(module).__name__}. Pass an instance of your model.")
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("torch.export cannot capture TorchScript. Pass the nn.Module that was scripted or traced.")
    require_values(module)
    if any(part.training for part in module.modules()):
        message = f"{type(module).__name__} is in training mode, and is exported so. For inference, call .eval() first."
        warnings.warn(message, TicoWarning, stacklevel=6)
    _register_dataclasses([method.examples for method in methods])
    calls = [(method.root, method.examples) for method in methods]
    if strict:  # dynamo shows no changes and takes no hooks, so a module with state is traced without it
        states = find_state(module, calls)
        programs = _traces(module, methods, states, strict=not states)[0]
    else:
        programs, carrier = _traces(module, methods)
        if (carrier.saw_changes or any(map(writes_to_constants, programs))) and (states := find_state(module, calls)):
            programs = _traces(module, methods, states)[0]
    for program, method in zip(programs, methods):
        drop_second_names(program)
        check_strides(program, pytree.tree_leaves(method.examples), stacklevel=7)
        for name in method.changed_arguments:
            warnings.warn(_CHANGED_ARGUMENT.format(name), TicoWarning, stacklevel=6)
    return programs


def capture(
    module: torch.nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any = None,
    strict: bool = False,
) -> tuple[ExportedProgram, list[str]]:
    """The program, and the parameters of `forward` that can be given by position."""
    (program,) = capture_methods(module, [Method(module, as_call(args, kwargs), dynamic_shapes)], strict)
    return program, positional_names(module)


@one_at_a_time
def load_pt2(path: str) -> ExportedProgram:
    with suppress(ImportError):
        import_module("torch.ao.quantization.fx._decomposed")  # it registers the operators of PT2E's programs
    try:
        with open(path, "rb") as file, quiet_torch():
            return torch.export.load(file)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except Exception as error:
        raise InputError(
            f"{path} is not a program that torch {torch.__version__} can load ({type(error).__name__}). "
            "Write it with torch.export.save, from the same version of torch."
        ) from error
