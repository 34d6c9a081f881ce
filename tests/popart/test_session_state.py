"""Random state, cycle counts, anchors of weights, and the options that move tensors."""

import numpy as np
import pytest

import popart
import popxl
from popart import AnchorReturnType, TensorLocation, TensorStorage
from tests.importers.onnx.running import normal
from tests.popart.models import (
    Classifier,
    accumulating,
    assert_close,
    new_session,
    read,
    ready,
    refused,
    replicated,
    run,
)

RUNTIME = popart.popart_runtime_error


def test_the_seed_and_the_rng_state_resume():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT16", [64], "x")
    (dropped,) = builder.aiOnnx.dropout([x], 1, 0.5)
    rounded, loss = builder.aiOnnx.mul([x, x]), builder.aiGraphcore.identityloss([dropped])
    options = {"enableStochasticRounding": True, "enableLoadAndOffloadRNGState": True, **replicated(2)}
    session = ready(builder, [dropped, rounded], 1, 2, loss, **options)

    def steps(count):
        return [
            np.stack(list(run(session, {x: normal(2, 64).astype(np.float16)}).values())) for _ in range(count)
        ]

    for get, set in (
        (session.getRNGState, session.setRNGState),
        (session.getRandomSeed, session.setRandomSeed),
    ):
        steps(1)
        saved, (first, second) = get(), steps(2)
        assert (first != second).any(axis=-1).all()
        set(saved)
        assert get() == saved
        again = steps(1)
        get()  # which changes nothing
        assert_close([*again, *steps(1)], [first, second], 0)
    with refused("four uint32", RUNTIME):
        session.setRNGState([1, 2, 3])

    plain = new_session(builder, [rounded])
    with pytest.warns(RuntimeWarning, match="nothing in the session is random") as caught:
        assert (plain.setRandomSeed(5), plain.getRandomSeed()) == (None, 0)
    assert len(caught) == 2
    for call in (plain.getRNGState, lambda: plain.setRNGState([0] * 4)):
        with refused("enableLoadAndOffloadRNGState", RUNTIME):
            call()


def test_the_cycle_count_is_the_estimate():
    model, kinds = Classifier([0]), set(popart.Instrumentation)
    options = {"instrumentWithHardwareCycleCounter": True, "hardwareInstrumentations": kinds}
    session = ready(model.builder, [model.probs], 4, **options)
    with refused("call run before", RUNTIME):
        session.getCycleCount()
    run(session, model.data(4))
    assert session.getCycleCount() == session.profile().cycles > 3 * session.getCycleCount("inner_0") > 0
    assert session.getSummaryReport(resetProfile=False) == session.getSummaryReport()
    with refused("no cycle counter 'inner_1'", RUNTIME):
        session.getCycleCount("inner_1")
    with refused("instrumentWithHardwareCycleCounter", RUNTIME):
        new_session(model.builder, [model.probs]).getCycleCount()


def test_without_compile_engine_compiling_waits():
    builder = popart.Builder()
    y = builder.aiOnnx.tanh([builder.addInputTensor("FLOAT", [2**15, 2**15])])
    session = new_session(builder, [y], compileEngine=False)
    session.prepareDevice()
    with pytest.raises(popart.OutOfMemoryException):
        session.weightsFromHost()


@pytest.mark.parametrize("factor", [1, 3])
def test_anchors_of_a_weight_its_accumulator_and_a_constants_gradient(factor):
    builder, w, c = popart.Builder(), normal(2), normal(2, seed=1)
    ids = builder.addInputTensor("FLOAT", [2], "x"), builder.addInitializedInputTensor(w, "w")
    constant = builder.aiOnnx.constant(c)
    product = builder.aiOnnx.mul([builder.aiOnnx.mul(ids), builder.aiOnnx.neg([constant])])
    loss = builder.aiGraphcore.identityloss([product], popart.ReductionType.Sum)
    names = ["w", "UpdatedVar___w", "Gradient___" + constant] + ["Accum___w"] * (factor > 1)
    session = ready(builder, names, 2, 2, loss, **accumulating(factor), **replicated(2))
    data = normal(2, factor, 2, 2, seed=2)
    found = run(session, {"x": data, "w": "an initializer among the inputs is ignored"})
    for batch, x in enumerate(data):
        updated = w + 0.1 * c * x.sum((0, 1))
        expected = [updated if factor == 1 else w, updated, -x * w, -c * x.cumsum(0)]
        for name, value in zip(names, expected, strict=False):
            assert_close(found[name][batch].reshape(x.shape), np.broadcast_to(value, x.shape))
        w = updated
    with refused("needs a weight, which 'x' is not"):
        new_session(builder, ["UpdatedVar___x"], loss=loss)


