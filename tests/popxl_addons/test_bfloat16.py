"""bfloat16 variables: first values, training, weights files and checkpoints."""

import numpy as np
import pytest
import safetensors.torch
import torch
from ml_dtypes import bfloat16

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.testing import get_all_dtypes
from popxl_addons.initializers import filled, truncated_normal
from popxl_addons.layers import Linear
from tests.base.test_bfloat16 import BITS, EVERY_VALUE, as_tensor, assert_bits
from tests.building import store
from tests.popxl_addons.sessions import counting_session, values_of


def holding(data, dtype=None):
    """A session that only reads its variable `w`."""
    ir = popxl.Ir()
    with ir.main_graph:
        store(w := popxl.variable(data, dtype))
    return addons.TaskSession([], [], {"w": w}, ir=ir)


def test_a_file_from_torch_loads_and_saves_bit_for_bit(tmp_path):
    safetensors.torch.save_file({"w": as_tensor(EVERY_VALUE)}, tmp_path / "theirs.safetensors")
    session = holding(np.zeros_like(EVERY_VALUE))
    with session:
        assert session.load_weights(tmp_path).ok
        assert_bits(*session.run().values())
        saved = safetensors.torch.load_file(session.save_weights(tmp_path / "ours.safetensors"))["w"]
    assert saved.dtype == torch.bfloat16
    np.testing.assert_array_equal(saved.view(torch.int16).numpy().view(np.uint16), BITS)


@pytest.mark.parametrize("dtype", get_all_dtypes(), ids=str)
def test_weights_convert_to_and_from_every_dtype(dtype, tmp_path):
    narrow, other = holding([3, 0, 96], popxl.bfloat16), holding([0.0] * 3, dtype)
    other.load_weights(narrow.save_weights(tmp_path / "w.safetensors"))
    data = other.get_tensor_data(other.state.w)
    assert data.tobytes() == popxl.utils.to_numpy([3.0, 0.0, 96.0], dtype).tobytes()
    narrow.write_variable_data(narrow.state.w, [0] * 3)
    narrow.load_weights({"w": data.real if dtype.is_complex else data})
    assert values_of(narrow) == {"w": [3, 0, 96]}


@pytest.mark.parametrize("value", [np.float32(3.4e38), np.int32(257)])
def test_what_it_cannot_hold_is_refused(value):
    with pytest.raises(addons.WeightsError, match="which bfloat16 cannot"):
        holding(0, popxl.bfloat16).load_weights({"w": value})


def test_float64_weights_are_rounded_once():
    session = holding(0, popxl.bfloat16)
    session.load_weights({"w": np.float64(1 + 2**-8 + 2**-40)})
    assert values_of(session) == {"w": 1 + 2**-7}


@pytest.mark.parametrize("mapped", [False, True])
def test_a_checkpoint_keeps_every_bit(mapped, tmp_path):
    def data(name, values):
        array = np.memmap(tmp_path / name, bfloat16, "w+", shape=BITS.shape) if mapped else values.copy()
        array[...] = values
        return array

    holding(data("a.npy", EVERY_VALUE)).save_checkpoint(tmp_path / "saved")
    resumed = holding(data("b.npy", np.zeros_like(EVERY_VALUE)))
    resumed.load_checkpoint(tmp_path / "saved")
    assert_bits(resumed.get_tensor_data(resumed.state.w))
    with pytest.raises(
        addons.CheckpointError, match=r"is bfloat16\[256, 256\] in the checkpoint, but float16"
    ):
        counting_session({"w": np.zeros(BITS.shape, np.float16)}).load_checkpoint(tmp_path / "saved")


def test_initialisers_round_their_float64_values():
    values = []
    for dtype in (popxl.float64, popxl.bfloat16):
        np.random.seed(0)
        values.append(truncated_normal((100,), dtype).initialiser())
    assert_bits(values[1], torch.from_numpy(values[0]).bfloat16().view(torch.uint16).numpy())
    assert filled((2,), popxl.bfloat16, 0.1).initialiser().tolist() == [0.10009765625] * 2


@pytest.mark.parametrize("storage", ["chip", "deferred", "mapped", "remote"])
def test_a_module_takes_a_step_as_in_torch(storage, ordered_ir, tmp_path):
    x = torch.linspace(-1, 1, 32).reshape(4, 8).bfloat16()
    source = popxl.h2d_stream(x.shape, popxl.bfloat16)
    with addons.deferred_init(storage == "deferred"):
        factories, forward = Linear(5).create_graph(source.spec)
    backward = forward.autodiff(grads_required=[forward.args.weight])
    if storage == "remote":
        buffers = addons.named_variable_buffers(factories)
        variables, loaded = factories.init_remote(buffers), addons.remote.load_remote(buffers)
    else:
        variables = loaded = factories.init(memmap_dir=tmp_path if storage == "mapped" else None)
    call = forward.bind(loaded).call_with_info(ops.host_load(source))
    y = addons.observe("y", call.outputs[0])
    (gradient,) = backward.call(y, args=backward.grad_graph_info.inputs_dict(call))
    ops.scaled_add_(loaded.weight, gradient, b=-0.125)
    if storage == "remote":
        addons.remote.store_remote(buffers, loaded)
    with popxl.Session(ordered_ir) as session, addons.Observations() as seen:
        w = as_tensor(session.get_tensor_data(variables.weight).copy())
        session.run({source: x})
    expected = torch.add(w, x.T @ (x @ w), alpha=-0.125)
    assert not torch.equal(expected, w)
    torch.testing.assert_close(as_tensor(np.array(session.get_tensor_data(variables.weight))), expected)
    assert seen.means()["y"] == pytest.approx((x @ w).double().mean().item(), abs=1e-4)
