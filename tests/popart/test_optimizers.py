"""Each update rule against NumPy, on a loss whose gradient for a weight is its input times the weight."""

from functools import partial

import numpy as np
import onnx
import pytest

import popart
from popart import AdamMode, AdaptiveMode, ClipNormSettings, WeightDecayMode
from tests.importers.onnx.running import normal
from tests.popart.models import MANUAL, accumulating, assert_close, new_session, read, ready, refused, run

START = {"a": normal(2, 3), "a.*": 3 * normal(2, 3, seed=1)}
DATA = normal(4, 2, 3)


def session_for(optimizer, model=None, anchors=(), dtype=np.float32, **settings):
    builder = popart.Builder()
    x, terms = builder.addInputTensor(dtype, [2, 3], "x"), []
    for ipu, (name, array) in enumerate(START.items()):
        w = builder.addInitializedInputTensor(array.astype(dtype), name)
        with builder.virtualGraph(ipu):
            terms.append(builder.aiOnnx.mul([builder.aiOnnx.mul([w, w]), x]))
    with builder.virtualGraph(0):
        loss = builder.aiGraphcore.identityloss([builder.aiOnnx.mean(terms)], popart.ReductionType.Sum)
    return ready(model or builder, anchors, ipus=2, loss=loss, optimizer=optimizer, **MANUAL, **settings)


def sgd_step(
    w, g, state, learningRate=0.1, weightDecay=0, momentum=0, dampening=0, velocityScaling=1, nesterov=0
):
    d = g + weightDecay * w
    v = state["v"] = momentum * state.get("v", 0) + (1 - dampening) * velocityScaling * d
    return w - learningRate / velocityScaling * (velocityScaling * d + momentum * v if nesterov else v)


def adam_step(mode, decay):
    def step(
        w, g, state, learningRate=0.1, weightDecay=0, beta1=0.9, beta2=0.999, eps=1e-6, maxWeightNorm=10
    ):
        g = g + weightDecay * w * (decay is WeightDecayMode.L2Regularization)
        t = state["t"] = state.get("t", 0) + 1
        m = state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * g
        first, second = (1, 1) if "NoBias" in mode.name else (1 - beta1**t, 1 - beta2**t)
        if mode is AdamMode.AdaMax:
            size = state["v"] = np.maximum(beta2 * state.get("v", 0), abs(g))
        else:
            state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * g**2
            size = np.sqrt(state["v"] / second)
        u = m / first / (size + eps) + weightDecay * w * (decay is WeightDecayMode.Decay)
        is_lamb = "Lamb" in mode.name and maxWeightNorm
        return w - learningRate * u * (
            min(np.linalg.norm(w), maxWeightNorm) / np.linalg.norm(u) if is_lamb else 1
        )

    return step


def adaptive_step(mode, decay, tf):
    def step(w, g, state, learningRate=0.01, weightDecay=0, alpha=0.99, momentum=0, eps=1e-6):
        g, d = (g, weightDecay) if decay is WeightDecayMode.Decay else (g + weightDecay * w, 0)
        p, q = state.get("p", float(tf)), state.get("q", 0)
        p = state["p"] = p + g**2 if mode is AdaptiveMode.AdaGrad else alpha * p + (1 - alpha) * g**2
        if mode is AdaptiveMode.CenteredRMSProp:
            q = state["q"] = alpha * q + (1 - alpha) * g
            p = p - q**2
        x = g / (np.sqrt(p + eps) if tf else np.sqrt(p) + eps)
        if mode is AdaptiveMode.AdaDelta:
            x = g * np.sqrt(q + eps) / np.sqrt(p + eps)
            state["q"] = alpha * q + (1 - alpha) * x**2
        if momentum:
            x = state["r"] = momentum * state.get("r", 0) + (learningRate if tf else 1) * x
        return w - (1 if tf and momentum else learningRate) * (d * w + x)

    return step


