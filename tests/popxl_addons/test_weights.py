import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import popxl
import popxl_addons as addons
from tests.building import store
from tests.popxl_addons.sessions import counting_session, values_of

W = np.float32([[1.5, -2, 0.25], [4, 5, 384]])  # exact in every float type here
B = np.float32([1, 2, 3])


@pytest.fixture
def session():
    return counting_session({"fc.w": np.zeros_like(W), "fc.b": np.zeros_like(B)})


def test_saved_weights_are_current_and_open_with_the_library(tmp_path):
    session = counting_session({"fc.w": W, "step": np.int32(3), "é": np.zeros((0, 2), np.float16)})
    with session:
        session.run()
        path = session.save_weights(f"{tmp_path}/new/", metadata={"note": 'a "b"'})
    assert os.listdir(tmp_path / "new") == [path.name] == ["model.safetensors"]
    stored = load_file(path)
    assert_array_equal(stored["fc.w"], W + 1, strict=True)
    assert_array_equal(stored["step"], np.int32(4), strict=True)
    assert safe_open(path, "np").metadata() == {"format": "pt", "note": 'a "b"', "popxl_weights_version": "1"}
    (tmp_path / "usual").touch()
    assert path.stat().st_mode == (tmp_path / "usual").stat().st_mode
    assert session.load_weights(path).loaded == ["fc.w", "step", "é"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "float8_e4m3fn", "float8_e5m2"])
def test_any_float_type_loads_into_an_attached_session(dtype, session, tmp_path):
    w = W.astype(dtype)
    save_file({"fc.w": w, "fc.b": B.astype(dtype)}, tmp_path / "w.safetensors")
    assert addons.read_weights(tmp_path)["fc.w"].dtype == w.dtype
    with session:
        assert session.load_weights(tmp_path).ok
        session.run()
    assert values_of(session) == {"fc.w": (w.astype(np.float32) + 1).tolist(), "fc.b": [2, 3, 4]}


def test_float8_variables_make_the_round_trip(ir, tmp_path):
    w = popxl.variable(B, popxl.float8_143)
    store(w)
    session = popxl.Session(ir)
    path = addons.save_weights(session, {"w": w}, tmp_path / "w.safetensors")
    assert addons.read_weights(path)["w"].astype(np.float32).tolist() == [1, 2, 3]
    addons.load_weights(session, {"w": w}, {"w": -B})
    assert session.get_tensor_data(w).view(ml_dtypes.float8_e4m3fnuz).tolist() == [-1, -2, -3]
    addons.load_weights(session, {"w": w}, path)
    assert session.get_tensor_data(w).view(ml_dtypes.float8_e4m3fnuz).tolist() == [1, 2, 3]
    with pytest.raises(addons.WeightsError, match="value -inf"):
        addons.load_weights(session, {"w": w}, {"w": np.float32([1, -np.inf, 3])})


def test_weights_that_are_named_like_an_index_open(session, tmp_path):
    path = counting_session({"fc.w": W, "fc.b": B}).save_weights(tmp_path / "weights.json")
    session.load_weights(path)
    assert values_of(session) == {"fc.w": W.tolist(), "fc.b": B.tolist()}


def write_shards(directory):
    """As Hugging Face's cache holds a sharded model: links to blobs, beside an index."""
    (directory / "snapshot").mkdir()
    shards = {"model-00001-of-00002.safetensors": {"model.dense.weight": W.T.astype("bfloat16", order="C")}}
    shards["model-00002-of-00002.safetensors"] = {"model.dense.bias": B.astype("float16"), "model.mask": B}
    for number, (name, arrays) in enumerate(shards.items()):
        save_file(arrays, directory / f"blob{number}")
        (directory / "snapshot" / name).symlink_to(f"../blob{number}")
    index = directory / "snapshot" / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {key: name for name in shards for key in shards[name]}}))
    return index


def test_shards_load_under_other_names_and_layouts(session, tmp_path):
    rename = {"model.dense.weight": "fc.w", "model.dense.bias": "fc.b", "model.mask": None}
    index = write_shards(tmp_path)
    session.load_weights(index.parent, rename=rename, transform=lambda name, array: array.T)
    assert values_of(session) == {"fc.w": W.tolist(), "fc.b": B.tolist()}
    with pytest.raises(ValueError, match="are renamed to same"):
        session.load_weights(index, rename=lambda name: "same")


def test_strict_loading_reports_everything_and_changes_nothing():
    zeros = {
        "w": np.zeros_like(W),
        "b": np.zeros_like(B),
        "half": np.float16(0),
        "n": np.int32(0),
        "c": B * 0,
    }
    session = counting_session(zeros)
    before = values_of(session)
    arrays = {"w": W.T, "b": B, "half": np.array(1e6, "bfloat16"), "n": np.float32(0.5), "extra": B}
    with pytest.raises(addons.WeightsError, match=r"w is stored as \[3, 2\].*its transpose") as refusal:
        session.load_weights(arrays)
    assert __file__ in str(refusal.value)
    assert values_of(session) == before

    report = session.load_weights(arrays, strict=False)
    assert report == refusal.value.report
    assert (report.loaded, report.missing, report.unexpected) == (["b"], ["c"], ["extra"])
    assert (report.misshapen, list(report.mistyped)) == ({"w": ((3, 2), (2, 3))}, ["half", "n"])
    assert values_of(session) == {**before, "b": [1, 2, 3]}


