"""Finds a loader's Python files on the driver, without importing them, for the ranks to get."""

from __future__ import annotations

import ast
import contextlib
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

LoaderFunction = Callable[[int, int, int], Iterable[Any]]
"""Takes the rank, the world size and the epoch, each counted from 0 where it is an index."""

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
    if isinstance(loader, str):
        module, _, function = loader.strip().rpartition(":")
    else:
        inner = getattr(loader, "func", loader)  # Of a functools.partial.
        module, function = inner.__module__, getattr(inner, "__name__", type(inner).__name__)
    roots = [os.getcwd(), *sys.path]
    if module.endswith(".py") or "/" in module:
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
    return Sources(f"{module}:{function}", module, function, files, at_origin("."))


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
            waiting += (new := set(_imported(source)) - seen)
            seen |= new
    return files


def _files_of(root: Path, name: str) -> Iterator[Path]:
    if (file := root / f"{name}.py").is_file():
        yield file
    elif any((root / name).glob("*.py")):  # A folder of data may have a library's name.
        yield from filter(Path.is_file, (root / name).rglob("*.py"))  # Editors leave dead links.


def _imported(source: bytes) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ValueError):  # The rank's import will explain it.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]
