"""A user's model.py: running it, and finding its module and example inputs."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from tico.errors import InputError
from tico.export.capture import explain


def _users_code(run: Callable[[], Any], doing: str) -> Any:
    try:
        with redirect_stdout(sys.stderr):  # stdout is for our results
            return run()
    except SyntaxError as error:
        raise InputError(
            f"{doing}: {error.msg}\n  {error.filename}:{error.lineno}: {(error.text or '').strip()}"
        ) from error
    except (Exception, SystemExit) as error:
        raise explain(error, doing) from error


def _import(path: Path) -> ModuleType:
    """As Python imports a script's neighbour, so that the file finds its own, and a `__main__` block does not run."""
    root = next(parent for parent in path.parents if not (parent / "__init__.py").exists())
    name = ".".join([*path.parent.relative_to(root).parts, path.stem.replace(".", "_")])
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_to_export"
    sys.path[:0] = [str(folder) for folder in dict.fromkeys((path.parent, root))]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _users_code(
        lambda: exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module)), f"{path.name} failed"
    )
    return module


def _is_module_class(item: Any) -> bool:
    return isinstance(item, type) and issubclass(item, nn.Module)


def _choose(file: ModuleType, path: Path, name: str) -> Any:
    found = {key: item for key, item in vars(file).items() if isinstance(item, nn.Module) or _is_module_class(item)}
    own = {key: item for key, item in found.items() if isinstance(item, nn.Module) or item.__module__ == file.__name__}
    if name:
        if not callable(getattr(file, name, None)):
            raise InputError(f"{path.name} has no module {name!r}. It has: {', '.join(own) or 'none'}.")
        return getattr(file, name)
    if isinstance(found.get("model"), nn.Module):
        return found["model"]
    ready = [
        {key: item for key, item in among.items() if hasattr(item, "get_example_inputs")} for among in (own, found)
    ]
    choices = ready[0] or ready[1] or own
    if len(set(choices.values())) == 1:
        return next(iter(choices.values()))
    if choices:
        raise InputError(
            f"{path.name} has several modules: {', '.join(choices)}. Name one, as in {path.name}:{list(choices)[-1]}."
        )
    raise InputError(
        f"{path.name} has no nn.Module. Define a class with get_example_inputs(), or `model` and `example_inputs`."
    )


def _instance(chosen: Any, path: Path) -> nn.Module:
    if isinstance(chosen, nn.Module):
        return chosen
    try:
        inspect.signature(chosen).bind()
    except TypeError as error:
        raise InputError(
            f"{chosen.__name__} cannot be made without arguments ({error}). "
            f"Give them defaults, or add `model = {chosen.__name__}(...)` to {path.name}."
        ) from error
    module = _users_code(chosen, f"{chosen.__name__}() failed")
    if not isinstance(module, nn.Module):
        raise InputError(f"{chosen.__name__}() gives a {type(module).__name__}, not an nn.Module.")
    return module


def split_examples(examples: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """From the arguments, `(args, kwargs)`, a dict of keywords, or one tensor."""
    if isinstance(examples, Mapping):
        return (), dict(examples)
    if not isinstance(examples, tuple | list):
        return (examples,), {}
    if len(examples) == 2 and isinstance(examples[0], tuple | list) and isinstance(examples[1], Mapping):
        return tuple(examples[0]), dict(examples[1])
    return tuple(examples), {}


def load_model_file(name: str, *, needs_examples: bool) -> tuple[nn.Module, tuple[Any, ...], dict[str, Any]]:
    """The module, in eval mode, and its example arguments. `name` is model.py or model.py:NAME."""
    file_name, _, chosen = name.rpartition(":") if ".py:" in name else (name, "", "")
    path = Path(file_name).resolve()
    if not path.is_file():
        raise InputError(
            f"There is no file {file_name}. Name a model.py, a .pt2, hf:ORG/NAME, or a command from --help."
        )
    if path.suffix != ".py":
        raise InputError(
            f"{file_name} is neither a .py nor a .pt2. A checkpoint goes with its code: model.py --weights FILE."
        )
    torch.manual_seed(0)  # so that a model with random weights gives the same file every time
    file = _import(path)
    module = _instance(_choose(file, path, chosen), path)
    module.eval()
    examples = getattr(module, "get_example_inputs", None) or getattr(file, "example_inputs", None)
    examples = getattr(file, "get_example_inputs", None) if examples is None else examples
    if examples is None and needs_examples:
        raise InputError(
            f"{path.name} has no example inputs. Add get_example_inputs() to {type(module).__name__}, "
            "or pass --input NAME=1x3x224x224:float32 for each parameter of forward()."
        )
    examples = _users_code(examples, "get_example_inputs() failed") if callable(examples) else examples
    return module, *split_examples(() if examples is None else examples)
