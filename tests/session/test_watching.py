"""`Session(watch=...)`: which tensors a pattern means, their values, and that nothing else changes."""

import numpy as np
import onnx.parser
import pytest
import torch

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.errors import BadValueError
from popxl_addons.optimizers import SGD
from popxl_addons.trainer import Step, StepPlan, StepSession

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


def named(name, t):
    popxl.editing.rename(t, name)
    return t


def built(build, replicas=1):
    ir = popxl.Ir(replication=replicas)
    with ir.main_graph, popxl.in_sequence():
        build(popxl.variable(X, name="w"))
    return ir


def watched(ir, watch="*", **options):
    with popxl.Session(ir, watch=watch, **options) as session:
        session.run()
    return session.watched


def layer(x):
    with popxl.name_scope("mlp"):
        h = x * 2.0
        ops.negate(h)  # nothing reads it
    return h + 1.0


def shared_layers(x):
    graph = None
    for index in (0, 2, 20):
        with popxl.name_scope(f"layers.{index}"):
            graph = graph or popxl.gir().create_graph(layer, x)  # traced under the first layer's scope
            (x,) = ops.call(graph, x)


@pytest.mark.parametrize("pattern", ["layers.2.*", "layers/2/*", "layers.2", ["layers.2", "*.2.mlp"]])
def test_the_call_site_tells_apart_the_layers_that_share_a_graph(pattern):
    found, x = watched(built(shared_layers), pattern), 2 * X + 1
    kinds = [name.partition(":")[0].removeprefix("layers.2/") for name in found]
    assert kinds == ["x", "mlp/mul", "mlp/negate", "add", "call"]
    np.testing.assert_array_equal(list(found.values()), [[x], [2 * x], [-2 * x], [2 * x + 1], [2 * x + 1]])
    assert found["layers/2/x"] is found["layers.2.x"]


def test_the_scope_that_a_graph_was_traced_in_means_only_that_call():
    found = watched(built(shared_layers), "layers.0.mlp.mul")
    np.testing.assert_array_equal(list(found.values()), [[2 * X]])
    assert len(watched(built(shared_layers), "negate")) == 3


def test_outer_scopes_may_be_left_out_of_patterns_and_keys():
    def build(w):
        weight = popxl.variable(X, name="layers.0.weight")
        with popxl.name_scope("model"):
            shared_layers(weight)

    found = watched(built(build), "layers.0.*")
    assert {name.rpartition("/")[0] for name in found} == {"", "model/layers.0", "model/layers.0/mlp"}
    np.testing.assert_array_equal([found["layers.0.mlp.mul"], found["mul"]], [[2 * X]] * 2)
    assert "layers.2.x" not in found and "mlp" not in found and "ul" not in found


def test_brackets_in_a_name_are_no_wildcard():
    def build(w):
        for scope in ("a[0]", "a0", "a1"):
            with popxl.name_scope(scope):
                named(f"{scope}/h", -w)

    assert list(watched(built(build), "a[0].*")) == ["a[0]/h"]
    assert list(watched(built(build), "a[01].*")) == ["a0/h", "a1/h"]


def test_calls_with_no_scopes_go_by_the_variables_that_they_pass():
    class Block(addons.Module):
        def build(self, x):
            return ops.sqrt(x * self.add_variable_input("gain", lambda: np.full((2, 3), 4, np.float32)))

    class Model(addons.Module):
        def build(self, x):
            factories, graph = Block().create_graph(x)
            for index in range(3):
                (x,) = graph.bind(self.add_variable_inputs(f"layers.{index}", factories)).call(x)
            return x

    def build(w):
        factories, graph = Model().create_graph(w)
        backward, ones = addons.autodiff(graph), popxl.constant(np.ones_like(X))
        gains.append(factories.init())
        site = graph.bind(gains[0]).call_with_info(ones)
        backward.call(ones, args=backward.grad_graph_info.inputs_dict(site))

    gains = []
    ir = built(build)
    found = watched(ir, "layers.1.*")
    np.testing.assert_allclose(found["layers.1.sqrt"], np.full((1, 2, 3), 8**0.5))
    np.testing.assert_allclose(found["Gradient___x"], np.full((1, 2, 3), 8**-0.25 / 2**0.5), 1e-6)
    with popxl.Session(ir, watch="*", debug=True) as session, pytest.raises(BadValueError) as caught:
        session.write_variable_data(gains[0].to_dict()["layers.2.gain"], X)
        session.run()
    assert caught.value.name_scopes == ("layers.2",)


