"""Trees, optimisers and checkpoints take any text as a name."""

import os
import unicodedata

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl_addons.optimizers import SGD, Adam
from tests.popxl_addons.sessions import counting_session, values_of

NAMES = [
    *("onnx::MatMul_7", "<random seed>", "/layer/0/w", "../../escaped", "..", ".", "", "a..b", ".hidden"),
    *("a", "a.b", "a.b.c", "a.exp_avg", "W", "w", "é", unicodedata.normalize("NFD", "é"), "重み"),
    *("a/b", "a%2Fb", "a\\b", "w~", "new\nline", "nul\0", "w[0]", "*", "7", "-1", "x" * 300, "/" * 25_000),
    *("keys", "map", "copy", "_map", "self", "tensors", "init", "state"),
]
NUMBERED = {name: float(number) for number, name in enumerate(NAMES, 1)}


def test_a_tree_gives_each_name_back():
    tree = addons.NamedTensorData.from_dict(NUMBERED)
    assert tree.to_dict() == tree.copy().to_dict() == {name: tree[name] for name in NAMES} == NUMBERED
    assert addons.NamedTensorData.pack(*tree.unpack()).to_dict() == NUMBERED
    assert {name: tree.pop(name) for name in NAMES} == NUMBERED and not tree.to_dict()


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_checkpoint_keeps_each_name_in_its_own_folder(has_manifest, tmp_path):
    saved = NUMBERED | {"\udcff": 0.5}
    if not has_manifest:
        del saved["/" * 25_000]  # too long for a zip file, so only the manifest has it
    checkpoint = tmp_path / "deep/er/run"
    counting_session(saved).save_checkpoint(checkpoint)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.parent for path in files} == {checkpoint, checkpoint / "model"}
    # So that a copy on a file system that ignores case and accents' encodings has them all.
    assert len({unicodedata.normalize("NFC", path.name).lower() for path in files}) == len(saved) + 2
    if not has_manifest:
        (checkpoint / "checkpoint.json").unlink()
    session = counting_session(dict.fromkeys(saved, 0.0))
    session.load_checkpoint(checkpoint, "error")
    assert values_of(session) == saved


def test_a_weights_file_keeps_each_name(tmp_path):
    session = counting_session(dict.fromkeys(NAMES, 0.0))
    session.load_weights(counting_session(NUMBERED).save_weights(tmp_path))
    assert values_of(session) == NUMBERED


class Sum(addons.Module):
    def build(self):
        weights = [self.add_variable_input(name, lambda n=n: np.float32(n)) for name, n in NUMBERED.items()]
        return sum(weights[1:], weights[0])


def test_a_modules_variables_may_be_mapped_files(tmp_path):
    ir = popxl.Ir()
    with ir.main_graph:
        factories, graph = Sum().create_graph()
        variables = factories.init(memmap_dir=tmp_path / "deep/er")
        total = addons.host_store(graph.bind(variables).call()[0])
    assert len(os.listdir(tmp_path / "deep/er")) == len(NAMES) == len(list(tmp_path.rglob("*.npy")))
    with addons.TaskSession([], [total], variables, ir=ir) as session:
        assert session.run()[total] == sum(NUMBERED.values())
        session.save_checkpoint(tmp_path / "run")
    restored = counting_session(dict.fromkeys(NAMES, 0.0))
    restored.load_checkpoint(tmp_path / "run", "error")
    assert values_of(restored) == NUMBERED


@pytest.mark.parametrize("kind", [SGD, Adam])
def test_an_optimiser_trains_and_resumes_as_under_plain_names(kind, tmp_path):
    def train(names, resume):
        ir = popxl.Ir()
        with ir.main_graph, popxl.in_sequence():
            weights = {
                name: popxl.variable(n, name=name) for name, n in zip(names, NUMBERED.values(), strict=True)
            }
            settings = {"momentum": 0.9} if kind is SGD else {}
            optimiser = kind(weights, lr=0.1, overrides={names[NAMES.index("w[0]")]: {"lr": 0.5}}, **settings)
            optimiser.step({name: w * w for name, w in weights.items()})
        state = addons.NamedTensors(model=addons.NamedTensors.from_dict(weights), optimiser=optimiser.state)
        with addons.TaskSession([], [], state, ir=ir) as session:
            session.load_checkpoint(tmp_path, "error") if resume else session.run()
            session.save_checkpoint(tmp_path)
            session.run()
        return [session.get_tensor_data(w).item() for w in weights.values()]

    plain = train([f"w{number}" for number in range(len(NAMES))], resume=False)
    assert train(NAMES, resume=False) == train(NAMES, resume=True) == plain
