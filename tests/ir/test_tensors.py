import operator
from collections.abc import Iterable

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import UndefinedValue
from popxl.tensor import Constant, Variable, host_tensor_types
from tests.building import floats, refused, spec, values

pytestmark = pytest.mark.usefixtures("ordered_ir")

CUBE = np.arange(24, dtype=np.float32).reshape(4, 3, 2)


def test_identity_builds_no_op(ir):
    w, c = popxl.variable([1], name="w"), popxl.constant([1])
    assert (type(w), type(c), repr(w)) == (Variable, Constant, "Variable[w popxl.dtypes.int32 (1,)]")
    assert (w == w, w == c, w != c, w == 1, len({w, w, c})) == (True, False, True, False, 2)
    assert ir.main_graph.ops == ()
    assert type(w + c) is popxl.Tensor


def test_names_and_ids(ir):
    assert [popxl.variable(1, name=name).id for name in (None, None, "w", "w")] == [
        "t",
        "t__t0",
        "w",
        "w__t1",
    ]
    with ir.create_empty_graph("g"), popxl.name_scope("a"), popxl.name_scope("b"):
        first, second = popxl.constant(1, name="w"), popxl.constant(1, name="w")
        assert (first + 1).name.startswith("a/b/add")
    assert (first.id, first.scope, second.name) == ("g_subgraph(0)/a/b/w", "g_subgraph(0)", "a/b/w__t2")


def test_ops_do_not_disturb_the_names_of_unnamed_variables():
    first = popxl.variable([1.0])
    ops.relu(first + 1)[0] * 2
    assert (first.name, popxl.variable(1).name) == ("t", "t__t0")


def test_properties(ir):
    t = ops.init(np.array([2, 3]), popxl.float16, meta_shape=[np.int8(12)])
    assert repr((t.shape, t.meta_shape, t.rank, t.nelms, len(t))) == "((2, 3), (12,), 2, 6, 2)"
    assert (t.dtype, t.ir, t.strides(), t.strides([4, 5, 6])) == (popxl.float16, ir, (6, 2), (60, 12, 2))
    assert (t.location_info.isRemote(), popxl.variable(1).location_info.isSharded()) == (False, False)


def test_a_torch_size_serves_as_a_list_of_ints():
    import torch

    t = ops.init(torch.Size([2, 3]), popxl.int32).reshape(torch.Size([3, 2])).transpose(torch.Size([1, 0]))
    assert (repr(t.shape), repr(popxl.h2d_stream(torch.Size([4]), t.dtype).shape)) == ("(2, 3)", "(4,)")


def test_an_unplaced_tensor_is_copied_to_the_contexts_tile_set():
    with popxl.io_tiles():
        inside = ops.io_tile_copy(*floats(1))
    assert (inside.tile_set, ops.io_tile_copy(*floats(1)).tile_set) == ("io", "compute")


def test_a_spec_is_a_hashable_mapping():
    s = popxl.TensorSpec([2, np.int64(3)], popxl.int8, None)
    assert s.to_dict() == {**s} == {"shape": (2, 3), "dtype": popxl.int8, "meta_shape": ()}
    assert s.to_tuple() == ((2, 3), popxl.int8, ())
    assert len({s, popxl.TensorSpec(**s), popxl.TensorSpec((2, 3), popxl.int8, (12,))}) == 2
    for shape, error in [((-1,), ValueError), ((1.5,), TypeError), ((1,) * 99, ValueError)]:
        with refused(error):
            popxl.TensorSpec(shape, popxl.int8)


def test_a_tensor_is_neither_iterable_nor_host_data():
    (t,) = floats([1, 2])
    assert not isinstance(t, Iterable) and not isinstance(t, host_tensor_types)
    assert all(isinstance(data, host_tensor_types) for data in ([1], CUBE))


def test_a_float8_constant_needs_its_dtype():
    data = popxl.utils.to_numpy([1.0], popxl.float8_143)
    assert popxl.constant(data, popxl.float8_143).dtype is popxl.float8_143
    with refused(TypeError, "dtype=popxl.float8_143"):
        popxl.constant(data)


