import gc
import itertools
import sys
import tracemalloc
import weakref
from functools import partial

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from tests.building import refused, spec, values


class Scale(addons.Module):
    def __init__(self, first=2.0, **kwargs):
        super().__init__(**kwargs)
        self.first = first

    def build(self, x, shift=0.0):
        return x * self.add_variable_input("weight", partial(np.full, x.shape, self.first), x.dtype) + shift


class Net(addons.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.shared = Scale(3), Scale(5)
        self.many = addons.Module.from_list([Scale(7), Scale(11)])

    def build(self, x):
        for layer in self.many:
            x = layer(x)
        factories, graph = self.shared.create_graph(x)
        for index in range(2):
            (x,) = graph.bind(self.add_variable_inputs(index, factories)).call(x)
        return self.inner(x)


def counting(shape=()):
    numbers = itertools.count()
    return lambda: np.full(shape, next(numbers), np.float32)


def data_of(variable):
    ops.init((), popxl.float32)  # a Session needs an op
    return popxl.Session(popxl.gir()).get_tensor_data(variable).tolist()


def test_children_are_inlined_or_outlined_under_their_names(ir):
    net = Net()
    for _ in range(2):
        factories, graph = net.create_graph(spec())
        keys = ["inner.weight", "many.0.weight", "many.1.weight", "0.weight", "1.weight"]
        assert factories.keys_flat() == graph.args.keys_flat() == keys
    assert [t.name for t in graph.graph.inputs[:4]] == ["x", "0/weight", "1/weight", "weight"]
    assert graph.args.inner.weight.name == "inner/weight" and net.many[-1].first == 11
    variables = factories.init("net")
    assert variables.many[1].weight.name == "net.many.1.weight"
    assert values(*graph.bind(variables).call(1.0)) == [3 * 5 * 5 * 7 * 11]
    bound = graph.bind(variables.filter_keys(["many", "0", "1"]))
    assert values(*bound.call(1.0, args={graph.args.inner.weight: 0.5})) == [5 * 5 * 7 * 11 / 2]


def test_a_child_made_in_build_can_be_traced_again(ir):
    class Lazy(addons.Module):
        def build(self, x):
            self.child = Scale()
            return self.child(x)

    module = Lazy()
    assert [module.create_graph(spec())[0].keys_flat() for _ in range(2)] == [["child.weight"]] * 2


def test_build_can_come_from_any_base(ir):
    class Plain(addons.Module):
        pass

    class Mixin:
        def build(self, x):
            return self.add_variable_input("weight", [1.0])

    class Parent(addons.Module):
        def build(self, x):
            self.a, self.b = type("A", (Plain, Scale), {})(), type("B", (Mixin, Plain), {})()
            return self.a(x), self.b(x)

    assert [t.name for t in Parent().create_graph(spec())[1].args.tensors] == ["a/weight", "b/weight"]


def test_misused_children_are_refused_and_leave_the_module_usable(ir):
    class Twice(addons.Module):
        def __init__(self):
            super().__init__()
            self.child = Scale()

        def build(self, x, times):
            return [self.child(x) for _ in range(times)]

    module = Twice()
    with pytest.raises(ValueError, match="does not share its variables"):
        module.create_graph(spec(), 2)
    assert module.create_graph(spec(), 1)[0].keys_flat() == ["child.weight"]
    with refused(ValueError, "already has a child"):
        module.child = Scale()
    with pytest.raises(AttributeError, match="from_list"):
        iter(module)


def test_overwrite_replaces_a_childs_variable(ir):
    class Tied(addons.Module):
        def build(self, x):
            self.child = Scale()
            return self.child(x) + self.add_variable_input("child.weight", [9.0], overwrite=True)

    factories, graph = Tied().create_graph(spec())
    assert graph.args.to_dict() == {"child.weight": graph.graph.inputs[2]}
    assert data_of(factories.init().child.weight) == 9


def test_the_cache_tells_apart_whatever_changes_the_graph(ir):
    module = Scale(cache=True)
    factories, graph = module.create_graph(spec(2), 1.0)
    factories.pop("weight")
    again, same = module.create_graph(popxl.constant([1.0, 2.0]), shift=1.0)
    assert same.graph is graph.graph and again.keys() == ["weight"]
    others = [module.create_graph(spec(3), 1.0), module.create_graph(spec(2))]
    for context in (popxl.ipu(1), popxl.io_tiles(), addons.no_backprop(), popxl.in_sequence()):
        with context:
            others.append(module.create_graph(spec(2), 1.0))
    assert len({graph.graph, *(other.graph for _, other in others)}) == 6
    with refused(TypeError, "hashable"):
        module.create_graph(spec(2), np.zeros(2))


def test_function_outlines_once(ir):
    @addons.function
    def difference(a, b):
        return a - b

    one, three = popxl.constant(1.0), popxl.constant(3.0)
    assert values(difference(three, one), difference(b=three, a=one)) == [2, -2]
    assert len(ir.main_graph.called_graphs) == 1


def test_a_function_does_not_keep_an_ir_alive():
    increment = addons.function(lambda x: x + 1)

    def build():
        with popxl.Ir().main_graph as main:
            increment(popxl.variable(1.0))
        return weakref.ref(main.ir)

    ir = build()
    gc.collect()
    assert ir() is None


def test_values_are_drawn_in_the_original_order():
    ir = popxl.Ir(replication=4)
    with ir.main_graph:
        draw = counting()
        pairs = addons.VariableFactory(draw, replica_grouping=ir.replica_grouping(group_size=2))  # drops 0
        single = addons.VariableFactory(draw)  # drops 2
        factories = addons.NamedVariableFactories(z=pairs, a=single)
        factories.init(empty=True)
        first, second = factories.init(), factories.init()
        assert [data_of(v) for v in (first.a, first.z, second.a, second.z)] == [3, [1, 4], 5, [6, 7]]


def test_a_sharded_factory_has_flat_inputs_and_whole_data():
    with popxl.Ir(replication=2).main_graph:
        factory = addons.VariableFactory(partial(np.ones, (2, 3)), shard_over=2)
        assert (factory.shape, factory.meta_shape, factory.dtype) == ((3,), (2, 3), popxl.float32)
        factories = addons.NamedVariableFactories(w=factory)
        assert factories.init().w.shape == (2, 3) and factories.init_zero().w.spec == factory.spec
        with pytest.raises(AssertionError):
            addons.VariableFactory(np.ones((1, 4)), shard_over=4)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (3, "callable or an iterable"),
        (np.zeros, "no arguments"),
        (["text"], "must give arrays"),
        ([], "run out"),
    ],
)
def test_bad_initialisers_are_refused(ir, source, message):
    with pytest.raises(ValueError, match=message):
        addons.VariableFactory(source, name="w")