def described(kind, values, specific=None, const=True, scaling=8, **options):
    keys = {name: name if name == "nesterov" else f"default{name[0].upper()}{name[1:]}" for name in values}
    pairs = {keys[name]: (value, const) for name, value in values.items()}
    optimizer = kind({**pairs, "lossScaling": (scaling, const)}, **options)
    if specific:
        optimizer.insertSpecific("a.*", {name: (value, const) for name, value in specific.items()})
    return optimizer


def check_training(kind, rule, values, specific=None, const=True, clipped=(), **options):
    """Four steps. Values that are not const are halved after two, and the loss scaling is too."""
    session = session_for(described(kind, values, specific, const, **options))
    weights, states = {name: w.astype(float) for name, w in START.items()}, {name: {} for name in START}
    for step, x in enumerate(DATA):
        if step == 2 and not const:
            values, specific = ({k: v / 2 for k, v in (old or {}).items()} for old in (values, specific))
            session.updateOptimizerFromHost(described(kind, values, specific, const, 4, **options))
        run(session, {"x": x})
        norm = np.sqrt(sum(np.sum((x * weights[name]) ** 2) for name in clipped))
        for name, w in weights.items():
            own = values | (specific or {}) if name == "a.*" else values
            weights[name] = rule(
                w, x * w / (max(norm / 0.5, 1) if name in clipped else 1), states[name], **own
            )
        assert_close(read(session, START), weights, 1e-4)


MOMENTUM = {
    "learningRate": 0.05,
    "weightDecay": 0.1,
    "momentum": 0.8,
    "dampening": 0.2,
    "velocityScaling": 16,
}
ADAM = {"learningRate": 0.05, "weightDecay": 0.1, "beta1": 0.8, "beta2": 0.9, "eps": 0.01, "maxWeightNorm": 3}
ADAPTIVE = {"learningRate": 0.05, "weightDecay": 0.1, "alpha": 0.8, "momentum": 0.6, "eps": 0.01}


@pytest.mark.parametrize(
    ("mode", "decay", "tf", "values", "specific", "const"),
    [
        (AdaptiveMode.RMSProp, WeightDecayMode.Decay, False, {}, None, True),
        (AdaptiveMode.AdaGrad, WeightDecayMode.Decay, False, ADAPTIVE, {"momentum": 0.1}, False),
        (AdaptiveMode.AdaDelta, WeightDecayMode.L2Regularization, False, ADAPTIVE, {"alpha": 0.5}, False),
        (AdaptiveMode.CenteredRMSProp, WeightDecayMode.Decay, False, ADAPTIVE, {"momentum": 0}, True),
        (AdaptiveMode.CenteredRMSProp, WeightDecayMode.L2Regularization, True, ADAPTIVE, None, True),
        (AdaptiveMode.RMSProp, WeightDecayMode.Decay, True, {"weightDecay": 0.3}, {"momentum": 0.5}, False),
    ],
)
def test_adaptive(mode, decay, tf, values, specific, const):
    options = {"mode": mode, "weight_decay_mode": decay, "rmsprop_tf_variant": tf}
    check_training(popart.Adaptive, adaptive_step(mode, decay, tf), values, specific, const, **options)


@pytest.mark.parametrize(
    ("values", "specific", "const"),
    [
        ({}, None, True),
        ({"dampening": 0.3}, {"momentum": 0.5}, True),
        (MOMENTUM, None, True),
        (MOMENTUM, {"learningRate": 0.2, "momentum": 0}, False),
        (MOMENTUM | {"dampening": 0, "nesterov": True}, {"weightDecay": 0}, True),
    ],
)
def test_sgd(values, specific, const):
    check_training(popart.SGD, sgd_step, values, specific, const)


@pytest.mark.parametrize("decay", WeightDecayMode)
@pytest.mark.parametrize("mode", AdamMode)
def test_adam(mode, decay):
    const, specific = decay is WeightDecayMode.Decay, {"beta1": 0.5, "maxWeightNorm": 0}
    check_training(
        popart.Adam, adam_step(mode, decay), ADAM, specific, const, mode=mode, weight_decay_mode=decay
    )


def test_the_defaults_of_lamb():
    check_training(popart.Adam, adam_step(AdamMode.Lamb, None), {}, mode=AdamMode.Lamb)