@pytest.mark.parametrize("make", [popxl.variable, popxl.constant])
def test_data_is_copied(make):
    data = np.ones(2, np.float32)
    t = make(data)
    data[:] = 5
    assert values(t) == [[1, 1]]


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "mod", "matmul", "pow", "and_", "or_"])
def test_operators_take_arrays_on_either_side(name):
    a, b = np.array([[-7.0, 2.0], [0.0, 5.0]]), np.array([[2.0, 3.0], [1.0, 4.0]])
    if name.endswith("_"):
        a, b = a > 0, b > 2
    apply, x, y = getattr(operator, name), popxl.variable(a), popxl.variable(b)
    expected = np.fmod(a, b) if name == "mod" else apply(a, b)
    np.testing.assert_allclose(values(apply(x, y), apply(x, b), apply(a, y)), [expected] * 3, rtol=1e-5)


def test_a_number_takes_the_tensors_dtype():
    whole, half = popxl.variable(3), popxl.variable(3, popxl.float16)
    assert values(whole * 2.0, -whole, ~popxl.constant(True), half**2) == [6, -3, False, 9]
    assert ((half**2).dtype, (2**half).dtype) == (popxl.float16, popxl.float16)


@pytest.mark.parametrize(("name", "result"), [("iadd", 8), ("isub", 4), ("imul", 12), ("itruediv", 3)])
def test_only_plus_equals_is_in_place(name, result):
    (x,) = floats(6)
    y = getattr(operator, name)(x, 2)
    assert (y is x, values(x, y)) == (name == "iadd", [8 if name == "iadd" else 6, result])


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        *((text, TypeError) for text in ["t < t", "t >= 1", "t // t", "abs(t)", "t.__class__.__iter__(t)"]),
        *((text, TypeError) for text in ["iter(t)", "1 in t", "operator.setitem(t, 0, 1)", "np.asarray(t)"]),
        *((text, TypeError) for text in ["t[True]", "t['a']", "t[1.0]", "t[[0.5]]", "t[t]", "t + None"]),
        *((text, ValueError) for text in ["t[4]", "t[-5]", "t[0, 0, 0, 0]", "t[::0]", "t + []", "t.diag()"]),
        *((text, ValueError) for text in ["len(t[0, 0, 0])", "bool(t[0, 0, 0])"]),
        *((text, TypeError) for text in ["t[:, [True] * 3]", "t[:, [0.5]]", "t[0, t]", "t[:t]", "t[0, 'a']"]),
        *((text, ValueError) for text in ["t[:, [3]]", "t[:, [-4]]", "t[[4]]", "t[0, 0, 0][[0]]"]),
        ("t[[0, 1], [0, 1, 2]]", popxl.errors.ShapeError),
        ("t.copy_to_ipu(1)", TypeError),
    ],
)
def test_what_a_tensor_refuses(expression, error):
    with pytest.raises(error):
        eval(expression, {"t": popxl.variable(CUBE), "operator": operator, "np": np})


@pytest.mark.parametrize(
    "key",
    [
        *(1, -1, np.int64(2), (1, 2), (1, -1, 0), (), None, ..., np.s_[..., 1], np.s_[None, 1, ..., None]),
        *np.s_[1:, -3:-1, -99:99, ::-1, 3:0:-2, 2:2],
        *(np.s_[::2, 1], [2, 0, 2], np.array([[0], [3]]), np.array(1), [0, -1], np.array(-2)),
    ],
    ids=repr,
)
def test_indexing_copies_what_numpy_picks(key):
    t = popxl.variable(CUBE)
    picked = t[key]
    t += 1
    assert (picked.shape, values(picked)) == (CUBE[key].shape, [CUBE[key].tolist()])


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda t: t > 0, "greater"),
        (lambda t: operator.le(0, t), "greater_equal"),
        (lambda t: 7 // t, "floor_divide"),
        (abs, "abs"),
        (lambda t: operator.setitem(t, 0, 1), "dynamic_update_"),
        (lambda t: t[t[0] :], "dynamic_slice"),
    ],
)
def test_syntax_that_tensors_lack_names_the_op_to_use(use, name):
    assert callable(getattr(ops, name))
    with refused(TypeError, rf"ops\.{name}\b"):
        use(popxl.variable([1, 2]))


