"""A call with the wrong kind of argument says what it wanted, and names the user's line."""

import dataclasses
import re

import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from popxl._ir.tensor.base import _INSTEAD
from popxl.errors import CoreError
from popxl.transforms import autodiff
from popxl_addons.layers import Linear
from tests.building import floats, refused, store


def session(x, **settings):
    ops.relu(x)
    return popxl.Session(x.ir, **settings)


def ragged_variable():
    return popxl.variable(popxl.DeferredData((2,), popxl.float32, lambda: [[1], [1, 2]]))


def branches(x, graph):
    return ops.conditional_with_info(popxl.constant(True), graph, graph, [x], [x])


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda x, g: autodiff(g, grads_required=0), TypeError, "grads_required must be a list"),
        (lambda x, g: autodiff(g, called_graphs_grad_info=[autodiff(g)]), TypeError, "must be a dict"),
        (lambda x, g: ops.call_with_info(g, x).parent_input(x), TypeError, "must be an integer"),
        (lambda x, g: ops.repeat_with_info(g, 1, x).parent_input(x), TypeError, "must be an integer"),
        (lambda x, g: branches(x, g).graph_to_parent_input_index(None), TypeError, "must be an integer"),
        (lambda x, g: session(x).get_tensors_data(x), TypeError, "get_tensor_data reads one"),
        (lambda x, g: session(x).write_variable_data([x], 1), TypeError, "only a Variable"),
        (
            lambda x, g: popxl.remote_buffer((), x.dtype).validate_tensor_matches_buffer(1),
            TypeError,
            "a tensor",
        ),
        (lambda x, g: session(x, options=x.ir.options), TypeError, "must be a popxl.CompilationOptions"),
        (lambda x, g: session(x, manager="cpu"), TypeError, "must be a popxl.backends.DeviceManager"),
        (
            lambda x, g: session(ragged_variable()).__enter__(),
            ValueError,
            "initialiser of the variable made at",
        ),
        (lambda x, g: popxl.custom_op(ops.relu).gradient(0), TypeError, "must be a function"),
        (
            lambda x, g: popxl.custom_op(lambda t: t + popxl.graph_input(**t.spec))(x),
            CoreError,
            "graph_input",
        ),
        (lambda x, g: popxl.custom_op(lambda t: popxl.graph_output(-t) or t)(x), CoreError, "graph_output"),
        (lambda x, g: x.strides([-1]), ValueError, "negative size"),
        (lambda x, g: popxl.create_seeds(1, -2), ValueError, "cannot be negative"),
    ],
)
def test_the_error_names_the_cause(ir, misuse, error, message):
    (x,) = floats(1)
    with refused(error, message):
        misuse(x, ir.create_graph(ops.relu, x))


def source():
    return popxl.h2d_stream((), popxl.float32)


def sink():
    return popxl.d2h_stream((), popxl.float32)


@pytest.mark.parametrize(
    "use",
    [ops.relu, lambda given: ops.concat([given]), lambda given: floats(1)[0] + given],
    ids=["operand", "list", "operator"],
)
@pytest.mark.parametrize(
    ("given", "hint"),
    [
        (lambda x, g: ops.call(g, x), r"Unpack it, as in `\(y,\) ="),
        (lambda x, g: [x, x], "pick one of its 2 items"),
        (lambda x, g: ops.call_with_info(g, x), "its `outputs`"),
        (lambda x, g: source(), "ops.host_load"),
        (lambda x, g: sink(), "ops.host_store"),
        (lambda x, g: popxl.remote_buffer((), x.dtype), "ops.remote_load"),
        (lambda x, g: x.spec, "ops.init"),
    ],
)
def test_the_hint_follows_what_was_given_for_a_tensor(ir, use, given, hint):
    (x,) = floats(1)
    with refused(TypeError, hint) as caught:
        use(given(x, ir.create_graph(ops.relu, x)))
    assert "popxl.constant" not in str(caught.value)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: ops.relu(1.5), "not float. popxl.constant"),
        (lambda x: ops.relu(np.ones(2)), "not ndarray. popxl.constant"),
        (lambda x: ops.relu(None), "not NoneType\n"),
        (lambda x: x + "1", "host data must be numbers"),
        (lambda x: source() @ x, "not HostToDeviceStream. ops.host_load"),
        (lambda x: ops.host_store(x, sink()), r"swapped\? The order is host_store\(d2h_stream, t\)"),
        (lambda x: ops.cast(popxl.float16, x), r"swapped\? The order is cast\(t, data_type\)"),
        (lambda x: ops.add(1, x), "not int. popxl.constant"),
        (lambda x: ops.softmax(x), r"^softmax: missing 1 .*'axis'\n  usage: softmax\(t, axis\)"),
        (lambda x: ops.reshape(x, 1, 1), r"^reshape: takes 2 .*\n  usage: reshape\(t, shape\)"),
        (lambda x: x.reshape(1, 1), "reshape takes one shape"),
        (lambda x: x.reshape_(1, 1), "reshape_ takes one shape"),
        (lambda x: x.transpose(0, 1), "transpose takes one permutation"),
        (lambda x: x.transpose_(0, 1), "transpose_ takes one permutation"),
    ],
)
def test_a_call_in_the_wrong_form_shows_the_right_one(ir, misuse, message):
    with refused(TypeError, message):
        misuse(*floats(1))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x, factories, graph: ops.call(graph, x), r"\.bind\(variables\)\.call"),
        (lambda x, factories, graph: autodiff(graph), "its `graph`"),
        (lambda x, factories, graph: ops.call((factories, graph), x), "factories, graph ="),
        (lambda x, factories, graph: ops.repeat(graph.bind(factories.init()), 2, x), r"`\.call"),
        (lambda x, factories, graph: x @ factories.weight, "create_tensor"),
        (lambda x, factories, graph: ops.relu(factories), "Its `init`"),
        (lambda x, factories, graph: ops.relu(factories.init()), "by its name"),
        (lambda x, factories, graph: Linear(2)((x,)), "Linear needs a tensor, not tuple. Unpack it"),
    ],
)
def test_the_objects_of_addons_have_hints(ir, misuse, message):
    (x,) = floats([1, 2])
    with refused(TypeError, message):
        misuse(x, *Linear(2).create_graph(x))