def test_a_float32_loss_scale_may_exceed_float16():
    builder, w, labels = popart.Builder(), normal(16, 4).astype(np.float16), np.arange(16, dtype=np.int32) % 4
    probs = builder.aiOnnx.softmax([builder.addInitializedInputTensor(w, "w")])
    loss = builder.aiGraphcore.nllloss([probs, builder.addInputTensor("INT32", [16], "labels")])
    loss = builder.aiOnnx.mul([loss, builder.aiOnnx.constant(np.float16(2))])
    optimizer = popart.ConstSGD(1, loss_scaling=2**17)
    session = ready(
        builder, [loss, "Gradient___w"], loss=loss, optimizer=optimizer, ensureFp32LossScaleTensor=True
    )
    found, p = run(session, {"labels": labels}), np.exp(np.float32(w))
    p /= p.sum(1, keepdims=True)
    gradient = (p - np.eye(4)[labels]) / 8
    assert_close(found[loss], np.float16(-2 * np.log(p[range(16), labels]).mean()), 2e-3)
    assert_close(np.float32(found["Gradient___w"]) / 2**17, gradient, 1e-3)
    assert_close(read(session, {"w": w})["w"], w - gradient, 2e-3)


def test_locations_and_overlap_move_the_estimate_and_no_value(tmp_path):
    model = Classifier([0] * 4, width=96)
    off, sharded = TensorStorage.OffChip, popart.ReplicatedTensorSharding.On
    settings, common = popart.TensorLocationSettings, {**accumulating(2), **replicated(2), "numIOTiles": 32}
    overlapped = AnchorReturnType("All", popart.TileSet.IO, popart.ExchangeStrategy.OverlapInnerLoop)

    def session(art=AnchorReturnType("All"), **options):  # noqa: B008
        return new_session(
            model.builder, {model.probs: art}, 1, 2, model.loss, popart.Adam(), **common, **options
        )

    def estimate(**options):
        profile = session(**options).profile()
        return profile.cycles, profile.ipus

    moves = {
        f"{kind}TensorLocationSettings": settings(off) for kind in ("weight", "activation", "accumulator")
    }
    moves["optimizerStateTensorLocationSettings"] = settings(TensorLocation(off, sharded))
    moves["tensorLocationSettingsOverride"] = {"Accl1___fc.0": TensorLocation(off)}
    moves["art"] = overlapped
    plain, moved = session(), session(**moves)
    base = plain.profile().cycles, plain.profile().ipus
    for name, value in moves.items():
        assert estimate(**{name: value}) != base, name
    assert estimate(weightTensorLocationSettings=settings(off, 10**6)) == base
    results = []
    for each in (plain, moved):
        each.prepareDevice()
        each.weightsFromHost()
        like = model.weights | {"Accl1___fc.0": model.weights["fc.0"]}
        results.append([run(each, model.data(2, 2)) for _ in range(2)][1] | read(each, like))
    assert_close(*results)
    popxl.export_poplar(moved.ir, tmp_path / "step")
    assert any("addRemoteBuffer" in file.read_text() for file in tmp_path.rglob("*.cpp"))


def test_an_assigned_weight_keeps_each_replicas_value_from_arrays_to_callbacks():
    builder, every = popart.Builder(), popart.VariableSettings(popart.VariableRetrievalMode.AllReplicas)
    w = builder.addInitializedInputTensor(np.float32([1]), every, "w")
    total = builder.aiOnnx.add([w, builder.addInputTensor("FLOAT", [1], "x")])
    builder.aiGraphcore.copyvarupdate([w, total])
    both = builder.aiGraphcore.replicatedallreduce([total])
    session, last = ready(builder, [both], 2, 2, **replicated(2)), np.zeros(1, np.float32)
    assert run(session, {"x": np.float32([[1, 10], [2, 20]])})[both].ravel().tolist() == [13, 13, 35, 35]
    session.run(popart.PyStepIOCallback(lambda *_: np.float32([100]), str, lambda _: last, str))
    assert read(session, {w: np.zeros(2, np.float32)})[w].tolist() == [204, 231]
    assert last == 435


def test_an_overlapped_input_moves_the_estimate_and_no_value():
    cycles, x = set(), normal(2, 8, 8)
    for settings in ((), (popart.TileSet.IO, popart.ExchangeStrategy.OverlapInnerLoop)):
        builder = popart.Builder()
        id = builder.addInputTensor(popart.TensorInfo(x[0]), popart.InputSettings(*settings))
        y = builder.aiOnnx.matmul([id, id])
        session = ready(builder, [y], 2, numIOTiles=32)
        assert_close(run(session, {id: x})[y], x @ x)
        cycles.add(session.profile().cycles)
    assert len(cycles) == 2
