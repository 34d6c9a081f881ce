import functools
import sys
import typing

import pytest

import popxl
from popxl import Tensor, TensorByRef, ops
from tests.building import floats, names, refused, spec, values

S = spec(2)


def test_inputs_follow_the_signature_and_come_before_those_made_inside():
    received = {}

    def fn(a, flag, pair, *rest, table, nested, default=S, **named):
        received.update(locals())
        popxl.graph_output(popxl.graph_input((), popxl.int32, "inside"))
        return pair

    table, nested = {"k": S}, [[S]]
    graph = popxl.Ir().create_graph(fn, S, True, (S, S), S, S, z=S, nested=nested, table=table, y=S)
    assert names(graph.inputs) == ["a", "pair_0", "pair_1", "rest_0", "rest_1", "default", "z", "y", "inside"]
    assert names(graph.outputs) == ["inside", "pair_0", "pair_1"]
    assert received["pair"] == list(graph.inputs[1:3])
    assert received["table"] is table and received["nested"] is nested and received["flag"] is True


def test_a_tensor_gives_only_its_spec_and_nothing_is_cached(ir):
    shard = ops.init((2,), popxl.float16, meta_shape=(2, 2))
    first, second = (ir.create_graph(lambda a, b: None, shard, shard) for _ in range(2))
    assert [t.spec for t in first.inputs] == [shard.spec] * 2
    assert (first.outputs, shard.consumers, first == second) == ((), (), False)


@pytest.mark.parametrize(
    ("annotation", "argument", "by_ref"),
    [
        (Tensor, S, False),
        ("popxl.Tensor", S, False),
        (list[Tensor], [S, S], False),
        (TensorByRef, S, True),
        ("popxl.TensorByRef", S, True),
        (TensorByRef | None, S, True),
        (typing.List[TensorByRef], [S, S], True),  # noqa: UP006
        (typing.Tuple["TensorByRef"], [S], True),  # noqa: UP006
        (list[TensorByRef], [S, S], True),
        (tuple[TensorByRef, ...], (S, S), True),
        ("List[TensorByRef]", [S], True),
    ],
)
def test_annotations_that_mean_by_reference(annotation, argument, by_ref):
    def fn(x):
        pass

    fn.__annotations__["x"] = annotation
    graph = popxl.Ir().create_graph(fn, argument)
    assert graph.inputs and graph.by_ref_inputs == (graph.inputs if by_ref else ())


@pytest.mark.skipif(sys.version_info < (3, 14), reason="earlier Pythons evaluate annotations at once")
def test_annotations_may_name_what_only_a_type_checker_imports():
    def fn(a: Unknown, b: TensorByRef, c: px.TensorByRef, d: list[px.TensorByRef]):  # noqa: F821
        pass

    assert names(popxl.Ir().create_graph(fn, S, S, S, [S]).by_ref_inputs) == ["b", "c", "d_0"]


def test_starred_parameters_can_be_by_reference_behind_a_wrapper():
    def fn(a, *rest: TensorByRef, **named: TensorByRef):
        pass

    wrapper = functools.wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs))
    assert names(popxl.Ir().create_graph(wrapper, S, S, k=S).by_ref_inputs) == ["rest_0", "k"]


class Negator:
    def __call__(self, x):
        return -x


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: -x,
        lambda x: [-x],
        lambda x: (-t for t in [x]),
        lambda x: {"y": -x}.values(),
        functools.partial(lambda factor, x: x * factor, -1),
        Negator(),
        Negator().__call__,
    ],
)
def test_any_callable_may_return_any_iterable(ir, fn):
    (x,) = floats(3)
    assert values(*ops.call(ir.create_graph(fn, x), x)) == [-3]


@pytest.mark.parametrize(
    ("fn", "args", "kwargs", "error"),
    [
        (3, [], {}, TypeError),
        (lambda x: x, [], {}, ValueError),
        (lambda x: x, [S, S], {}, ValueError),
        (lambda x: x, [S], {"y": S}, ValueError),
        (lambda x: None, [[S, 1]], {}, TypeError),
        (lambda *x: None, [S, 1], {}, TypeError),
        (lambda **x: None, [], {"a": S, "b": 1}, TypeError),
        (lambda: 3, [], {}, ValueError),
        (lambda: "", [], {}, ValueError),
        (lambda x: (x, None), [S], {}, ValueError),
        (lambda x: [[x]], [S], {}, ValueError),
        (lambda x: {"y": x}, [S], {}, ValueError),
        (lambda: popxl.gmg().variables, [], {}, ValueError),
        (popxl.Module(), [], {}, NotImplementedError),
    ],
)
def test_a_refusal_leaves_no_graph_behind(ir, fn, args, kwargs, error):
    floats(1)
    with refused(error):
        ir.create_graph(fn, *args, **kwargs)
    assert ir.graphs == (popxl.gcg(),)


def test_the_functions_own_error_passes_unchanged_and_its_sites_are_forgotten(ir):
    callee = ir.create_graph(ops.relu, S)

    def fn(x):
        ops.call(callee, x)
        raise KeyError("mine")

    with pytest.raises(KeyError) as caught:
        ir.create_graph(fn, S)
    assert (caught.value.args, callee.call_sites) == (("mine",), ())


class Scale(popxl.Module):
    def __init__(self):
        self.weight = None

    def build(self, x, offset=0):
        self.weight = popxl.graph_input(x.shape, x.dtype, "weight")
        return x * self.weight + offset


def test_a_module_keeps_its_inputs_for_the_call(ir):
    module, (x, w) = Scale(), floats(3, 4)
    graph = ir.create_graph(module, x, offset=1)
    assert (graph.id, names(graph.inputs)) == ("Scale_subgraph(0)", ["x", "weight"])
    assert values(*ops.call(graph, x, inputs_dict={module.weight: w})) == [13]