@pytest.mark.parametrize("ids", [["a.*"], None])
def test_clipping(ids):
    clip = ClipNormSettings(ids, 0.5) if ids else ClipNormSettings.clipAllWeights(0.5)
    check_training(popart.SGD, sgd_step, MOMENTUM, clipped=ids or START, clip_norm_settings=[clip])


def test_const_sgd_scales_an_anchored_gradient_but_not_the_step():
    session = session_for(
        popart.ConstSGD(0.1, weight_decay=0.5, loss_scaling=4), anchors=["Gradient___a", "a"]
    )
    w, x = START["a"], DATA[0]
    updated = w - 0.1 * (x * w + 0.5 * w)
    assert_close(run(session, {"x": x}), {"Gradient___a": 4 * x * w, "a": updated})
    assert_close(read(session, START)["a"], updated)


def initializers(path):
    return {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def test_half_weights_with_accumulation_and_half_moments(tmp_path):
    optimizer = described(popart.Adam, ADAM, accl1_type=popart.DataType.FLOAT16)
    session = session_for(optimizer, dtype=np.float16, **accumulating(4))
    run(session, {"x": DATA.astype(np.float16)})
    expected = adam_step(AdamMode.Adam, WeightDecayMode.Decay)(
        START["a"], DATA.sum(0) * START["a"], {}, **ADAM
    )
    session.modelToHost(tmp_path / "half.onnx")
    stored = initializers(tmp_path / "half.onnx")
    assert_close(stored["a"], expected, 5e-3)
    assert [stored[name].dtype for name in ("a", "Accl1___a", "Accl2___a")] == [
        np.float16,
        np.float16,
        np.float32,
    ]


@pytest.mark.parametrize("given", [popart.DataType.UNDEFINED, popart.DataType.FLOAT])
def test_the_types_of_sgds_accumulator_and_velocity(given):
    builder, data = popart.Builder(), np.float16([[2048], [1], [1], [1]])
    w = builder.addInitializedInputTensor(np.float16([0]), "w")
    loss = builder.aiOnnx.mul([w, builder.addInputTensor("FLOAT16", [1], "x")])
    optimizer = popart.SGD(
        {"defaultMomentum": (0.5, True)}, [], popart.SGDAccumulatorAndMomentum.Separate, given, given, "sgd"
    )
    session = ready(builder, ["Accl___w"], loss=loss, optimizer=optimizer, **accumulating(4))
    run(session, {"x": data})
    velocity = run(session, {"x": data})["Accl___w"][0]
    dtype = np.float32 if given is popart.DataType.FLOAT else np.float16
    assert (velocity.dtype, velocity) == (dtype, np.cumsum(data.astype(dtype))[-1])


@pytest.mark.parametrize(
    ("kind", "values", "prefixes"),
    [
        (popart.SGD, MOMENTUM, ["Accl___"]),
        (popart.Adam, ADAM, ["Accl1___", "Accl2___", "Step___"]),
        (partial(popart.Adaptive, rmsprop_tf_variant=True), ADAPTIVE, ["Accl3___", "Accl1___"]),
    ],
)
def test_a_saved_model_resumes_exactly(kind, values, prefixes, tmp_path):
    optimizer, path, state = described(kind, values), tmp_path / "new folder" / "step.onnx", prefixes[0] + "a"
    original = session_for(optimizer, anchors=[state], batches=2)
    run(original, {"x": DATA[:2]})
    original.modelToHost(path)
    stored = initializers(path)
    assert stored.keys() == {prefix + name for prefix in ["", *prefixes] for name in START}
    assert stored[state].all()
    assert_close(run(original, {"x": DATA[2:]})[state][0], stored[state], 0)
    resumed, reset = session_for(optimizer, path, batches=2), session_for(optimizer, batches=2)
    reset.resetHostWeights(path)
    reset.weightsFromHost()
    for session in (resumed, reset):
        run(session, {"x": DATA[2:]})
        assert_close(read(session, stored), read(original, stored), 0)
    resumed.modelToHost(path)
    assert len(onnx.load(path).graph.initializer) == len(stored)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: popart.SGD({"defaultLearningRate": 0.1}), "must be a tuple"),
        (lambda: popart.SGD({"learningRate": (0.1, True)}), "no hyperparameter 'learningRate'"),
        (lambda: popart.Adam({"defaultMomentum": (0.1, True)}), "no hyperparameter"),
        (lambda: popart.SGD({"defaultLearningRate": (-1, False)}), "not negative"),
        (lambda: popart.SGD({"defaultWeightDecay": (-1, False)}), "not negative"),
        (lambda: popart.SGD({"defaultMomentum": (-1, False)}), "not negative"),
        (lambda: popart.SGD({"defaultDampening": (float("nan"), False)}), "not negative"),
        (lambda: popart.ConstSGD(0), "const learning rate of 0"),
        (lambda: popart.SGD({"defaultVelocityScaling": (0, True)}), "above 0"),
        (lambda: popart.SGD({"lossScaling": (0, False)}), "not 0"),
        (lambda: popart.SGD({"nesterov": (True, True), "defaultDampening": (0.1, True)}), "Nesterov"),
        (
            lambda: popart.SGD({"nesterov": (True, True)}).insertSpecific("a", {"dampening": (0.1, True)}),
            "Nesterov",
        ),
        (lambda: popart.Adam({"defaultBeta2": (1, True)}), "below 1"),
        (lambda: popart.Adam().insertSpecific("a", {"lossScaling": (2, True)}), "no hyperparameter"),
        (lambda: popart.Adam().insertSpecific("a", {"defaultBeta1": (0.5, True)}), "no hyperparameter"),
        (lambda: popart.Adaptive({"defaultAlpha": (-0.1, True)}), "from 0 to 1"),
        (lambda: popart.Adaptive({"defaultEps": (0, False)}), "above 0"),
        (lambda: popart.Adaptive({"defaultLearningRate": (0, True)}), "const learning rate of 0"),
        (lambda: popart.Adaptive().insertSpecific("a", {"momentum": (-1, True)}), "not negative"),
        (lambda: popart.Adaptive(accl3_type=popart.DataType.INT32), "FLOAT16 or UNDEFINED"),
        (lambda: popart.SGD(accumType=popart.DataType.BOOL), "FLOAT16 or UNDEFINED"),
        (lambda: ClipNormSettings(["a"], 0), "above 0"),
        (lambda: session_for(popart.SGD({}, [ClipNormSettings(["x"], 1)])), "'x', which is not a weight"),
    ],
)
def test_bad_hyperparameters(make, message):
    with refused(message):
        make()