@pytest.mark.parametrize(("transfers", "ending"), [(1, "(2,)"), (3, "(num_host_transfers, *stream.shape)")])
def test_a_wrong_shape_names_only_the_leading_axes_that_there_are(ir, transfers, ending):
    ir.num_host_transfers = transfers
    stream = popxl.h2d_stream((2,), popxl.float32)
    store(ops.host_load(stream))
    with popxl.Session(ir) as running, refused(ValueError, re.escape(ending) + "\n"):
        running.run({stream: np.ones(5)})


@pytest.mark.parametrize(
    ("of_options", "name", "meant"),
    [
        (False, "num_host_transfer", "num_host_transfers"),
        (False, "numHostTransfers", "num_host_transfers"),
        (False, "replication", "replication_factor"),
        (True, "numIoTiles", "numIOTiles"),
        (True, "engine_options", "engineOptions"),
    ],
)
def test_a_misspelt_setting_is_stored_with_a_warning(ir, of_options, name, meant):
    owner = ir.options if of_options else ir
    before = getattr(owner, meant)
    with pytest.warns(RuntimeWarning, match=rf"no setting {name}, .* Did you mean {meant}\?") as caught:
        setattr(owner, name, 3)
    assert [warning.filename for warning in caught] == [__file__]
    assert (getattr(owner, name), getattr(owner, meant)) == (3, before)


@pytest.mark.filterwarnings("error")
def test_other_attributes_are_set_in_silence(ir):
    for name in ("name", "num", "replica_names", "_replication_factor", "num_host_transfers"):
        setattr(ir, name, 3)
    for option in dataclasses.fields(popart.SessionOptions):
        setattr(ir.options, option.name, getattr(popart.SessionOptions(), option.name))
    assert (ir.name, ir.num_host_transfers, ir.options.enableReplicatedGraphs) == (3, 3, False)


@pytest.mark.parametrize(
    ("mistake", "error", "advice"),
    [
        (lambda t: 1 if ops.sum(t) else 0, ValueError, "ops.where .* ops.conditional"),
        (lambda t: 1 if ops.greater(t, t) else 0, ValueError, "ops.where .* ops.conditional"),
        (lambda t: ops.where(t == 1, t, t), TypeError, "ops.equal"),
        (lambda t: t.sum(), AttributeError, r"ops.sum\(t"),
        (lambda t: t.view(2), AttributeError, "reshape_"),
        (lambda t: t.item(), AttributeError, "host_store"),
    ],
)
def test_habits_from_numpy_and_pytorch_get_advice(mistake, error, advice):
    with popxl.Ir().main_graph, refused(error, advice):
        mistake(popxl.variable([1.0, 2.0]))


def test_the_advice_names_ops_that_exist():
    assert {name for text in _INSTEAD.values() for name in re.findall(r"ops\.(\w+)", text)} <= set(
        ops.__all__
    )


def test_an_optional_tensor_can_be_tested_for_as_in_graphcores_popxl():
    with popxl.Ir().main_graph:
        assert popxl.variable([0.0, 0.0]) and popxl.variable([False, False])
        assert not hasattr(popxl.variable(1.0), "numpy")
