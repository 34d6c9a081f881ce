"""The packages that are built on popxl use only what docs/guide/editing.md calls its public API."""

import ast
import functools
import importlib
import types
from pathlib import Path

import pytest

import popxl

SOURCE = Path(__file__).parents[2] / "src"
CLIENTS = ["popart", "popdist", "popxl_addons", "popxl/importers"]

_MODULES = """dtypes durable editing errors extending fp8_utils ops ops.collectives ops.utils ops.var_updates
random_seed session streams tensor transforms utils"""
PUBLIC = {"popxl", *(f"popxl.{name}" for name in _MODULES.split())}

# The importers load while `popxl` does, so they take its names from the modules that define them.
HOMES = {"popxl.context", "popxl.custom", "popxl.graph", "popxl.ir"}


def is_core(module):
    return module.partition(".")[0] == "popxl" and not module.startswith("popxl.importers")


def is_public(module, name):
    value = getattr(module, name, None)
    if isinstance(value, types.ModuleType):
        return value.__name__ in PUBLIC
    if name == "__version__":
        return module is popxl
    if module.__name__ in HOMES:
        return value is not None and getattr(popxl, name, None) is value
    return module.__name__ in PUBLIC and name in getattr(module, "__all__", [name]) and name[0] != "_"


def members(trees):
    """The names that classes define, or that are assigned as attributes of `self`."""
    found = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            found.update([node.attr] if ast.unparse(node.value) == "self" else [])
        for statement in node.body if isinstance(node, ast.ClassDef) else ():
            targets = getattr(statement, "targets", [getattr(statement, "target", statement)])
            found.update(getattr(target, "id", getattr(target, "name", "")) for target in targets)
    return found


def parsed(folder):
    return {path: ast.parse(path.read_text()) for path in sorted((SOURCE / folder).rglob("*.py"))}


@functools.cache
def private_members():
    """Those of the objects that a client can get hold of."""
    handed_out = ("", "tensor", "session", "ops", "transforms", "autodiff")
    trees = [
        tree
        for path, tree in parsed("popxl").items()
        if path.parent.name.removeprefix("popxl") in handed_out and "importers" not in path.parts
    ]
    hidden = {name for name in members(trees) if name.startswith("_") and not name.endswith("__")}
    return hidden | {"definition", "sites", "_pb_ir", "_pb_session", "_pb_tensor"}


def trespasses(tree, own_members):
    modules = {}

    def module_of(node):
        if isinstance(node, ast.Attribute):
            value = getattr(module_of(node.value), node.attr, None)
            return value if isinstance(value, types.ModuleType) and is_core(value.__name__) else None
        return modules.get(node.id) if isinstance(node, ast.Name) else None

    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in (alias for alias in node.names if is_core(alias.name)):
                modules[alias.asname or "popxl"] = (
                    importlib.import_module(alias.name) if alias.asname else popxl
                )
                if alias.name not in PUBLIC:
                    yield node.lineno, alias.name
        elif isinstance(node, ast.ImportFrom) and is_core(node.module or ""):
            module = importlib.import_module(node.module)
            for alias in node.names:
                if isinstance(value := getattr(module, alias.name, None), types.ModuleType):
                    modules[alias.asname or alias.name] = value
                if not is_public(module, alias.name):
                    yield node.lineno, f"{node.module}.{alias.name}"
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Attribute)):
        module = module_of(node.value)
        if not is_public(module, node.attr) if module else node.attr in private_members() - own_members:
            yield node.lineno, ast.unparse(node)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_uses_only_public_names(client):
    trees = parsed(client)
    own = members(trees.values())
    assert trees
    assert not [
        f"{path}:{line}: {name}" for path, tree in trees.items() for line, name in trespasses(tree, own)
    ]


@pytest.mark.parametrize(
    "code",
    [
        "from popxl.source import user_line",
        "from popxl.graph import recording",
        "from popxl import compat",
        "from popxl.distributed import job",
        "import popxl.compiler",
        "import popxl; popxl.context.changed_context",
        "from popxl import ops as o; o.checks",
        "from popxl.utils import as_array",
        "graph._inputs",
        "self._executable",
        "op.definition",
    ],
)
def test_the_check_catches(code):
    assert list(trespasses(ast.parse(code), set()))