def test_memory_maps_are_raw_files_that_are_reused(ir, tmp_path):
    factories = addons.NamedVariableFactories(w=addons.VariableFactory(counting((2,))))
    factories.init("a", memmap_dir=tmp_path / "new")
    path = tmp_path / "new" / "a.w.npy"
    assert np.fromfile(path, np.float32).tolist() == [1, 1] and list(path.parent.iterdir()) == [path]
    np.float32([4, 5]).tofile(path)
    assert data_of(factories.init("a", memmap_dir=path.parent, read_only_if_exists=True).w) == [4, 5]
    path.write_bytes(b"short")
    with refused(ValueError, "has 5 bytes"):
        factories.init("a", memmap_dir=path.parent)


def test_deferred_values_are_made_when_a_session_needs_them(ir):
    calls = []
    data = popxl.DeferredData((2,), popxl.float32, lambda: calls.append(None) or [len(calls)] * 2)
    with addons.deferred_init():
        factories = addons.NamedVariableFactories(w=addons.VariableFactory(data))
    first, second = factories.init().w, factories.init().w
    assert not calls
    assert values(first + 0, second + 0) == [[1, 1], [2, 2]]


def test_175_billion_parameters_are_sized_in_little_memory():
    width, depth = 12288, 96

    class Block(addons.Module):
        def __init__(self):
            super().__init__()
            self.norm = addons.layers.LayerNorm()
            self.linears = addons.Module.from_list(addons.layers.Linear(n * width) for n in (3, 1, 4, 1))

        def build(self, x):
            qkv, out, up, down = self.linears
            x = x + out(qkv(self.norm(x))[:, :width])
            return x + down(ops.gelu(up(x)))

    ir = popxl.Ir()
    tracemalloc.start()
    try:
        with ir.main_graph, addons.deferred_init():
            x = ops.host_load(popxl.h2d_stream((128, width), popxl.float16))
            factories, graph = Block().create_graph(x)
            for index in range(depth):
                (x,) = graph.bind(factories.init(f"block{index}")).call(x)
            addons.host_store(x)
        profile = popxl.estimate(ir)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    parameters = sum(v.nelms for v in ir.main_graph.variables)
    assert parameters == pytest.approx(175e9, rel=0.01)
    assert profile.ipus[0].always_live_bytes >= 2 * parameters and not profile.fits
    assert peak < 100 * 2**20


def test_observations_come_by_name_from_every_call_and_replica():
    class Watched(addons.Module):
        def build(self, x):
            addons.observe("total", ops.sum(x))
            return addons.observe("doubled", x * 2)

    class Outer(addons.Module):
        def build(self, x):
            self.part = Watched()
            return self.part(x)

    ir = popxl.Ir(replication=2)
    with ir.main_graph:
        x = popxl.variable([[1.0, 2.0], [10.0, 20.0]], replica_grouping=ir.replica_grouping(group_size=1))
        ops.repeat(Outer().create_graph(x)[1].graph, 3, x)
    with popxl.Session(ir) as session:
        session.run()
        with addons.Observations() as seen:
            session.run()
        session.run()
    assert seen["part.total"].tolist() == [[3, 30], [6, 60], [12, 120]]
    assert seen["part.doubled"][:, 1].tolist() == [[20, 40], [40, 80], [80, 160]]
    assert [total.tolist() for total in seen.on_replica("part.total", 1)] == [30, 60, 120]
    assert seen.means() == {"part.total": 38.5, "part.doubled": 38.5}
    with pytest.raises(KeyError, match=r"part\.total"):
        seen["total"]


def test_two_common_slips_are_named(ir, caplog):
    class Stack(addons.Module):
        def __init__(self, container):
            super().__init__()
            self.layers = container([addons.layers.Linear(2)])

        def build(self, x):
            return self.layers[0](x)

    x = popxl.TensorSpec((2,), popxl.float32)
    factories, graph = Stack(addons.Module.from_list).create_graph(x)
    assert not caplog.text
    with refused(TypeError, r"factories.init\(\)"):
        graph.bind(factories)
    Stack(list).create_graph(x)
    assert "Linear that is built at" in caplog.text and "from_list" in caplog.text


@pytest.mark.skipif(sys.version_info < (3, 14), reason="earlier Pythons evaluate annotations at once")
def test_annotations_may_name_what_only_a_type_checker_imports(ir):
    class Doubler(addons.Module):
        def build(self, x: Unknown):  # noqa: F821
            return x * 2

        def build_grad(self, dy: Unknown):  # noqa: F821
            return dy * 3

    x = popxl.variable(1.0)
    _, forward = Doubler().create_graph(x)
    backward = forward.autodiff()
    assert values(*forward.call(x), *backward.call(x)) == [2, 3]
