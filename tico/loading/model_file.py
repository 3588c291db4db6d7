"""A user's model.py: running it, and finding its module and example inputs."""

import inspect
import os
import random
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from tico.errors import InputError, TicoError, TicoWarning
from tico.export.capture.torch_export import explain
from tico.loading.importing import ModelFile, source_text
from tico.runtime.inputs import from_numpy
from tico.support.arguments import split_examples

Loaded = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]


def _users_code(run: Callable[[], Any], doing: str) -> Any:
    try:
        return run()
    except SyntaxError as error:
        raise InputError(
            f"{doing}: {error.msg}\n  {error.filename}:{error.lineno}: {(error.text or '').strip()}"
        ) from error
    except SystemExit as error:
        raise InputError(
            f"{explain(error, doing)}\nIt is imported, without arguments. "
            'Move what parses arguments or exits under `if __name__ == "__main__":`.'
        ) from error
    except Exception as error:
        raise explain(error, doing) from error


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


def _unwrapped(module: nn.Module) -> nn.Module:
    """Take the module out of torch.compile and DataParallel, which only say how to run it."""
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("The model is a ScriptModule, which torch cannot export. Leave out torch.jit.script or trace.")
    is_parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner = module._modules.get("module" if is_parallel else "_orig_mod")
    return module if inner is None else _unwrapped(inner)


def _example_tensor(array: np.ndarray) -> torch.Tensor:
    """Convert an array. float64 becomes float32, since it is numpy's default and seldom meant."""
    tensor = from_numpy(array, "An example input")
    return tensor.float() if tensor.dtype is torch.float64 else tensor


def _load(source: ModelFile, folder: Path, chosen: str, needs_examples: bool) -> Loaded:
    path = source.path
    for seed in (torch.manual_seed, np.random.seed, random.seed):  # so that random weights give the same file
        seed(0)
    with source.surroundings(folder):
        file = _users_code(source.run, f"{path.name} failed")
        module = _unwrapped(_instance(_choose(file, path, chosen), path))
        _users_code(module.eval, f"{type(module).__name__}.eval() failed")
        examples = getattr(module, "get_example_inputs", None) or getattr(file, "example_inputs", None)
        examples = getattr(file, "get_example_inputs", None) if examples is None else examples
        if examples is None and needs_examples:
            raise InputError(
                f"{path.name} has no example inputs. Add get_example_inputs() to {type(module).__name__}, "
                "or pass --input NAME=1x3x224x224:float32 for each parameter of forward()."
            )
        examples = _users_code(examples, "get_example_inputs() failed") if callable(examples) else examples
    args, kwargs = pytree.tree_map_only(
        np.ndarray, _example_tensor, split_examples(() if examples is None else examples)
    )
    return module, args, kwargs


def _lies_beside(error: BaseException | None, path: Path) -> bool:
    """Whether the error is about a file that is not in the working folder, but in that of `path`."""
    if not isinstance(error, FileNotFoundError):
        return False
    missing = error.filename or str(error).rpartition(": ")[2].strip('"')  # safetensors has it in the text only
    return not os.path.exists(missing) and (path.parent / os.fsdecode(missing)).exists()


def split_name(name: str) -> tuple[str, str]:
    """The file, and what follows it in model.py:NAME."""
    file_name, _, chosen = (
        name.rpartition(":") if ".py:" in name.lower() and not os.path.isfile(name) else (name, "", "")
    )
    return file_name.rstrip(":"), chosen.strip()


def load_model_file(name: str, *, needs_examples: bool) -> Loaded:
    """The module, in eval mode, and its example arguments. `name` is model.py or model.py:NAME."""
    file_name, chosen = split_name(name)
    if not os.path.isfile(file_name):
        raise InputError(
            f"There is no file {file_name}. Name a model.py, a .pt2, hf:ORG/NAME, or a command from --help."
        )
    path = Path(file_name).resolve()
    if path.suffix.lower() != ".py":
        raise InputError(
            f"{file_name} is neither a .py nor a .pt2. A checkpoint goes with its code: model.py --weights FILE."
        )
    source = _users_code(partial(ModelFile, path, source_text(path)), f"{path.name} failed")
    try:
        return _load(source, Path.cwd(), chosen, needs_examples)
    except TicoError as error:
        if not _lies_beside(error.__cause__, path):
            raise
    warnings.warn(
        f"{path.name} opens a file that lies beside it, so it is run again from there.", TicoWarning, stacklevel=2
    )
    return _load(source, path.parent, chosen, needs_examples)