ROWS, COLUMNS = np.array([[2], [0]]), np.array([1, 0, 1])


@pytest.mark.parametrize("as_tensors", [False, True])
@pytest.mark.parametrize(
    "key",
    [
        *(np.s_[ROWS, COLUMNS], np.s_[:, ROWS], np.s_[..., COLUMNS], np.s_[1:, ROWS, COLUMNS], (ROWS,)),
        *(np.s_[ROWS, ::-1, COLUMNS], np.s_[1, :, COLUMNS], np.s_[:, -1, COLUMNS], np.s_[None, ROWS, 1]),
        *(np.s_[:, ROWS, None, COLUMNS], np.s_[:, ROWS, ..., COLUMNS], np.s_[ROWS, ROWS, COLUMNS]),
        *(np.s_[np.array(3), :, np.array(1)], np.s_[:, ROWS[:0], COLUMNS], np.s_[:, [-1, 0]]),
        np.s_[ROWS.astype(np.uint32), COLUMNS],
    ],
)
def test_indices_on_several_axes_pick_what_numpy_does(key, as_tensors):
    parts = (popxl.variable(part) if as_tensors and isinstance(part, np.ndarray) else part for part in key)
    picked = popxl.variable(CUBE)[tuple(parts)]
    assert (picked.shape, values(picked)) == (CUBE[key].shape, [CUBE[key].tolist()])


def test_tensor_keys_gather_and_masks_zero():
    t = popxl.variable([[1, 2], [3, 4]])
    picked = t[popxl.constant([1])], t[[True, False]], t[popxl.constant([[True], [False]])]
    assert values(*picked) == [[[3, 4]], [[1, 0], [3, 0]], [[1, 2], [0, 0]]]


@pytest.mark.parametrize("shape", [(2, 2), (2, 3), (4, 2)])
def test_diag(shape):
    data = np.arange(np.prod(shape)).reshape(shape)
    assert values(popxl.variable(data).diag()) == [np.diag(data).tolist()]


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("T{}", CUBE.T),
        ("transpose{}([1, 0, 2])", CUBE.transpose(1, 0, 2)),
        ("reshape{}([6, -1])", CUBE.reshape(6, 4)),
        ("flatten{}()", CUBE.ravel()),
        ("detach{}()", CUBE),
    ],
)
def test_only_the_underscore_forms_are_views(method, expected):
    t = popxl.variable(CUBE)
    copy, view = (eval("t." + method.format(suffix), {"t": t}) for suffix in ("", "_"))
    t += 1
    assert values(copy, view) == [expected.tolist(), (expected + 1).tolist()]


def test_a_variable_is_placed_by_its_lowest_use():
    with popxl.ipu(5):
        (v,) = floats(1)
    for place in ("ipu", "tile_set"):
        with refused(UndefinedValue):
            getattr(v, place)
    with popxl.ipu(3), popxl.io_tiles():
        result = -v
    assert (v.ipu, v.tile_set, result.ipu, result.tile_set) == (3, "io", 3, "io")
    copy = v.copy_to_ipu(dst=7, src=2)
    assert (v.ipu, copy.ipu, copy.copy_to_ipu(destination=1).ipu) == (2, 7, 1)


def test_places_pass_through_calls(ir):
    with popxl.ipu(1):
        graph = ir.create_graph(lambda a, b, unused: (-a, b), spec(), spec(), spec())
    a, b, unused = graph.inputs
    assert a.ipu == 1
    with refused(UndefinedValue):
        _ = b.ipu
    with popxl.ipu(2):
        argument = ops.init((), popxl.float32)
    v, w = floats(1, 2)
    with popxl.ipu(4):
        made, passed = ops.call(graph, v, argument, w)
    assert [t.ipu for t in (v, b, made, passed)] == [1, 2, 1, 2]
    with refused(UndefinedValue):
        _ = unused.ipu


def test_operands_are_compared_with_each_other_and_not_with_the_context():
    here = ops.init((), popxl.float32)
    with popxl.ipu(3):
        moved = here + here + floats(1)[0]
    for other in (moved, ops.io_tile_copy(here)):
        with refused(ValueError, "Move one"):
            here + other
    assert (moved.ipu, values(moved)) == (3, [1])
