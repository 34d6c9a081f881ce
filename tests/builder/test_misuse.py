"""A call with the wrong kind of argument says what it wanted, and names the user's line."""

import pytest

import popxl
from popxl import ops
from popxl.errors import CoreError
from popxl.transforms import autodiff
from tests.building import floats, refused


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
