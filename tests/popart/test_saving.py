"""Saved models, external weights and exported executables."""

import errno
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import popart
from popart import external_weights
from tests.popart.models import Classifier, assert_close, new_session, read, ready, refused, run

RUNTIME = popart.popart_runtime_error
SAMPLES = Path(__file__).parent / "samples"


def momentum():
    return popart.SGD({"defaultLearningRate": (0.1, True), "defaultMomentum": (0.5, True)})


def trained(model, steps):
    """The weights and velocities that PyTorch's gradients give."""
    weights, velocities = model.weights, dict.fromkeys(model.weights, 0)
    for _ in range(steps):
        gradients = model.gradients(weights, **model.data())
        velocities = {id: 0.5 * v + gradients[id] for id, v in velocities.items()}
        weights = {id: w - 0.1 * velocities[id] for id, w in weights.items()}
    return weights | {f"Accl___{id}": v for id, v in velocities.items()}


def stored(path):
    return {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_external_weights_are_written_back_with_their_state(tmp_path, monkeypatch):
    model, ids = Classifier(), ["fc.1", "fc.0"]
    monkeypatch.chdir(tmp_path)
    model.builder.saveInitializersExternally(ids, "weights")
    monkeypatch.chdir("/")
    session = model.training(momentum())
    for steps in (1, 2):
        run(session, model.data())
        session.modelToHost(tmp_path / "model.onnx")
        session.weightsFromHost()  # which must not undo the step
        expected = trained(model, steps)
        order = [*ids, "Accl___fc.0", "Accl___fc.1"]
        found = np.fromfile(tmp_path / "weights", np.float32)
        assert_close(found, np.concatenate([expected[id].ravel() for id in order]))
        assert_close(stored(tmp_path / "model.onnx"), expected)

    before, later = contents(tmp_path), tmp_path / "later"
    for old, new, message in [("nope", "new", "not exist"), ("weights", "model.onnx", "already exists")]:
        with refused(message, RUNTIME):
            session.updateExternallySavedTensorLocations(tmp_path / old, tmp_path / new)
    with refused("holds the model's external weights"):
        session.modelToHost(tmp_path / "weights")
    run(session, model.data())
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(Path, "write_bytes", lambda *_: (_ for _ in ()).throw(OSError(errno.ENOSPC, "full")))
        session.modelToHost(tmp_path / "model.onnx")
    session.updateExternallySavedTensorLocations(tmp_path / "weights", later / "weights")
    assert (later / "weights").read_bytes() == before["weights"]
    with refused("no initializer is saved in", RUNTIME):
        session.updateExternallySavedTensorLocations(tmp_path / "weights", tmp_path / "new")
    session.modelToHost(later / "model.onnx")
    assert contents(tmp_path) == before

    # A copy of the folder stands alone, and resumes.
    copy, original = shutil.copytree(later, tmp_path / "copy"), contents(later)
    resumed = ready(copy / "model.onnx", ["Accl___fc.0"], loss=model.loss, optimizer=momentum())
    for steps in (3, 4):
        assert_close(run(resumed, model.data())["Accl___fc.0"], trained(model, steps)["Accl___fc.0"])
    (copy / "weights").unlink()
    resumed.modelToHost(copy / "model.onnx")
    assert_close(stored(copy / "model.onnx"), trained(model, 5))
    assert contents(later) == original


def test_a_model_cannot_name_a_file_outside_its_folder(tmp_path, monkeypatch):
    model, path = Classifier(), tmp_path / "models" / "model.onnx"
    model.builder.saveInitializersExternally(["fc.0"], tmp_path / "weights")
    model.builder.saveModelProto(path)
    popart.Builder(path)
    monkeypatch.setattr(external_weights, "_chosen", set())  # as in another process
    for source in (path, path.read_bytes()):
        with refused("outside the model's folder"):
            new_session(source, [model.probs])
    monkeypatch.setenv("POPXL_EXTERNAL_DATA_PATH", str(tmp_path))
    found = run(ready(popart.Builder(path), [model.probs]), model.data())
    assert_close(found[model.probs], model.forward(model.data()["x"]))
    with refused("there is no model file"):
        new_session(str(tmp_path / "nope.onnx"), [model.probs])


def test_another_tools_data_file_is_never_written(tmp_path):
    model, source = Classifier(), tmp_path / "source.onnx"
    proto = onnx.load_from_string(model.builder.getModelProto())
    onnx.save(proto, source, save_as_external_data=True, location="data", size_threshold=0)
    before, session = contents(tmp_path), ready(source, [], loss=model.loss, optimizer=momentum())
    run(session, model.data())
    session.modelToHost(tmp_path / "whole" / "model.onnx")
    session.updateExternallySavedTensorLocations(tmp_path / "data", tmp_path / "split" / "data")
    session.modelToHost(tmp_path / "split" / "model.onnx")
    assert contents(tmp_path) == before
    for folder in ("whole", "split"):
        assert_close(stored(tmp_path / folder / "model.onnx"), trained(model, 1))
    assert (tmp_path / "split" / "data").read_bytes() != before["data"]


def test_an_export_is_one_model_that_sessions_load(tmp_path):
    model, folder = Classifier(), tmp_path / "export"
    folder.mkdir()
    model.builder.saveInitializersExternally(["fc.0"], tmp_path / "weights")
    with refused("IPU model cannot be saved"):
        new_session(model.builder, [model.probs]).compileAndExport(folder)
    offline = {"deviceInfo": popart.DeviceManager().createOfflineIPUDevice({})}
    session = new_session(model.builder, [model.probs], arguments=offline, constantWeights=False)
    doubled = {"fc.0": 2 * model.weights["fc.0"]}
    session.writeWeights(popart.PyWeightsIO(doubled))
    session.compileAndExport(folder)
    assert not offline["deviceInfo"].isAttached
    (file,) = folder.iterdir()
    loaded = new_session(model.builder, [model.probs], constantWeights=False)
    loaded.loadExecutable(folder)
    loaded.prepareDevice()
    (tmp_path / "weights").unlink()
    for each in (loaded, ready(file, [model.probs])):
        found = run(each, model.data())[model.probs]
        assert_close(found, model.forward(model.data()["x"], model.weights | doubled))
    with refused("exported from another model", RUNTIME):
        loaded.loadExecutable(SAMPLES / "momentum-v1.onnx")


@pytest.mark.parametrize("sample", ["momentum-v1.onnx", "external-v1/model.onnx"])
def test_stored_samples_resume(sample):
    """Each is the model of one layer after a step. The first is from the first release."""
    model = Classifier([0])
    session = ready(
        SAMPLES / sample, [], loss=model.loss, optimizer=momentum(), enableStochasticRounding=True
    )
    run(session, model.data())
    assert_close(read(session, trained(model, 2)), trained(model, 2))
