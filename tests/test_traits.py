"""The source asks an op what it is, and never how its name is spelt."""

import ast
import re

import pytest

from popxl._ir.op_kind import _BY_NAME
from tests.test_public_surface import PACKAGES, parsed

NAME_OF_A_KIND = re.compile(r"(\b(op|site|call|query|producer|instruction)\.kind|\.(kind|definition)\.name)$")


def spellings(tree):
    """The comparisons of an op's name with text, and the string methods that pick one apart."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("startswith", "endswith"):
            sides = [node.func.value, *node.args]
        else:
            continue
        items = [item for side in sides for item in getattr(side, "elts", [side])]
        texts = [item.value for item in items if isinstance(getattr(item, "value", None), str)]
        is_part_of_a_name = any(text in name for text in texts for name in _BY_NAME)
        if is_part_of_a_name and any(NAME_OF_A_KIND.search(ast.unparse(side)) for side in sides):
            yield node.lineno, ast.unparse(node)


@pytest.mark.parametrize("package", PACKAGES)
def test_no_op_is_recognised_by_its_name(package):
    assert [(str(path), *found) for path, tree in parsed(package).items() for found in spellings(tree)] == []


@pytest.mark.parametrize(
    "code",
    [
        'op.kind == "matmul"',
        '"norm" in op.kind',
        'i.kind.name in ("host_load", "host_store")',
        'query.kind.endswith("_grad")',
    ],
)
def test_the_check_catches(code):
    assert list(spellings(ast.parse(code)))
