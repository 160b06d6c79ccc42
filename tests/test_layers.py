"""The import graph. Deferred imports, those for type checking, and `import_module` all count."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    *("errors", "support", "data", "stats", "features", "node", "families", "ensemble", "model", "tuning", "report"),
    *("tracking", "export", "execution", "pipeline", "api", "estimators", "cli", "__main__"),
]
LIBRARY_PACKAGES = {"ray": {"execution", "tuning"}, "optuna": {"tuning"}, "mlflow": {"tracking"}}
MODULE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "autonode").rglob("*.py")
}


def find_imports(source):
    """Yield the imported names, and the modules whose names are string arguments or constants."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULE_PATHS else node.module for name in names)
        elif isinstance(node, ast.Constant) and node.value in MODULE_PATHS:
            yield node.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (argument.value for argument in node.args if isinstance(argument, ast.Constant))


@pytest.fixture(scope="module")
def imports():
    """Each module's imports. The top-level `__init__` is omitted: it holds the version, and lazy re-exports."""
    return {
        module: set(find_imports(path.read_text(encoding="utf-8"))) - {"autonode", module}
        for module, path in MODULE_PATHS.items()
        if module != "autonode"
    }


def get_package(module):
    return module.split(".")[1]


def test_deferred_and_dynamic_imports_are_found():
    source = 'def f():\n from autonode.model import storage\n import_module("ray")\nNAME = "autonode.cli"'
    assert set(find_imports(source)) == {"autonode.model.storage", "ray", "autonode.cli"}


def test_a_package_imports_only_from_itself_and_lower_layers(imports):
    edges = [(module, name) for module, names in imports.items() for name in names & MODULE_PATHS.keys()]
    assert [edge for edge in edges if LAYERS.index(get_package(edge[1])) > LAYERS.index(get_package(edge[0]))] == []


def test_no_modules_form_a_cycle(imports):
    assert set(TopologicalSorter(imports).static_order()) >= imports.keys()  # a cycle raises, and names its modules


@pytest.mark.parametrize("library", LIBRARY_PACKAGES)
def test_a_service_library_stays_in_its_packages(imports, library):
    importers = (module for module, names in imports.items() if any(name.split(".")[0] == library for name in names))
    assert set(map(get_package, importers)) == LIBRARY_PACKAGES[library]
