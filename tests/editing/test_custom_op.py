import pytest

import popxl
from popxl import ops
from popxl.errors import CoreError
from popxl.transforms import autodiff
from tests.building import floats, kinds, refused, spec, store, values


def gradients(function, *arguments):
    graph = popxl.gir().create_graph(function, *arguments)
    seeds, info = [1] * len(graph.outputs), autodiff(graph)
    return ops.call(info.graph, *seeds, inputs_dict=info.inputs_dict(ops.call_with_info(graph, *arguments)))


def with_rule(function, rule):
    op = popxl.custom_op(function)
    op.gradient(rule)
    return op


@popxl.custom_op
def affine(x, graph, scale=2):
    """Scale and shift."""
    return x * x * scale + graph


def test_an_op_is_one_node_and_is_differentiated_by_default(ir):
    x, b = floats(3, 1)
    with popxl.ipu(2):
        y = affine(x, graph=b, scale=5)
    assert (kinds(ir.main_graph), len(ir.graphs), y.ipu, x.ipu) == (["custom.affine"], 1, 2, 2)
    assert (affine.__name__, affine.__doc__) == ("affine", "Scale and shift.")
    assert "'scale': 5" in str(ir.main_graph)
    assert values(y, *gradients(affine, x, b)) == [46, 12, 1]


def test_tensors_may_sit_in_containers_and_results_may_be_several_or_none(ir, capfd):
    x, y, z = floats(1, 2, 4)
    op = popxl.custom_op(lambda pair, table, *rest: [pair[0] - pair[1], table["k"][0] + rest[0]])
    assert popxl.custom_op(lambda t: ops.print_tensor(t, "seen") is None or None)(x) is None
    assert values(*op((x, y), {"k": [z], "n": 3}, x)) == [-1, 5]
    assert "seen" in capfd.readouterr().err


def test_a_method_can_be_an_op(ir):
    class Layer:
        factor = 3

        @popxl.custom_op
        def scale(self, x):
            return x * self.factor

        @scale.gradient
        def _(g, y, self, x):
            return g * -self.factor

    (x,) = floats(2)
    assert values(Layer().scale(x), *gradients(lambda t: Layer().scale(t), x)) == [6, -3]


@pytest.mark.parametrize(
    "rule",
    [
        lambda g, y, a, n, rest: (g * y, [g * n, g * a]),
        lambda g, y, a, n, rest: {"rest": (g * n, g * a), "a": g * y},
    ],
)
def test_a_rule_hides_the_body_writes_included(ir, rule):
    op = with_rule(lambda a, n, rest: ops.add_(a * n, rest[0] + rest[1]), rule)
    assert values(*gradients(lambda a, b, c: op(a, 7, [b, c]), *floats(2, 3, 4))) == [21, 7, 2]


def test_the_rule_of_an_identity_is_kept_and_can_be_differentiated(ir):
    op = with_rule(lambda x: x, lambda g, y, x: g * x * x)
    (x,) = floats(3)
    assert values(op(x), *gradients(op, x), *gradients(lambda t: gradients(op, t), x)) == [3, 9, 6]


def test_the_result_of_an_identity_is_a_copy(ordered_ir):
    (x,) = floats(3)
    y = popxl.custom_op(lambda t: t.reshape_((1,)))(x)
    y += 1
    assert values(x, y) == [3, [4]]


def test_a_rule_for_several_results_gets_tuples_with_zeros_for_the_unused(ir):
    op = with_rule(lambda x: (x + 1, x + 2), lambda g, y, x: g[0] * y[0] + g[1] * y[1])
    assert values(*gradients(lambda x: op(x)[1], *floats(3))) == [5]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda g, y, a, b: g, "an entry for each of a, b"),
        (lambda g, y, a, b: (g, None), "no gradient reaches b"),
        (lambda g, y, a, b: (g, 1.0), "gave 1.0"),
        (lambda g, y, a, b: (g, ops.concat([g, g])), r"gave float32\[4\]"),
        (lambda g, y, a, b: (ops.relu_(g), g), "overwrites"),
    ],
)
def test_rules_that_are_refused(ir, rule, message):
    with pytest.raises(CoreError, match=message):
        autodiff(ir.create_graph(with_rule(lambda a, b: a + b, rule), spec(2), spec(2)))


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: ops.relu_(x.T_), CoreError),
        (lambda x: store(x) and x, CoreError),
        (lambda x: x + popxl.gmg().variables[0], ValueError),
        (lambda x: popxl.variable(1), ValueError),
        (lambda x: 3, ValueError),
        (lambda: None, ValueError),
        (3, TypeError),
    ],
)
def test_functions_that_are_refused(ir, function, error):
    with refused(error):
        popxl.custom_op(function)(*floats(1))
    assert ir.main_graph.ops == ()


def test_outputs_may_be_declared_as_in_a_graph(ir):
    def negated_and_doubled(x):
        popxl.graph_output(-x)
        return [x * 2]

    x = popxl.variable(3.0)
    assert values(*popxl.custom_op(negated_and_doubled)(x)) == [-3, 6]
    assert values(*popxl.custom_op(lambda x: popxl.graph_output(-x))(x)) == [-3]


def test_a_call_inside_the_op_follows_the_removal_of_an_output(ir):
    x = popxl.variable(3.0)
    graph = ir.create_graph(lambda x: (x + 1, x * 2, -x), x)
    y = popxl.custom_op(lambda x: ops.call(graph, x)[1])(x)
    with refused(ValueError, "is still an output of .*custom"):
        popxl.editing.remove_output(graph, 1)
    popxl.editing.remove_output(graph, 0)
    assert values(y) == [6]
