import numpy as np
import pytest

import popxl
from popxl import ops
from popxl._base.source import SourceLine
from popxl._ir.context import changed_context

ONES = np.ones((2, 2), np.float32)


def store(t):
    """Defined here, so that findings name this file."""
    ops.host_store(popxl.d2h_stream(t.shape, t.dtype), t)


def findings(build, transfers=1):
    ir = popxl.Ir()
    ir.num_host_transfers = transfers
    with ir.main_graph:
        build(popxl.variable(ONES, name="w"))
    return popxl.lint(ir)


def bump(t: popxl.TensorByRef):
    t += 1


def by_reference_call_beside_a_reader(w):
    ops.call(popxl.gir().create_graph(bump, w), w)
    store(w)


def operand_of_an_update_beside_a_write(w):
    total = popxl.variable(ONES)
    ops.var_updates.accumulate_(total, w)
    ops.relu_(w)


def counter_of_an_updater_beside_a_reader(w):
    step = popxl.variable(0.0)
    store(ops.var_updates.adam_updater(w, w, time_step=step, beta1=0.9, beta2=0.9, weight_decay=0.0))
    store(step)


def two_stores_on_one_stream(w):
    popxl.gir().num_host_transfers = 2
    stream = popxl.d2h_stream(w.shape, w.dtype)
    ops.host_store(stream, w + 1)
    ops.host_store(stream, w + 2)


def store_and_load_of_one_entry(w):
    buffer = popxl.remote_buffer(w.shape, w.dtype, 2)
    ops.remote_store(buffer, 1, w)
    store(ops.remote_load(buffer, 1))


HAZARDS = [
    by_reference_call_beside_a_reader,
    operand_of_an_update_beside_a_write,
    counter_of_an_updater_beside_a_reader,
    two_stores_on_one_stream,
    store_and_load_of_one_entry,
]


@pytest.mark.parametrize("build", HAZARDS)
def test_a_hazard_is_found_until_it_is_ordered(build):
    (finding,) = findings(build)
    assert finding.check == "hazard"
    assert str(finding).count(__file__) == 2
    assert findings(popxl.in_sequence()(build)) == []


def test_different_remote_entries_do_not_conflict():
    def build(w):
        buffer = popxl.remote_buffer(w.shape, w.dtype, 2)
        ops.remote_store(buffer, 0, w)
        store(ops.remote_load(buffer, 1))

    assert findings(build) == []


@pytest.mark.parametrize(
    ("transfers", "hazards"),
    [
        ("store0 store1 load0", 1),
        ("store0 store1 store0", 1),
        ("load0 store1 store0", 1),
        ("store0 store1 load?", 2),
        ("load? store0 store1", 2),
        ("store? load0 load1", 2),
        ("load0 load? load0", 0),
    ],
)
def test_a_transfer_of_another_entry_hides_no_hazard(transfers, hazards):
    def build(w):
        buffer, unknown = popxl.remote_buffer(w.shape, w.dtype, 2), popxl.variable(0)
        for line, transfer in enumerate(transfers.split()):
            offset = unknown if transfer.endswith("?") else int(transfer[-1])
            with changed_context(source=SourceLine("model.py", line)):
                if transfer.startswith("store"):
                    ops.remote_store(buffer, offset, w)
                else:
                    ops.remote_load(buffer, offset)

    assert [finding.check for finding in findings(build)] == ["hazard"] * hazards
    assert findings(popxl.in_sequence()(build)) == []


@pytest.mark.parametrize(("transfers", "complaint"), [(2, "run out"), (6, None), (7, "unused")])
def test_transfers_are_counted_through_loops(transfers, complaint):
    def build(w):
        inner = popxl.gir().create_graph(store, w)
        outer = popxl.gir().create_graph(lambda t: ops.repeat(inner, 2, t), w)
        ops.repeat(outer, 3, w)

    found = findings(build, transfers)
    assert [(f.check, complaint in f.message) for f in found] == [("transfers", True)] * bool(complaint)


def test_an_operand_on_another_ipu():
    def build(w, move):
        t = w * 2
        with popxl.ipu(1):
            store(ops.exp(ops.ipu_copy(t, 1) if move else t))

    (finding,) = findings(lambda w: build(w, move=False))
    assert finding.check == "placement"
    assert "on IPU 1, but it is on IPU 0" in finding.message
    assert findings(lambda w: build(w, move=True)) == []


def gradient_of(function):
    return lambda w: ops.call((info := gradient_info(function, w)).graph, *[w] * len(info.graph.inputs))


def gradient_info(function, w):
    return popxl.transforms.autodiff(popxl.gir().create_graph(function, w))


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (ops.sigmoid, "no ops.sigmoid"),
        (popxl.custom_op(lambda t: t + 1), "no custom_op"),
        (lambda w: ops.slice(ops.concat([w, w]), step=2), "a step other than"),
        (lambda w: ops.cast(w, popxl.float64), "float64"),
        (lambda w: ops.cast(w, popxl.bfloat16), "bfloat16"),
        (gradient_of(lambda t: t.T_ * 2), "no gradient through transpose_"),
        (lambda w: ops.equal(w, popxl.constant(1)), "different dtypes"),
        (lambda w: ops.maximum(w, w[0]), "different shapes"),
        (lambda w: ops.max_pool(w[None], [1], dilation=[2]), "a dilation"),
        (lambda w: ops.average_pool(w[None], [1], out_pads=[0, 1]), "out_pads"),
        (
            lambda w: ops.interpolate(w, [1, 2], coordinate_transformation_mode="tf_crop_and_resize"),
            "tf_crop",
        ),
        (lambda w: ops.interpolate(ops.cast(w, popxl.half), [1, 2], "linear"), "other than float32"),
        (gradient_of(lambda t: ops.interpolate(t, [1, 1], "linear")), "cannot differentiate interpolate"),
        (lambda w: ops.batch_norm_inference(w, *[w[0]] * 4), "rank 2"),
        (lambda w: ops.var_updates.accumulate_(-w, w, 0), "a factor of 0"),
        (lambda w: ops.scaled_add(w, w, w[0, 0]), "one factor"),
        (lambda w: ops.scaled_add(w, w, 2, w[0, 0]), "one factor"),
    ],
)
def test_what_upstream_lacks(build, complaint):
    (finding,) = findings(build)
    assert (finding.check, finding.source.file) == ("extension", __file__)
    assert complaint in finding.message


def test_ops_that_only_gradients_use_are_no_extension():
    assert findings(gradient_of(lambda t: ops.tanh(ops.softmax(ops.gelu(t @ t), 1)))) == []


@pytest.mark.parametrize(
    "build",
    [
        gradient_of(lambda t: t[0] + t[:, 1] + t),
        gradient_of(lambda t: t.diag() + t),
        lambda w: ops.equal(ops.cast(popxl.constant(1), w.dtype), w),
        lambda w: ops.scaled_add(w, w, b=w[0, 0]),
    ],
)
def test_what_upstream_has_too(build):
    assert findings(build) == []


def test_the_demo_is_clean():
    from popxl.examples import digits

    weights = digits.initial_weights(np.random.default_rng(0))
    assert popxl.lint(digits.Trainer(weights).ir) == []


def test_it_needs_an_ir():
    with pytest.raises(TypeError, match="needs an Ir"):
        popxl.lint(popxl.Ir().main_graph)