def test_tensors_ids_and_bad_patterns():
    ir = built(shared_layers)
    (x,) = ir.main_graph.called_graphs[0].inputs
    assert list(watched(ir, x)) == list(watched(ir, x.id)) == ["layers.0/x", "layers.2/x", "layers.20/x"]
    with pytest.raises(KeyError, match="stands for several"):
        watched(ir, x)[x]
    with pytest.raises(KeyError, match="Did you mean 'w'"):
        watched(ir, "w")["ww"]
    with pytest.raises(ValueError, match=r"matches 'layer.2.\*'. Did you mean 'layers.2'"):
        popxl.Session(ir, watch=["w", "layer.2.*"])
    with pytest.raises(TypeError, match="watch takes tensors, and patterns"):
        popxl.Session(ir, watch=True)
    assert not watched(ir, None)


@pytest.mark.parametrize("backend", [popxl.backends.CpuBackend, popxl.backends.ReferenceBackend])
def test_views_and_writes_have_the_value_of_their_moment(backend):
    def build(w):
        named("joined", ops.concat_([named("view", w.transpose_()), w.reshape_((3, 2))]))
        named("first", ops.add_(w, popxl.constant(1.0)))
        named("second", ops.add_(w, popxl.constant(1.0)))

    with popxl.Session(
        built(build), watch="*", options=popxl.CompilationOptions(backend=backend())
    ) as session:
        session.run()
        earlier = session.watched
        session.run()
    for found, w in ((earlier, X), (session.watched, X + 2)):
        joined = np.concatenate([w.T, w.reshape(3, 2)])
        for name, value in {"w": w, "view": w.T, "joined": joined, "first": w + 1, "second": w + 2}.items():
            np.testing.assert_array_equal(found[name], [value], strict=True)


def test_loops_branches_and_replicas():
    def build(w):
        ir, replica = popxl.gir(), ops.cast(ops.replication_index(), popxl.bool)
        with popxl.name_scope("loop"):
            ops.repeat(ir.create_graph(lambda x: named("next", x + 1.0), w), 3, w)
        then, other = (ir.create_graph(lambda x, n=n: named(n, -x), w) for n in ("then", "else"))
        ops.conditional(replica, then, other, [w], [w])

    one, two = watched(built(build)), watched(built(build, 2))
    np.testing.assert_array_equal(one["loop/x"], [X, X + 1, X + 2])
    assert (one["then"].shape, one["else"].shape) == ((0, 2, 3), (1, 2, 3))
    np.testing.assert_array_equal(two["loop/next"], [[X + trip] * 2 for trip in (1, 2, 3)])
    assert two["then"].tolist() == [[[[None] * 3] * 2, (-X).tolist()]]
    assert [(e.name, e.row) for e in one.in_order() if e.name.startswith("loop/")][:3] == [
        ("loop/x", 0),
        ("loop/next", 0),
        ("loop/x", 1),
    ]


def test_narrow_floats_come_as_numbers():
    def build(w):
        named("brain", ops.cast(w, popxl.bfloat16))
        named("byte", ops.pow2scale_cast_to_fp8(w, popxl.constant(0, popxl.int32), popxl.float8_143))

    found = watched(built(build))
    for name, size in (("brain", 2), ("byte", 1)):
        assert found[name].itemsize == size and found[name].astype(np.float32).tolist() == [X.tolist()]


