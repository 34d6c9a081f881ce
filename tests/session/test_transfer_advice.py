"""A forgotten `num_host_transfers`, as a user meets it. Each test also follows the advice."""

import re
import sys

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.errors import RunError
from tests.building import numbered


def next_line():
    return f"test_transfer_advice.py:{sys._getframe(1).f_lineno + 1}"


def in_a_repeat(source, sink):
    body = popxl.gir().create_graph(lambda: ops.host_store(sink, ops.host_load(source) * 2))
    line = next_line()
    ops.repeat(body, 4)
    return f"in the loop at {line}"


def in_a_pipeline(source, sink):
    line = next_line()
    with addons.pipelined_execution(4) as pipeline:
        with pipeline.stage(0), popxl.ipu(0):
            x = ops.host_load(source).copy_to_ipu(1)
        with pipeline.stage(1), popxl.ipu(1):
            ops.host_store(sink, x * 2)
    return f"in the loop at {line}"


def one_after_another(source, sink):
    for _ in range(4):
        line = next_line()
        ops.host_store(sink, ops.host_load(source) * 2)
    return f"at {line}"


def doubler(build, replicas=1):
    ir = popxl.Ir(replication=replicas)
    with ir.main_graph:
        source, sink = popxl.h2d_stream((3,), popxl.float32, "x"), popxl.d2h_stream((3,), popxl.float32, "y")
        where = build(source, sink)
    return ir, source, sink, where


def advised_line(error):
    return re.search(r"ir\.num_host_transfers = \d+", str(error.value))[0]


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("build", [in_a_repeat, in_a_pipeline, one_after_another])
def test_several_transfers_in_a_run(build, stacked, replicas):
    ir, source, sink, where = doubler(build, replicas)
    data = numbered(4, replicas, 3).squeeze()
    with popxl.Session(ir) as session:
        with pytest.raises(ValueError if stacked else RunError) as error:
            session.run({source: data if stacked else data[0]})
        assert f"makes 4 transfers in a run ({where}), but ir.num_host_transfers is 1" in str(error.value)
        exec(advised_line(error), {"ir": ir})
        np.testing.assert_array_equal(session.run({source: data})[sink], 2 * data)


def test_the_advice_allows_for_the_busier_branch(ir):
    flag, sink = popxl.h2d_stream((), popxl.bool), popxl.d2h_stream((), popxl.int32, "y")
    body = ir.create_graph(lambda: ops.host_store(sink, popxl.constant(7)))
    often, seldom = (ir.create_graph(lambda n=n: ops.repeat(body, n)) for n in (3, 2))
    ops.conditional(ops.host_load(flag), often, seldom)
    with popxl.Session(ir, warn_unused_slots=False) as session:
        with pytest.raises(RunError, match=r"the stream y .* makes up to 3 transfers") as error:
            session.run({flag: True})
        exec(advised_line(error), {"ir": ir})
        assert session.run({flag: [True] * 3})[sink].tolist() == [7, 7, 7]


def test_an_extra_axis_for_a_program_with_no_loop():
    ir, source, _, _ = doubler(lambda source, sink: ops.host_store(sink, ops.host_load(source) * 2))
    with popxl.Session(ir) as session:
        advice = r"extra first axis.*one transfer.*ops.repeat\(graph, 5\) and set ir.num_host_transfers = 5"
        with pytest.raises(ValueError, match=advice):
            session.run({source: numbered(5, 3)})
        with pytest.raises(ValueError, match="must have") as error:
            session.run({source: numbered(5, 2)})
        assert "num_host_transfers" not in str(error.value)