def test_weights_with_no_matching_name_are_refused_even_if_not_strict(session):
    with pytest.raises(addons.WeightsError, match="No name matches"):
        session.load_weights({"model.fc.w": W, "model.fc.b": B}, strict=False)


@pytest.mark.parametrize("prefix", ["", "model."])
def test_a_tied_variable_loads_under_any_of_its_names(prefix, ir):
    w, scratch = popxl.variable(B * 0, name="table"), popxl.variable(B)
    w.aliases, scratch.persistent = ("head",), False
    store(w + scratch)
    session, named = popxl.Session(ir), {f"{prefix}table": w, "scratch": scratch}
    for number, names in enumerate([["table"], ["head"], ["head", "table"]], 1):
        report = addons.load_weights(session, named, {prefix + name: B * number for name in names})
        assert (report.loaded, session.get_tensor_data(w)[0]) == ([f"{prefix}table"], number)
    with pytest.raises(addons.WeightsError, match="head are tied, but stored with different values"):
        addons.load_weights(session, named, {f"{prefix}table": B, f"{prefix}head": -B})
    assert (session.get_tensor_data(w)[0], session.get_tensor_data(scratch)[0]) == (3, 1)
    addons.load_weights(session, named, {f"{prefix}table": B, "scratch": -B})
    assert session.get_tensor_data(scratch)[0] == -1


def test_one_variable_under_two_keys_is_a_tie(ir):
    w = popxl.variable(B * 0)
    store(w)
    session = popxl.Session(ir)
    assert addons.load_weights(session, {"a": w, "b": w}, {"b": B}).loaded == ["a", "b"]
    report = addons.load_weights(session, {"a": w, "b": w}, {"a": 2 * B, "b": 3 * B}, strict=False)
    assert (report.conflicting, session.get_tensor_data(w)[0]) == ({"a": ["a", "b"]}, 1)


def test_casts_keep_infinities_and_whole_numbers_but_never_wrap():
    session = counting_session({"mask": np.float16([0, 0]), "ids": np.int32([0, 0])})
    session.load_weights({"mask": np.float32([-np.inf, 0.1]), "ids": np.int64([-5, 7])})
    assert values_of(session) == {"mask": [-np.inf, float(np.float16(0.1))], "ids": [-5, 7]}
    assert "2049" in session.load_weights({"mask": np.int64([2048, 2049])}, strict=False).mistyped["mask"]
    assert "4294967296" in session.load_weights({"ids": np.int64([0, 2**32])}, strict=False).mistyped["ids"]


def test_a_file_cut_at_any_length_is_refused(session, tmp_path):
    path = tmp_path / "w.safetensors"
    save_file({"fc.w": W, "fc.b": B}, path)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(addons.WeightsError, match="cut short"):
            session.load_weights(path, strict=False)
    assert values_of(session)["fc.b"] == [0, 0, 0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("pytorch_model.bin", b"PK\x03\x04" + bytes(40), "pickle"),
        ("model.safetensors", b"version git-lfs/spec/v1\noid sha256:0\n", "git lfs pull"),
        ("model.safetensors.index.json", b'{"weight_map": {"a"', "not an index"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../a.safetensors"}}', "outside"),
    ],
)
def test_other_files_are_explained(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(addons.WeightsError, match=message):
        addons.read_weights(tmp_path / name)


def test_absent_and_ambiguous_files_are_explained(tmp_path):
    with pytest.raises(FileNotFoundError, match="no safetensors files"):
        addons.read_weights(tmp_path)
    index = write_shards(tmp_path)
    (tmp_path / "blob1").rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="00002-of"):
        addons.read_weights(index)
    index.unlink()
    with pytest.raises(addons.WeightsError, match="Name one of its files"):
        addons.read_weights(index.parent)


def test_a_newer_format_is_refused(tmp_path):
    save_file({"b": B}, tmp_path / "model.safetensors", {"popxl_weights_version": "2"})
    with pytest.raises(addons.WeightsError, match="version 2"):
        addons.read_weights(tmp_path)


def test_a_failed_save_keeps_the_previous_file(session, tmp_path):
    path = session.save_weights(tmp_path)
    before = path.read_bytes()
    with pytest.raises(TypeError):
        session.save_weights(path, metadata={"epoch": object()})
    assert (os.listdir(tmp_path), path.read_bytes()) == ([path.name], before)


def test_the_stored_sample_opens(session):
    session.load_weights(Path(__file__).parent / "samples" / "weights-v1.safetensors")
    assert values_of(session) == {"fc.w": W.tolist(), "fc.b": B.tolist()}
