"""Weights that differ between replicas, in one process and in two. This file is also what each instance runs."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx

if __name__ == "__main__":
    import popdist

    assert "popart" not in sys.modules

import popart
import popdist.popart
from popart import CommGroup, CommGroupType, VariableRetrievalMode, VariableSettings

R = 4
SETTINGS = {
    "shared": VariableSettings(),
    "pairs": VariableSettings(CommGroup(CommGroupType.Consecutive, 2)),
    "apart": VariableSettings(2, 2, VariableRetrievalMode.AllReplicas),
    "own": VariableSettings(CommGroup(CommGroupType.Ungrouped, 0)),
    "seen": VariableSettings(VariableRetrievalMode.AllReplicas),
}
_rng = np.random.default_rng(0)
START = {id: _rng.standard_normal(s.shapeOnHost([3], R), np.float32) for id, s in SETTINGS.items()}
DATA = _rng.standard_normal((2, 2, R, 3), np.float32)


def model():
    """Its loss is the sum of the squares of x times each weight."""
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [3], "x")
    ids = [builder.addInitializedInputTensor(START[id], own, id) for id, own in SETTINGS.items()]
    y = builder.aiOnnx.mul([x, builder.aiOnnx.sum(ids)])
    (mask,) = builder.aiOnnx.dropout(
        [builder.aiOnnx.tile([x, builder.aiOnnx.constant(np.array([8]))])], 1, 0.5
    )
    loss = builder.aiGraphcore.identityloss([builder.aiOnnx.mul([y, y])], popart.ReductionType.Sum)
    return builder.getModelProto(), y, mask, loss


def weights(session):
    arrays = {id: np.empty((s.numReplicasReturningVariable(R), 3), np.float32) for id, s in SETTINGS.items()}
    session.readWeights(popart.PyWeightsIO(arrays))
    return arrays


def train(options, device, path):
    proto, y, mask, loss = model()
    options.enableGradientAccumulation, options.accumulationFactor = True, 2
    options.accumulationAndReplicationReductionType = popart.ReductionType.Mean
    optimizer = popart.SGD({"defaultLearningRate": (0.01, False), "defaultMomentum": (0.5, True)})
    flow = popart.DataFlow(1, [y, mask])
    session = popart.TrainingSession(proto, flow, loss, optimizer, device, userOptions=options)
    session.prepareDevice()
    session.setRandomSeed(3)
    anchors = session.initAnchorArrays()
    for x in DATA[:, :, options.globalReplicaOffset :][:, :, : options.replicatedGraphCount]:
        session.weightsFromHost()
        session.run(popart.PyStepIO({"x": x}, anchors))
        session.modelToHost(path)
    return session, [anchors[y], anchors[mask]]


def test_groups_train_apart_in_one_process_as_in_two(tmp_path):
    from tests.distributed.launching import popxl_run, reports
    from tests.popart.models import assert_close, new_session, ready, refused, replicated, run

    options, path = popart.SessionOptions(), tmp_path / "one.onnx"
    options.enableReplicatedGraphs, options.replicatedGraphCount = True, R
    session, anchors = train(options, popart.DeviceManager().createCpuDevice(), path)
    groups = {id: s.groups(R) for id, s in SETTINGS.items()}
    rows = {id: [next(i for i, g in enumerate(groups[id]) if r in g) for r in range(R)] for id in groups}
    expected, velocities = {id: w.reshape(-1, 3) for id, w in START.items()}, dict.fromkeys(START, 0)
    for x in DATA:
        gradient = (2 * x * x * sum(w[rows[id]] for id, w in expected.items())).mean(0)
        for id in START:
            velocities[id] = 0.5 * velocities[id] + np.stack([gradient[g].mean(0) for g in groups[id]])
            expected[id] = expected[id] - 0.01 * velocities[id]
    assert_close(weights(session), expected | {id: expected[id][rows[id]] for id in ("apart", "seen")})
    saved = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
    for id, start in START.items():
        assert_close(saved[id], expected[id].reshape(start.shape))
        assert_close(saved["Accl___" + id], velocities[id].reshape(start.shape))

    ended = popxl_run(2, R, __file__, tmp_path, PYTHONWARNINGS="error:the instances:RuntimeWarning")
    assert ended.returncode == 0, ended.stderr
    first, second = reports(tmp_path)
    for index, whole in enumerate(anchors):
        assert_close(np.concatenate([first["anchors"][index], second["anchors"][index]], 1), whole, 0)
    assert first["weights"] == second["weights"] == {id: w.tolist() for id, w in weights(session).items()}
    assert {(tmp_path / f"{name}.onnx").read_bytes() for name in "01"} == {path.read_bytes()}

    session.writeWeights(popart.PyWeightsIO({"apart": START["apart"]}))
    assert_close(weights(session)["apart"], START["apart"][rows["apart"]], 0)
    session.resetHostWeights(path)
    assert_close(weights(session)["apart"], expected["apart"][rows["apart"]])
    with refused("needs 6 elements", popart.popart_runtime_error):
        session.writeWeights(popart.PyWeightsIO({"apart": np.zeros((R, 3), np.float32)}))
    y, x = model()[1], DATA[0, 0]
    found = run(ready(path, [y], ipus=R, **replicated(R)), {"x": x})[y]  # though the weights are constants
    assert_close(found, x * sum(w[rows[id]] for id, w in expected.items()))
    with refused("first axis must be 4"):
        new_session(path, [y], ipus=8, **replicated(8))
    with refused("must divide globalReplicationFactor"):
        new_session(path, [y], ipus=R, enableDistributedReplicatedGraphs=True, **replicated(R))


if __name__ == "__main__":
    stem, options = Path(sys.argv[1], str(popdist.getInstanceIndex())), popart.SessionOptions()
    popdist.popart.configureSessionOptions(options)
    session, anchors = train(options, popdist.popart.getDevice(), stem.with_suffix(".onnx"))
    report = {"anchors": anchors, "weights": weights(session)}
    stem.with_suffix(".json").write_text(json.dumps(report, default=np.ndarray.tolist))
