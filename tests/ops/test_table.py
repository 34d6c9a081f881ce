"""Runs every check on every row. `table.py` explains how to add a row."""

import inspect
import re

import pytest

from popxl import ops
from tests.ops.checks import bfloat16, checks_for
from tests.ops.table import all_cases

ROWS = list(all_cases())
NOT_ON_FLOATS = "bit|shift|seed|pow2scale|replication_index"
# To save time, only each op's first row that can is run in bfloat16.
IN_BFLOAT16 = {case.op: case for _, case in reversed(ROWS) if bfloat16 in checks_for(case)}


@pytest.mark.parametrize(
    ("case", "check"),
    [
        pytest.param(case, check, id=f"{family}-{case}-{check.__name__}")
        for family, case in ROWS
        for check in checks_for(case)
        if check is not bfloat16 or IN_BFLOAT16[case.op] is case
    ],
)
def test_op(case, check):
    check(case)


@pytest.mark.parametrize(
    "module", [ops, ops.var_updates, ops.collectives], ids=lambda module: module.__name__
)
def test_every_public_op_has_a_row(module):
    covered = {op for _, case in ROWS for op in (case.op, case.in_place, case.view, *case.covers)}
    public = {name: op for name, op in inspect.getmembers(module, inspect.isfunction) if name[0] != "_"}
    missing = [name for name, op in public.items() if op not in covered]
    assert not missing, f"add a row to tests/ops/cases for {', '.join(missing)}"


def test_every_op_on_floats_has_rows_in_float32_and_both_16_bit_floats():
    tried = {}
    for _, case in ROWS:
        for op in filter(None, (case.op, case.in_place, case.view, *case.covers)):
            tried.setdefault(op, set()).update(case.dtypes, ["bfloat16"] * (case.op in IN_BFLOAT16))
    floats = {"float32", "float16", "bfloat16"}
    lacking = [op.__name__ for op, dtypes in tried.items() if not floats <= dtypes]
    assert not [name for name in lacking if not re.search(NOT_ON_FLOATS, name)]
