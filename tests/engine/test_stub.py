"""`_engine.pyi` describes the extension as it is built."""

import ast
from importlib import resources

from popxl import _engine

STUB = ast.parse(resources.files("popxl").joinpath("_engine.pyi").read_text())


def public(names):
    return {name for name in names if not name.startswith("_")}


def declared(scope):
    return public(
        node.target.id if isinstance(node, ast.AnnAssign) else getattr(node, "name", "_")
        for node in scope.body
    )


def test_the_stub_has_the_names_of_the_module_and_its_classes():
    assert declared(STUB) == public(vars(_engine))
    for node in STUB.body:
        if isinstance(node, ast.ClassDef):
            assert declared(node) == public(vars(getattr(_engine, node.name)))
