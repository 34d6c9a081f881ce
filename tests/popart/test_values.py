"""Integers keep their values, labels are checked, and seeds, statistics and long loops act."""

import numpy as np
import pytest

import popart
from popxl.errors import BadValueError
from tests.importers.onnx.running import normal, parse
from tests.popart.models import MANUAL, PIPELINED, accumulating, read, ready, refused, replicated, run

RUNTIME = popart.popart_runtime_error


def hashing():
    builder = popart.Builder()
    x = builder.addInputTensor("INT64", [2], "x")
    most = builder.addInitializedInputTensor(np.int64([2**63 - 1]))
    with builder.virtualGraph(0):
        same = builder.aiOnnx.identity([x])
    with builder.virtualGraph(1):
        product = builder.aiOnnx.mul([same, builder.aiOnnx.constant(np.int64(1000003))])
        bucket = builder.aiOnnx.mod(
            [builder.aiOnnx.min([product, most]), builder.aiOnnx.constant(np.int64(997))]
        )
    return builder, product, bucket


@pytest.mark.parametrize("options", [{"ipus": 1}, {"ipus": 2, **PIPELINED}, {"constantWeights": False}])
def test_arithmetic_on_narrowed_integers_does_not_wrap(options):
    builder, _, bucket = hashing()
    x = np.int32([[12345, 7], [2**31 - 1, 0]])
    found = run(ready(builder, [bucket], 2, **options), {"x": x})[bucket]
    assert (found.dtype, found.tolist()) == (np.int32, (x.astype(np.int64) * 1000003 % 997).tolist())


def test_an_anchor_that_does_not_fit_needs_a_wide_array():
    builder, product, _ = hashing()
    session, x, wide = ready(builder, [product]), np.int32([1, 50000]), np.zeros(2, np.int64)
    with refused("is int32, which cannot hold 50000150000", RUNTIME):
        run(session, {"x": x})
    step = popart.PyStepIOCallback(
        lambda *_: x, lambda _: None, lambda _: np.zeros(2, np.int32), lambda _: None
    )
    with pytest.raises(RUNTIME, match="cannot hold 50000150000"):
        session.run(step)
    session.run(popart.PyStepIO({"x": x}, {product: wide}))
    assert wide.tolist() == [1000003, 50000150000]


def test_a_sum_of_integers_does_not_wrap():
    builder = popart.Builder()
    x = builder.addInputTensor("INT8", [1])
    session = ready(builder, {x: popart.AnchorReturnType("Sum")}, 2)
    assert run(session, {x: np.int8([100, 27])})[x].tolist() == [127]
    with refused("is int8, which cannot hold 128", RUNTIME):
        run(session, {x: np.int8([100, 28])})


def test_a_bad_label_stops_training_even_if_the_loss_is_no_anchor():
    builder = popart.Builder()
    probs = builder.aiOnnx.softmax([builder.addInitializedInputTensor(normal(2, 3))])
    labels = builder.addInputTensor("INT32", [2])
    session = ready(builder, [], loss=builder.aiGraphcore.nllloss([probs, labels], debugContext="loss"))
    with pytest.raises(BadValueError, match=r"(?s)got 3.*`ignoreIndex` of the Nll node 'loss'"):
        run(session, {labels: np.int32([0, 3])})


@pytest.mark.parametrize("seed", [{}, {"seed": 3.0}])
def test_sessions_draw_alike_only_if_a_node_has_a_seed(seed):
    builder = popart.Builder()
    y = builder.aiOnnx.randomnormal([8], **seed)
    first, second = (run(ready(builder, [y], 2, 2, **replicated(2)), {})[y].reshape(4, 8) for _ in range(2))
    assert len(np.unique([*first, *second], axis=0)) == (4 if seed else 8)


def test_statistics_behind_a_cast_follow_the_data():
    start = {"mean": np.zeros(3, np.float16), "var": np.ones(3, np.float16)}
    proto = parse(
        """g (float[4, 3] x) => (float loss) {
            m = Cast<to = 1>(mean)  v = Cast<to = 1>(var)
            y = BatchNormalization<training_mode = 1>(x, scale, bias, m, v)  loss = ai.graphcore.L1(y)
        }""",
        scale=normal(3),
        bias=normal(3),
        **start,
    )
    session, x = ready(proto.SerializeToString(), [], loss="loss"), normal(4, 3)
    run(session, {"x": x})
    found = read(session, start)
    np.testing.assert_allclose([found["mean"], found["var"]], [0.1 * x.mean(0), 0.9 + 0.1 * x.var(0)], 1e-3)


@pytest.mark.parametrize("options", [MANUAL, PIPELINED])
def test_a_long_scan_trains_in_a_later_stage(options):
    builder = popart.Builder()
    body = builder.createSubgraphBuilder()
    a, b = (builder.addInitializedInputTensor(np.float32(1), name) for name in "ab")
    total = body.aiOnnx.add(
        [body.addInputTensor("FLOAT", []), body.aiOnnx.mul([body.addInputTensor("FLOAT", []), b])]
    )
    body.addOutputTensor(total)
    body.addOutputTensor(total)
    with builder.virtualGraph(0):
        xs = builder.aiOnnx.mul([builder.addInputTensor("FLOAT", [300], "x"), a])
    with builder.virtualGraph(1):
        _, totals = builder.aiOnnx.scan([builder.aiOnnx.constant(np.float32(0)), xs], 2, body, 1)
        loss = builder.aiGraphcore.identityloss([totals])
    session, x = ready(builder, [], 1, 2, loss, **options, **accumulating(3)), normal(3, 300)
    run(session, {"x": x})
    found = read(session, dict.fromkeys("ab", np.zeros((), np.float32)))
    np.testing.assert_allclose([found["a"], found["b"]], 1 - 0.1 * x.cumsum(1).mean(1).sum(), 1e-4)


@pytest.mark.parametrize("recomputation", ["NoRecompute", "Standard"])
def test_a_weight_in_a_long_loop_is_trained(recomputation):
    builder = popart.Builder()
    w, body = builder.addInitializedInputTensor(np.float32(1)), builder.createSubgraphBuilder()
    _, goes_on, carried = (body.addInputTensor(dtype, []) for dtype in ("INT64", "BOOL", "FLOAT"))
    body.addOutputTensor(goes_on)
    body.addOutputTensor(body.aiOnnx.add([carried, w]))
    x = builder.addInputTensor("FLOAT", [])
    (total,) = builder.aiOnnx.loop([builder.aiOnnx.constant(np.int64(300)), "", x], 1, body)
    session = ready(
        builder, [total], 2, loss=total, autoRecomputation=popart.RecomputationType[recomputation]
    )
    np.testing.assert_allclose(run(session, {x: np.float32([2, 2])})[total], [302, 2 + 300 * (1 - 30)], 1e-5)
