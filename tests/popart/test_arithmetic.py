"""The options that choose the chip's arithmetic, in popart's sessions and in imported models."""

import numpy as np
import onnx
import pytest

import popart
import popxl
from popxl.compiler import compile
from popxl.importers.onnx import UnsupportedModelError, from_onnx
from tests.popart.models import new_session, read, ready, refused, replicated, run

RANDOM = {"enableStochasticRounding": True}
SIZE = 512
ONES = np.ones(SIZE, np.float16)


def descent(dtype=np.float16, dropout=False):
    """Each weight starts at 1, and its gradient is its input."""
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT16" if dtype is np.float16 else "FLOAT", [SIZE], "x")
    y = builder.aiOnnx.mul([x, builder.addInitializedInputTensor(ONES.astype(dtype), "w")])
    y = builder.aiOnnx.dropout([y], 1, 0.5)[0] if dropout else y
    loss = builder.aiGraphcore.identityloss([y], reduction=popart.ReductionType.Sum)
    return builder.getModelProto(), loss


def weights(session):
    return read(session, {"w": ONES})["w"]


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(
    "optimizer",
    [
        popart.ConstSGD(1e-4),
        popart.SGD({"defaultLearningRate": (5e-5, False), "defaultMomentum": (0.5, True)}),
        popart.Adam({"defaultLearningRate": (1e-4, False)}),
    ],
    ids=["ConstSGD", "SGD", "Adam"],
)
def test_steps_too_small_for_float16_follow_float32(optimizer, replicas):
    def trained(dtype, **options):
        model, loss = descent(dtype)
        options |= {
            **replicated(replicas),
            "accumulationAndReplicationReductionType": popart.ReductionType.Mean,
        }
        session = ready(
            model, {"w": popart.AnchorReturnType("Final")}, 200, replicas, loss, optimizer, **options
        )
        return run(session, {"x": np.ones((200, replicas, SIZE), dtype)})["w"].reshape(replicas, SIZE)

    exact, random = trained(np.float32), trained(np.float16, **RANDOM)
    assert exact.mean() < 0.985
    assert abs(random.mean(dtype=float) - exact.mean()) < 6e-4  # 5 standard errors
    assert (random == random[0]).all()
    assert (trained(np.float16) == 1).all()


def training(model, loss, **options):
    return ready(
        model,
        [loss],
        4,
        2,
        loss,
        popart.Adam({"defaultLearningRate": (1e-3, True)}),
        **replicated(2),
        **options,
    )


def step(session):
    run(session, {"x": np.ones((4, 2, SIZE), np.float16)})
    return weights(session)


def test_set_random_seed_seeds_the_rounding():
    session, found = ready(descent()[0], [], 1, 1, descent()[1], popart.ConstSGD(1e-4), **RANDOM), []
    for seed in (1, 2, 1):
        session.writeWeights(popart.PyWeightsIO({"w": ONES}))
        session.weightsFromHost()
        session.setRandomSeed(seed)
        run(session, {"x": ONES})
        found.append(weights(session).tolist())
    assert found[0] == found[2] != found[1]


def test_a_saved_run_resumes_bit_for_bit(tmp_path):
    (model, loss), path = descent(dropout=True), tmp_path / "saved.onnx"
    session = training(model, loss, **RANDOM)
    session.setRandomSeed(2**64 - 1)
    step(session)
    session.modelToHost(path)
    expected = step(session).tolist()
    assert step(training(str(path), loss, **RANDOM)).tolist() == expected
    session.resetHostWeights(str(path))
    session.weightsFromHost()
    assert step(session).tolist() == expected

    training(str(path), loss).modelToHost(tmp_path / "plain.onnx")
    assert not onnx.load(tmp_path / "plain.onnx").metadata_props
    assert step(training(str(tmp_path / "plain.onnx"), loss, **RANDOM)).tolist() != expected
    damaged = onnx.load(path)
    damaged.metadata_props[0].value = '{"rounding": [1]}'
    with refused("not a random state"):
        training(damaged.SerializeToString(), loss, **RANDOM)


def test_callbacks_go_on_with_the_same_noise():
    model, loss = descent()
    plain, mixed = (ready(model, [], 1, 1, loss, popart.ConstSGD(1e-4), **RANDOM) for _ in range(2))
    for session in (plain, plain, mixed):
        run(session, {"x": ONES})
    mixed.run(popart.PyStepIOCallback(lambda *_: ONES, lambda _: None, lambda _: None, lambda _: None))
    assert weights(mixed).tolist() == weights(plain).tolist()


def test_overflow_follows_the_options():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT16", [1], "x")
    y, feed = builder.aiOnnx.mul([x, x]), {"x": np.array([300], np.float16)}
    for mode, expected in (("true", np.nan), ("false", 65504)):
        session = ready(builder, [y], engineOptions={"debug.nanOverflowMode": mode})
        np.testing.assert_equal(run(session, feed)[y], [expected])
    with refused("overflow", popart.popart_runtime_error):
        run(ready(builder, [y], enableFloatingPointChecks=True), feed)


def biased_product(operator):
    """The sum of 32 terms, whose first half passes float16's range and whose second half takes it back."""
    builder, shape = popart.Builder(), [1, 32, 1, 1] if operator == "conv" else [1, 32]
    x = builder.addInputTensor("FLOAT16", shape, "x")
    w = builder.addInitializedInputTensor(np.repeat(np.float16([100, -100]), 16).reshape(shape))
    b = builder.addInitializedInputTensor(np.ones(1, np.float16))
    y = builder.aiOnnx.conv([x, w, b]) if operator == "conv" else builder.aiOnnx.gemm([x, w, b], transB=1)
    return builder, y, {"x": np.full(shape, 100, np.float16)}


@pytest.mark.parametrize(
    ("operator", "options"),
    [("gemm", {"partialsTypeMatMuls": "half"}), ("conv", {"convolutionOptions": {"partialsType": "half"}})],
)
def test_half_partials_act_on_a_product_with_a_bias(operator, options):
    builder, y, feed = biased_product(operator)

    def result(**options):
        return run(ready(builder, [y], **options), feed)[y].item()

    assert result() == 1
    assert not np.isfinite(result(**options))
    imported = from_onnx(builder.getModelProto(), outputs=[y])
    with imported.ir.main_graph:
        imported(popxl.variable(feed["x"]))
    setattr(imported.ir.options, *next(iter(options.items())))
    with refused("before the import"):
        compile(imported.ir)
    builder.setPartialsType(y, "HALF")
    assert not np.isfinite(result())
    builder.setPartialsType(y, "FLOAT")
    assert result(**options) == 1


def test_a_hint_that_cannot_act_is_refused():
    builder, y, _ = biased_product("gemm")
    with refused("Relu does not"):
        builder.setPartialsType(builder.aiOnnx.relu([y]), "HALF")
    model = onnx.load_from_string(builder.getModelProto())
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("__partials_type", "fp16"))
    with refused("not 'fp16'", UnsupportedModelError):
        new_session(model.SerializeToString(), [y])
