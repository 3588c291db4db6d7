"""Running a user's file, so that it finds its neighbours and they displace nothing that the export needs."""

import ast
import builtins
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib.machinery import FrozenImporter, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from tico.errors import InputError
from tico.support.user_code import is_library

_PRIVATE = "_to_export"
"""The package that holds the user's modules whose own names are taken."""


def source_text(path: Path) -> str:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        text = importlib.util.decode_source(source)
    except (SyntaxError, UnicodeError):
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path.name} is not UTF-8 text, so Python cannot read it. Save it as UTF-8.")
    return text


def _is_taken(name: str, folder: Path) -> bool:
    """Whether `folder` has a module of that name, while the name belongs to another module."""
    own = PathFinder.find_spec(name, [str(folder)])
    if own is None or own.origin is None:
        return False
    if name not in sys.modules:
        return name in sys.stdlib_module_names
    return os.path.realpath(getattr(sys.modules[name], "__file__", None) or "") != os.path.realpath(own.origin)


class ModelFile:
    def __init__(self, path: Path, text: str) -> None:
        self.path, self._code = path, ast.parse(text, str(path))
        imports = [node for node in ast.walk(self._code) if isinstance(node, ast.Import | ast.ImportFrom)]
        self._levels_up = max((getattr(node, "level", 0) for node in imports), default=0)
        imported = {
            name.partition(".")[0]
            for node in imports
            for name in ([node.module or ""] if isinstance(node, ast.ImportFrom) else [x.name for x in node.names])
        }
        self._root = next(p for p in path.parents if "." in p.name or not (p / "__init__.py").exists() or p == p.parent)
        packages = path.parent.relative_to(self._root).parts
        self._needs_package = self._levels_up > 0 or not imported.isdisjoint(packages[:1])

    @contextmanager
    def surroundings(self, folder: Path) -> Iterator[None]:
        """Set up the process as for `python model.py` without arguments, run in `folder`."""
        here = Path.cwd()
        first = list(dict.fromkeys(map(str, [self._root] if self._needs_package else [self.path.parent, self._root])))
        # As with `python -m`, the folder that it is run from counts too, if the file lies under it.
        last = map(str, [self.path.parent, self._root, *([here] if self.path.is_relative_to(here) else [])])
        sys.path[:] = [*first, *sys.path, *(place for place in dict.fromkeys(last) if place not in sys.path)]
        importlib.invalidate_caches()
        try:
            os.chdir(folder)
            with (
                patch.object(sys, "argv", [str(self.path)]),
                patch.object(builtins, "__import__", self._importer(builtins.__import__)),
                redirect_stdout(sys.stderr),  # stdout is for our results
            ):
                yield
        finally:
            os.chdir(here)
            for place in set(first) & set(sys.path):  # torch has more to import, so neighbours now come last
                sys.path.remove(place)

    def run(self) -> ModuleType:
        """Run the file as an import, so that a `__main__` block does not run."""
        for stale in [name for name in sys.modules if name.partition(".")[0] == _PRIVATE]:
            del sys.modules[stale]
        # A relative import may reach above the last __init__.py, and needs a package there.
        top = min(self._root, self.path.parents[: self._levels_up or 1][-1], key=lambda folder: len(folder.parts))
        parts = [*self.path.parent.relative_to(top).parts, self.path.stem.replace(".", "_")]
        private = sys.modules[_PRIVATE] = importlib.util.module_from_spec(ModuleSpec(_PRIVATE, None, is_package=True))
        private.__path__ = list(map(str, dict.fromkeys((top, self._root))))
        if top != self._root or self._levels_up >= len(parts) or _is_taken(parts[0], top):
            parts.insert(0, _PRIVATE)
        name = ".".join(parts)
        sys.modules.pop(name, None)
        if self._needs_package and len(parts) > 1:
            importlib.import_module(name.rpartition(".")[0])
            if name in sys.modules:  # its __init__.py has imported the file
                return sys.modules[name]
        spec = importlib.util.spec_from_file_location(name, self.path, loader=SourceFileLoader(name, str(self.path)))
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        exec(compile(self._code, self.path, "exec", dont_inherit=True), vars(module))
        return module

    def _is_users(self, file: str) -> bool:
        if not Path(file).is_relative_to(self._root) or is_library(file):
            return False
        return "site-packages" not in Path(file).relative_to(self._root).parts  # an environment may lie in the folder

    def _importer(self, usual: Any) -> Any:
        """Gives the user's files their own `tokenize.py` or `click.py`, and everyone else the installed one."""

        def importer(
            name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
        ) -> ModuleType:
            top, file = name.partition(".")[0], (globals or {}).get("__file__")
            if level or not isinstance(file, str) or not file.startswith(str(self._root)) or not self._is_users(file):
                return usual(name, globals, locals, fromlist, level)
            is_built_in = top in sys.builtin_module_names or FrozenImporter.find_spec(top)
            if is_built_in or Path(file) == self._root / f"{top}.py" or not _is_taken(top, self._root):
                return usual(name, globals, locals, fromlist, level)
            module = usual(f"{_PRIVATE}.{name}", globals, locals, fromlist, 0)
            return module if fromlist else sys.modules[f"{_PRIVATE}.{top}"]

        return importer
