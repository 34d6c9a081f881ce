"""Each folder keeps its private members to itself, and clients of popxl use only its public names."""

import ast
import functools
import importlib
import types
from pathlib import Path

import pytest

import popxl
from popxl._base.public import PUBLIC_MODULES, public_names

ROOT = Path(__file__).parents[1]
PACKAGES = ["popxl", "popxl_addons", "popart", "poptorch", "popdist"]
CLIENTS = [*PACKAGES[1:], "popxl/importers"]
# Public by their spelling, but only popxl's own folders may rely on them.
CORE_MEMBERS = {"bindings", "definition", "sites", "_pb_ir", "_pb_session", "_pb_tensor"}
# PyTorch's own, which have no public form. Some class of ours has a member of each name too.
PYTORCH_MEMBERS = {"_base", "_buffers", "_ops", "_parameters", "_root"}
# PopTorch's options have these under Graphcore's own spelling.
POPTORCH_MEMBERS = {
    "_Popart",
    "_popart",
    "_freeze",
    "_execution_strategy",
    "_module_namescope_enabled",
    "_relax_optimizer_checks",
}


def is_core(module):
    return module.partition(".")[0] == "popxl" and not module.startswith("popxl.importers")


def is_public(module, name):
    value = getattr(module, name, None)
    if isinstance(value, types.ModuleType):
        return value.__name__ in PUBLIC_MODULES
    if name == "__version__":
        return module is popxl
    return module.__name__ in PUBLIC_MODULES and name in public_names(module)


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


@functools.cache
def parsed(folder):
    return {
        path.relative_to(ROOT): ast.parse(path.read_text()) for path in sorted((ROOT / folder).rglob("*.py"))
    }


def folder_of(path):
    """`_ir` is one layer with its subfolders."""
    return Path("popxl/_ir") if "_ir" in path.parts else path.parent


def foreign_private_members(trees):
    """The uses of an underscored member that some folder defines, but not the one that uses it."""
    defined = {}
    for path, tree in trees.items():
        defined.setdefault(folder_of(path), set()).update(members([tree]))
    ours = {name for names in defined.values() for name in names if name[:1] == "_" and name[-2:] != "__"}
    for path, tree in trees.items():
        foreign = (
            ours
            - defined[folder_of(path)]
            - (PYTORCH_MEMBERS if {"torch", "poptorch"} & set(path.parts) else set())
        )
        foreign -= POPTORCH_MEMBERS if path.parts[0] == "poptorch" else set()
        for node in ast.walk(tree):
            is_foreign = isinstance(node, ast.Attribute) and node.attr in foreign
            if is_foreign and ast.unparse(node.value) not in ("self", "super()"):  # a subclass may
                yield f"{path}:{node.lineno}: {ast.unparse(node)}"


def test_private_members_stay_in_their_folder():
    trees = {path: tree for package in PACKAGES for path, tree in parsed(package).items()}
    assert list(foreign_private_members(trees)) == []
    trees[Path("popxl/ops/new.py")] = ast.parse("graph._inputs")
    assert list(foreign_private_members(trees)) == ["popxl/ops/new.py:1: graph._inputs"]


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
                if alias.name not in PUBLIC_MODULES:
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
        if not is_public(module, node.attr) if module else node.attr in CORE_MEMBERS - own_members:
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
        "from popxl._base.source import user_line",
        "from popxl.graph import draft_graph",
        "from popxl import _compat",
        "from popxl.distributed import job",
        "import popxl.compiler.lower",
        "import popxl; popxl.context.changed_context",
        "from popxl import ops as o; o.binding",
        "from popxl.utils import as_array",
        "op.definition",
    ],
)
def test_the_check_catches(code):
    assert list(trespasses(ast.parse(code), set()))
