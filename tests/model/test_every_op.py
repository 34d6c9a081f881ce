"""Every op of the op table has a price."""

import collections

import numpy as np
import pytest

import popxl
from popxl.compiler.legalise import query_of
from popxl.model import IpuCosts
from popxl.model.layout import Layout
from tests.ops.programs import build, numpy_dtype
from tests.ops.table import ipu_cases

FAMILIES = collections.defaultdict(list)
for name, row in ipu_cases():
    FAMILIES[name].append(row)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_op_has_a_price(family):
    costs = IpuCosts("c600")
    for case in {case.op: case for case in FAMILIES[family]}.values():
        leading = (case.replicas,) * (case.replicas > 1)
        arrays = [
            np.zeros(leading + tuple(i.shape), numpy_dtype(i.dtype or case.dtypes[0])) for i in case.inputs
        ]
        ir, _, _ = build(
            lambda *ts, case=case: case.apply(case.in_place or case.op, ts), arrays, case.replicas
        )
        assert popxl.estimate(ir).cycles > 0, case
        for function in Layout(popxl.compiler.compile(ir), ir, costs.chip).functions:
            for instruction in (i for i in function.body if not i.callees):
                cost = costs.cost(query_of(instruction))
                assert isinstance(cost, int | float), (
                    f"give {instruction.kind.name} a rule in popxl.model: {cost}"
                )
