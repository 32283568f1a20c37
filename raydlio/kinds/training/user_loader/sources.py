"""Finds a loader's Python files on the driver, without importing them, for the ranks to get."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raydlio.config.origin import at_origin, input_file
from raydlio.errors import UsageError
from raydlio.units import MIB, format_bytes

LoaderFunction = Callable[..., Iterable[Any]]
"""Takes the rank, the world size and the epoch, each counted from 0 where it is an index, and then
the loader's arguments as keywords."""

_MOST_BYTES = 32 * MIB
_FORM = "Write MODULE:FUNCTION, such as my_loader:batches or src/my_loader.py:batches."


@dataclass(frozen=True)
class Sources:
    name: str
    module: str
    function: str
    files: dict[str, bytes]
    """File contents, by path below the module's folder. Empty for an installed module."""
    working_dir: str


def find_sources(loader: str | LoaderFunction) -> Sources:
    """The module, and each module or package beside it that these import."""
    module, function = _named(loader)
    roots = [os.getcwd(), *sys.path]
    if _is_path(module):
        if not (path := Path(input_file(module)).absolute()).is_file():
            raise UsageError(f"--loader: there is no file {module}", _FORM)
        module, roots = path.stem, [str(path.parent)]
    if isinstance(loader, str) and not (module and function.isidentifier()):
        raise UsageError(f"--loader is {loader[:80]!r}", _FORM)
    top = module.partition(".")[0]
    root = next((Path(each) for each in roots if any(_files_of(Path(each), top))), None)
    if module == "__main__" and (script := getattr(sys.modules[module], "__file__", None)):
        root, top = Path(script).absolute().parent, Path(script).stem
    installed = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    files = _with_imports(root, top) if root and str(root) not in installed else {}
    return Sources(loader_name(loader), module, function, files, at_origin("."))


def loader_name(loader: str | LoaderFunction) -> str:
    module, function = _named(loader)
    return f"{Path(module).stem if _is_path(module) else module}:{function}"


def named_on_command_line(loader: str | LoaderFunction) -> str | LoaderFunction:
    """For `--loader`. A function that an import cannot find stays as it is."""
    module, function = _named(loader)
    if not isinstance(loader, str):
        found = sys.modules.get(module)
        if module == "__main__" or getattr(found, function, None) is not loader:
            return loader
        path = getattr(found, "__file__", None) or ""
        module = path if Path(path).name == f"{module}.py" else module
    return f"{at_origin(module) if _is_path(module) else module}:{function}"


def _named(loader: str | LoaderFunction) -> tuple[str, str]:
    """The module or its file, and the function."""
    if isinstance(loader, str):
        module, _, function = loader.strip().rpartition(":")
        return module, function
    inner = getattr(loader, "func", loader)  # Of a functools.partial.
    return inner.__module__, getattr(inner, "__name__", type(inner).__name__)


def _is_path(module: str) -> bool:
    return module.endswith(".py") or "/" in module


def written_signature(sources: Sources) -> inspect.Signature | None:
    """That of a plain `def` in the module's file. Of any other function only an import can tell."""
    path = sources.module.replace(".", "/")
    source = sources.files.get(f"{path}.py") or sources.files.get(f"{path}/__init__.py", b"")
    with contextlib.suppress(SyntaxError, ValueError):
        tree, name = ast.parse(source), sources.function
        mentions = [n for n in ast.walk(tree) if _is_binding(n, name)]
        found = mentions[0] if len(mentions) == 1 else None
        if isinstance(found, ast.FunctionDef) and found in tree.body and not found.decorator_list:
            return inspect.Signature(list(_parameters(found.args)))
    return None


def _is_binding(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.alias):
        return (node.asname or node.name) in (name, "*")
    if isinstance(node, ast.Name):
        return node.id == name and isinstance(node.ctx, ast.Store)
    return isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name


def _parameters(written: ast.arguments) -> Iterator[inspect.Parameter]:
    """A default stands as None, whatever it is."""
    new = inspect.Parameter
    positional = [*written.posonlyargs, *written.args]
    for index, each in enumerate(positional):
        kind = new.POSITIONAL_OR_KEYWORD if each in written.args else new.POSITIONAL_ONLY
        has_default = index >= len(positional) - len(written.defaults)
        yield new(each.arg, kind, default=None if has_default else new.empty)
    if written.vararg:
        yield new(written.vararg.arg, new.VAR_POSITIONAL)
    for each, default in zip(written.kwonlyargs, written.kw_defaults, strict=True):
        yield new(each.arg, new.KEYWORD_ONLY, default=None if default else new.empty)
    if written.kwarg:
        yield new(written.kwarg.arg, new.VAR_KEYWORD)


def _with_imports(root: Path, top: str) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    waiting, seen, size_bytes = [top], {top, "raydlio"}, 0
    while waiting:
        for path in _files_of(root, waiting.pop()):
            if (size_bytes := size_bytes + path.stat().st_size) > _MOST_BYTES:
                raise UsageError(
                    f"the loader and its imports from {root} exceed {format_bytes(_MOST_BYTES)}",
                    "Install that code on every host, and run from another folder.",
                )
            files[str(path.relative_to(root))] = source = Path(input_file(path)).read_bytes()
            waiting += (new := _imported(source) - seen)
            seen |= new
    return files


def _files_of(root: Path, name: str) -> Iterator[Path]:
    if (file := root / f"{name}.py").is_file():
        yield file
    elif any((root / name).glob("*.py")):  # A folder of data may have a library's name.
        yield from filter(Path.is_file, (root / name).rglob("*.py"))  # Editors leave dead links.


@functools.lru_cache(maxsize=4096)  # Each trial of a sweep finds its sources.
def _imported(source: bytes) -> frozenset[str]:
    names: set[str] = set()
    with contextlib.suppress(SyntaxError, ValueError):  # The rank's import will explain it.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.add(node.module.partition(".")[0])
    return frozenset(names)
