"""Module paths in strings resolve. No import fails when one goes stale, and some fail silently."""

import ast
import pkgutil
import re
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

import raydlio

PACKAGE = Path(raydlio.__file__).parent
PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
ABSOLUTE = re.compile(r"(?<![\w./-])raydlio(?:\.[A-Za-z_]\w*)+(?::\w+)?(?![\w/-])")
RELATIVE_ENTRY_POINT = re.compile(r"[a-z_][\w.]*:[A-Z][a-z]\w*")
ENTRY_POINT_GROUPS = {
    f"raydlio.{group}" for group in ("formats", "storages", "kinds", "results", "ranks")
}


@pytest.fixture(scope="module")
def sources():
    """Each module's name, and its strings, calls and loops."""
    found = []
    for path in sorted(PACKAGE.rglob("*.py")):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        nodes = ast.walk(ast.parse(path.read_text()))
        kept = [node for node in nodes if isinstance(node, ast.Constant | ast.Call | ast.For)]
        found.append((".".join(parts), kept))
    return found


def strings(nodes):
    return [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]


def imported_arguments(nodes):
    calls = [node for node in nodes if isinstance(node, ast.Call) and len(node.args) == 1]
    return [call.args[0] for call in calls if ast.unparse(call.func).endswith("import_module")]


def resolves(path):
    try:
        pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    return True


def assert_resolved(found, at_least):
    """`at_least` notices a scan that has stopped finding anything."""
    assert len(found) >= at_least
    assert [(where, path) for where, path in found if not resolves(path)] == []


def test_paths_that_begin_with_the_package(sources):
    found = [
        (module, path)
        for module, nodes in sources
        for text in strings(nodes)
        for path in ABSOLUTE.findall(text)
        if path not in ENTRY_POINT_GROUPS
    ]
    assert_resolved(found, at_least=10)


def test_modules_that_are_named_in_strings_lie_on_a_lower_floor_too(sources):
    """import-linter sees only import statements."""
    layers = tomllib.loads(PYPROJECT.read_text())["tool"]["importlinter"]["contracts"][0]["layers"]
    depth = {name: number for number, each in enumerate(layers) for name in each.split(" | ")}
    upwards = {
        (module, path)
        for module, nodes in sources
        for text in strings(nodes)
        for path in ABSOLUTE.findall(text)
        if path not in ENTRY_POINT_GROUPS
        and depth.get(re.split("[.:]", path)[1], 99) < depth.get(module.split(".")[1], -1)
    }
    # A notebook asks the result itself how to show it.
    assert upwards == {("raydlio.results.base", "raydlio.output.notebook")}


def test_modules_that_are_imported_by_name_or_from_a_list(sources):
    found = []
    for module, nodes in sources:
        found += [(module, name) for name in strings(imported_arguments(nodes))]
        for loop in (node for node in nodes if isinstance(node, ast.For)):
            if ast.unparse(loop.target) in map(ast.unparse, imported_arguments(ast.walk(loop))):
                listed = strings(ast.walk(loop.iter))
                if isinstance(loop.iter, ast.Name):
                    listed = getattr(import_module(module), loop.iter.id, ())
                found += [(module, name) for name in listed]
    assert any(name.startswith("ray.") for _, name in found), "the preload list was not found"
    assert_resolved(found, at_least=10)


def test_registries_of_classes_beside_them(sources):
    found = [
        (module, text if text.startswith("raydlio.") else f"{module.rpartition('.')[0]}.{text}")
        for module, nodes in sources
        for text in strings(nodes)
        if RELATIVE_ENTRY_POINT.fullmatch(text)
    ]
    assert_resolved(found, at_least=10)


def test_the_lazy_names_of_the_package():
    assert_resolved([("raydlio", f"raydlio:{name}") for name in raydlio.__all__], at_least=30)


def test_paths_in_pyproject():
    text = PYPROJECT.read_text()
    assert tomllib.loads(text)["project"]["scripts"]["raydlio"] == "raydlio.cli.main:main"
    paths = [path for path in ABSOLUTE.findall(text) if path not in ENTRY_POINT_GROUPS]
    assert_resolved([("pyproject.toml", path) for path in paths], at_least=1)
