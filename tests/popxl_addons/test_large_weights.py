"""Arrays that are large enough to be mapped, and to go in several pieces."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

import popxl
import popxl_addons as addons

W = np.arange(700 * 800, dtype=np.float32).reshape(700, 800) % 2039


def session_of(**data):
    ir = popxl.Ir()
    with ir.main_graph:
        state = addons.NamedTensors(**{name: popxl.variable(array) for name, array in data.items()})
        total = addons.host_store(popxl.ops.sum(popxl.ops.cast(state.w, popxl.float32), 0))
    return addons.TaskSession([], [total], state, ir=ir)


def test_checkpoints_load_whole_or_not_at_all_and_then_need_no_file(tmp_path):
    session_of(w=W, z=W + 1).save_checkpoint(tmp_path)
    assert_array_equal(np.load(tmp_path / "model/w.npz")["w"], W, strict=True)
    session = session_of(w=-W, z=-W)
    session.load_checkpoint(tmp_path)
    (tmp_path / "checkpoint.json").unlink()
    np.savez_compressed(tmp_path / "model/w.npz", w=np.zeros_like(W))
    with (tmp_path / "model/z.npz").open("r+b") as file:
        file.seek(W.nbytes // 2)
        file.write(b"damage")
    with pytest.raises(ValueError, match="damaged"):
        session.load_checkpoint(tmp_path)
    assert_array_equal(session.get_named_tensors_data().w, W)
    assert_array_equal(session.get_named_tensors_data().z, W + 1)


def test_a_mapped_file_is_read_in_place_and_can_be_saved_over(tmp_path):
    save_file({"w": W, "b": W.astype("bfloat16"), "n": np.arange(3)}, path := tmp_path / "w.safetensors")
    with session_of(**addons.read_weights(path, mapped=True), extra=W[0]) as session:
        assert session.state.w.memmap is not None
        assert session.state.b.memmap is not None
        session.save_weights(path)
        assert_array_equal(session.run()[session.outputs[0]], W.sum(0))
        assert session.load_weights(path).ok
    assert_array_equal(load_file(path)["w"], W)


def test_a_transform_may_edit_its_array_and_is_called_once(tmp_path):
    save_file({"w": W.T.copy()}, path := tmp_path / "w.safetensors")
    session, names = session_of(w=np.zeros(W.shape, np.float16)), []
    session.load_weights(path, transform=lambda name, a: names.append(name) or np.negative(a, out=a).T)
    assert_array_equal(session.get_named_tensors_data().w, -W)
    assert_array_equal(load_file(path)["w"], W.T)
    assert names == ["w"]