def test_an_update_changes_only_values_that_are_not_const():
    paused = {"defaultLearningRate": (0, False)}
    original = popart.SGD(paused)
    session = session_for(original)
    original.insertSpecific("a", {"learningRate": (1, False)})  # too late for the session
    for optimizer, message in [
        (popart.Adam(paused), "class"),
        (popart.Adaptive(paused), "class"),
        (popart.SGD(pyd=paused, accl1Type=popart.DataType.FLOAT16), "accl1_type"),
        (popart.SGD(paused, [ClipNormSettings(["a"], 1)]), "clipping"),
        (original, "specific tensors"),
        (popart.ConstSGD(0.1), "defaultLearningRate was made with isConst=False"),
        (
            popart.SGD({"defaultLearningRate": (1, False), "defaultMomentum": (0.5, True)}),
            "defaultMomentum is const",
        ),
    ]:
        with refused(message):
            session.updateOptimizerFromHost(optimizer)
    run(session, {"x": DATA[0]})
    assert_close(read(session, START), START, 0)


def test_an_update_before_prepare_device_is_uploaded_by_it():
    builder = popart.Builder()
    w = builder.addInitializedInputTensor(np.float32(1))
    session = new_session(builder, [], loss=w, optimizer=popart.SGD({"defaultLearningRate": (1, False)}))
    session.updateOptimizerFromHost(popart.SGD({"defaultLearningRate": (0.25, False)}))
    session.prepareDevice()
    session.weightsFromHost()
    run(session, {})
    assert read(session, {w: np.float32(0)})[w] == 0.75
