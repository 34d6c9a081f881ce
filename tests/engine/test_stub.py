"""`_popxl_engine.pyi` describes the extension as it is built."""

import ast
from pathlib import Path

import _popxl_engine

STUB = ast.parse((Path(__file__).parents[2] / "csrc" / "_popxl_engine.pyi").read_text())


def public(names):
    return {name for name in names if not name.startswith("_")}


def declared(scope):
    return public(
        node.target.id if isinstance(node, ast.AnnAssign) else getattr(node, "name", "_")
        for node in scope.body
    )


def test_the_stub_has_the_names_of_the_module_and_its_classes():
    assert declared(STUB) == public(vars(_popxl_engine))
    for node in STUB.body:
        if isinstance(node, ast.ClassDef):
            assert declared(node) == public(vars(getattr(_popxl_engine, node.name)))