@pytest.mark.parametrize("traps", [False, True])
def test_a_run_that_raises_keeps_the_values_up_to_the_fault(traps):
    def body(x):
        named("root", ops.sqrt(x))
        return named("next", x - 1.0)

    ir = built(lambda w: ops.repeat(popxl.gir().create_graph(body, w), 5, w + 3.5))
    ir.options.enableFloatingPointChecks = traps
    with popxl.Session(ir, watch=["root", "next"], debug=not traps) as session, pytest.raises(BadValueError):
        session.run()
    assert np.isnan(session.watched["root"]).sum((1, 2)).tolist() == [0, 0, 1]
    assert len(session.watched["next"]) == 2


def test_the_noise_and_the_profile_stay_the_same():
    def body(x, unused):
        unused * 0.3
        return x * 1.001

    ir = popxl.Ir()
    ir.options.enableStochasticRounding = True
    with ir.main_graph:
        x = popxl.constant(np.linspace(1, 2, 200), popxl.float16)
        (y,) = ops.repeat(ir.create_graph(body, x, x), 3, x, x * 0.7)
        stream = popxl.d2h_stream(y.shape, y.dtype)
        ops.host_store(stream, y)
    listing, results = str(ir), []
    for options in ({}, {"watch": "*"}, {"ranges": True}):
        with popxl.Session(ir, **options) as session:
            figures = session.profile().with_ranges(None).to_dict()
            results.append((session.run()[stream].tolist(), figures))
    assert results[0] == results[1] == results[2] and str(ir) == listing


@pytest.mark.parametrize("calls", [False, True])
def test_the_paths_of_modules_in_a_list(calls):
    class Scale(addons.Module):
        def build(self, x):
            return x * self.add_variable_input("gain", lambda: np.float32(2))

    cache = addons.GraphCache()

    class Model(addons.Module):
        def __init__(self):
            super().__init__()
            self.layers = addons.Module.from_list([Scale(cache=cache) for _ in range(3)])

        def build(self, x):
            for index, block in enumerate(self.layers):
                x = self.call_module(block, f"layers.{index}")(x)[0] if calls else block(x)
            return x

    def build(w):
        factories, graph = Model().create_graph(w)
        graph.bind(factories.init()).call(w)

    np.testing.assert_array_equal(list(watched(built(build), "layers.2*.mul").values()), [[8 * X]])


def test_onnx_names_outlast_the_trainer_s_copies():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[2, 3] x) => (float[2, 3] y) { hidden = Relu(x) y = Neg(hidden) }""")
    model.graph.node[1].name = "/block.1/Neg"
    step = Step(popxl.from_onnx(model), StepPlan())
    with StepSession(step, watch=["hidden", "block.1.*"]) as session:
        session(X)
    assert {name: a.tolist() for name, a in session.watched.items()} == {
        "hidden": [X.clip(0).tolist()],
        "y": [(-X.clip(0)).tolist()],
    }


def test_a_pipeline_has_a_row_for_each_micro_batch():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(*(torch.nn.Linear(3, 3, bias=False) for _ in range(3)))

        def forward(self, x):
            return {"loss": self.layers(x).square().sum()}

    module, x = Model(), torch.linspace(-1, 1, 60).reshape(5, 2, 2, 3)
    plan = StepPlan(
        loss="loss", optimizer=lambda w: SGD(w, lr=0.1), accumulation=5, replicas=2, pipelined=True
    )
    step = Step(popxl.from_torch(module, (x[0, 0],), ipus={"layers.2": 1}), plan)
    with StepSession(step, watch=["x", "layers.1.*", "ipu_copy"]) as session:
        session(x)
    found = session.watched
    assert {len(a) for name, a in found.items() if not name.startswith("layers.")} == {5}
    np.testing.assert_array_equal(found["x"], x)
    hidden = next(a for name, a in found.items() if name.startswith("layers/1/matmul"))
    np.testing.assert_allclose(hidden, module.layers[:2](x).detach(), atol=1e-6)
    (gradient,) = torch.autograd.grad(module(x[3, 1])["loss"], module.layers[1].weight)
    np.testing.assert_allclose(found["Gradient___layers.1.weight"][3, 1], gradient, atol=1e-6)
