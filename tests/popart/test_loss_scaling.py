"""Automatic loss scaling against its rule in NumPy, on a loss of (x @ w) * y whose gradients are known."""

import numpy as np
import pytest

import popart
from popart import GradientTensorTrackingMethod as Method
from tests.popart.models import PIPELINED, accumulating, new_session, read, ready, refused, replicated, run

START = {"w": np.zeros((2, 4), np.float16)}
X, Y = np.float16([[0.25, 0.125]]), np.float16([[1, 2, 4, 8]])
EDGE = 1024 / 65504


def model(dtype=np.float16):
    builder = popart.Builder()
    x, y = builder.addInputTensor(dtype, [1, 2], "x"), builder.addInputTensor(dtype, [1, 4], "y")
    w = builder.addInitializedInputTensor(START["w"].astype(dtype), "w")
    with builder.virtualGraph(0), builder.pipelineStage(0):
        product = builder.aiOnnx.gemm([x, w, builder.aiOnnx.constant(np.zeros(4, dtype))])
    with builder.virtualGraph(1), builder.pipelineStage(1):
        loss = builder.aiGraphcore.identityloss([builder.aiOnnx.mul([product, y])], popart.ReductionType.Sum)
    return builder, loss


def sgd(scale, const=False):
    optimizer = popart.SGD({"defaultLearningRate": (2**-4, True), "lossScaling": (scale, const)})
    optimizer.insertSpecific("w", {"weightDecay": (0, False)})
    return optimizer


def training(scale=64, options=(), ipus=1, saved=None, **settings):
    builder, loss = model()
    scaling = popart.AutomaticLossScalingSettings(True, **{"binEdgeLocation": EDGE, **settings})
    arguments = {"automaticLossScalingSettings": scaling, **dict(options)}
    return ready(saved or builder, ["Gradient___" + loss], 1, ipus, loss, sgd(scale), **arguments)


def scales(session, steps, x=X, y=Y):
    """The scale of each step, which all micro-batches and replicas share."""
    found = [np.unique(*run(session, {"x": x, "y": y}).values()) for _ in range(steps)]
    return np.concatenate(found).tolist()


def by_rule(gradients, steps, threshold=1e-7, period=1, scale=64):
    found = []
    for step in range(1, steps + 1):
        found.append(scale)
        if step % period == 0:
            scale *= 0.5 if np.mean(abs(gradients.astype(float)) * scale > 1024) > threshold else 2
    return found


NAMED = {"toTrackTensors": ["Gemm:0"], "gradientTensorTrackingMethod": Method.GradientsOfUserSpecifiedTensors}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, by_rule(Y, 10)),
        ({"gradientTensorTrackingMethod": Method.ConvAndMatmulGradients}, by_rule(X.T @ Y, 10)),
        ({**NAMED, "thresholdUpperCountProportion": 0.5, "updatePeriod": 2}, by_rule(Y, 10, 0.5, 2)),
    ],
)
def test_the_scale_follows_the_tracked_gradients_and_leaves_the_steps_alone(settings, expected):
    session = training(**settings)
    assert scales(session, 10) == expected
    np.testing.assert_array_equal(read(session, START)["w"], -10 * 2**-4 * X.T @ Y)


def test_the_share_spans_micro_batches_replicas_and_stages():
    options = {**PIPELINED, **accumulating(4), **replicated(2)}
    x, y = np.tile(X, (4, 2, 1, 1)), np.tile(Y, (4, 2, 1, 1))
    y[0, 1] *= 16
    named = {**NAMED, "toTrackTensors": ["Mul:0", "w"], "thresholdUpperCountProportion": 0.05}
    tracked = np.concatenate([np.ones(y.size), (x.swapaxes(2, 3) @ y).ravel()])
    assert scales(training(32, options, 4, **named), 6, x, y) == by_rule(tracked, 6, 0.05, scale=32)


def test_the_factor_multiplies_a_new_scale_and_is_saved(tmp_path):
    session = training(1, updatePeriod=2)
    assert scales(session, 3) == [1, 1, 2]
    session.modelToHost(tmp_path / "saved.onnx")
    session.updateOptimizerFromHost(sgd(3))
    assert scales(session, 2) == [6, 12]
    assert scales(training(1, saved=tmp_path / "saved.onnx", updatePeriod=2), 2) == [2, 4]


def test_overflows_reach_no_weight():
    session = training(2**17, thresholdUpperCountProportion=1)
    assert scales(session, 5) == [np.inf, np.inf, 2**15, 2**14, 2**13]
    assert not read(session, START)["w"].any()
    assert scales(session, 6, y=Y / 8) == [2**12, 2**13, 2**14, 2**15, 2**15, 2**15]
    np.testing.assert_array_equal(read(session, START)["w"], -6 * 2**-7 * X.T @ Y)


def test_what_cannot_be_scaled_automatically():
    (builder, loss), enabled = model(), popart.AutomaticLossScalingSettings(True)
    with refused("only for a TrainingSession"):
        new_session(builder, [loss], automaticLossScalingSettings=enabled)
    with refused("not const"):
        new_session(builder, [], loss=loss, optimizer=sgd(1, True), automaticLossScalingSettings=enabled)
    with refused("no float16 gradient"):
        new_session(
            model(np.float32)[0], [], loss=loss, optimizer=sgd(1), automaticLossScalingSettings=enabled
        )
    for settings, message in [
        ({"thresholdUpperCountProportion": 1.5}, "from 0 to 1"),
        ({"binEdgeLocation": -1}, "from 0 to 1"),
        ({"updatePeriod": 0}, "updatePeriod"),
        ({"toTrackTensors": ["w"]}, "if, and only if"),
        ({**NAMED, "toTrackTensors": []}, "if, and only if"),
        ({**NAMED, "toTrackTensors": ["v"]}, "not a tensor of the model"),
    ]:
        with refused(message):
            training(**settings)


def test_a_fixed_scale_must_fit_a_float16_loss():
    builder, loss = model()
    with refused("65536 is inf"):
        new_session(builder, [], loss=loss, optimizer=sgd(65536, True))
    session = ready(builder, ["Gradient___" + loss], loss=loss, optimizer=sgd(8))
    with refused("65536 is inf"):
        session.updateOptimizerFromHost(sgd(65536))
    assert scales(session, 1) == [8]
