"""Running `torch.export`, and saying in the user's terms why it failed."""

import dataclasses
import inspect
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stderr
from io import StringIO
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tico.errors import ExportError, InputError, TicoWarning
from tico.export.capture.dot_data import traced_data
from tico.export.capture.patches import patched_torch
from tico.export.capture.sources import exact_lines
from tico.ir.data import storage_key
from tico.support.arguments import as_call
from tico.support.user_code import cause_of, library_advice, package_at_fault, user_line

_DATA_DEPENDENT = (
    "its control flow or a shape depends on the values in a tensor, and an exported graph has one path and known shapes"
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
        return ExportError(f"{doing}: {_DATA_DEPENDENT}. Use torch.where or a mask instead.{where}")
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


def _refuse_strides_of_inputs(program: ExportedProgram, examples: Any) -> None:
    """A file's inputs are contiguous, and as_strided would tell the difference."""
    tensors = [leaf for leaf in pytree.tree_leaves(examples) if isinstance(leaf, torch.Tensor)]
    strided = any(not tensor.is_contiguous() or tensor.storage_offset() for tensor in tensors)
    if strided and any("as_strided" in str(node.target) for node in program.graph.nodes if node.op == "call_function"):
        raise ExportError(
            "The model uses as_strided, whose result depends on how an input lies in memory, and a file takes every "
            "input as contiguous. Pass examples that are contiguous clones."
        )


def _python_numbers(module: torch.nn.Module) -> dict[str, str]:
    """The attributes that a capture takes as constants."""
    attributes = ((f"{path}.{key}", item) for path, part in module.named_modules() for key, item in vars(part).items())
    return {name.lstrip("."): repr(item) for name, item in attributes if type(item) in (bool, int, float)}


def _positional_names(module: torch.nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def capture(
    module: torch.nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any = None,
    strict: bool = False,
) -> tuple[ExportedProgram, list[str]]:
    """The program, and the parameters of `forward` that can be given by position."""
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"Expected a torch.nn.Module, got {type(module).__name__}. Pass an instance of your model.")
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("torch.export cannot capture TorchScript. Pass the nn.Module that was scripted or traced.")
    if any(part.training for part in module.modules()):
        message = f"{type(module).__name__} is in training mode, and is exported so. For inference, call .eval() first."
        warnings.warn(message, TicoWarning, stacklevel=3)
    examples = as_call(args, kwargs)
    _register_dataclasses(examples)
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # it goes by identity, which copies lose
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *examples)
    numbers = _python_numbers(module)
    changed: list[str] = []

    def after_forward(_: object, __: object, result: Any) -> None:
        _register_dataclasses(result)
        changed.extend(name for name, now in _python_numbers(module).items() if numbers.get(name, now) != now)

    hook = None if strict else module.register_forward_hook(after_forward)
    try:
        with (
            quiet_torch(),
            exact_lines(),
            patched_torch(strict),
            nullcontext() if strict else traced_data(),
            torch.no_grad(),
        ):
            program = torch.export.export(
                module, *_plain_examples(examples), dynamic_shapes=dynamic_shapes, strict=strict
            )
    except Exception as error:
        scripted = any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())
        raise explain(error, f"torch.export cannot capture {type(module).__name__}", scripted=scripted) from error
    finally:
        if hook is not None:
            hook.remove()
    _refuse_strides_of_inputs(program, examples)
    if changed:
        message = f"forward() changes {', '.join(changed)}, and the file computes every call as the first."
        warnings.warn(f"{message} To carry a number from call to call, keep it in a buffer.", TicoWarning, stacklevel=3)
    return program, _positional_names(module)


def load_pt2(path: str) -> ExportedProgram:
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
