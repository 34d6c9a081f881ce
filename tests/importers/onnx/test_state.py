"""What changes from one call or run of an imported model to the next: random numbers and running statistics."""

import numpy as np
import pytest
import torch

import popxl
from popxl import ops
from popxl.importers.onnx import UnsupportedModelError
from tests.building import store
from tests.importers.onnx.running import normal, parse, run_imported, run_main


def noise(attribute=""):
    draw = f"RandomNormal<shape = [8]{attribute}>()"
    return parse(f"g () => (float[8] a, float[8] b) {{ a = {draw}  b = {draw} }}")


def draws(proto, *seed, imports=1, calls=1, replicas=1, runs=1):
    """A row for each node, import, call, replica and run."""
    ir = popxl.Ir(replicas)
    with ir.main_graph:
        models = [popxl.from_onnx(proto) for _ in range(imports)]
        sinks = [store(y) for model in models for _ in range(calls) for y in model(*seed)]
    with popxl.Session(ir, "cpu") as session:
        results = [session.run() for _ in range(runs)]
    return np.reshape([each[sink] for each in results for sink in sinks], (-1, 8))


def test_every_node_import_call_replica_and_run_draws_its_own():
    rows = np.vstack([draws(noise(), imports=2, calls=2, replicas=2, runs=2), draws(noise())])
    assert len(np.unique(rows, axis=0)) == len(rows) == 34


def test_a_given_seed_repeats_but_two_imports_do_not_share_its_numbers():
    first, again = (draws(noise(), [1, 2], imports=3) for _ in range(2))
    np.testing.assert_array_equal(first, again)
    assert len(np.unique(first, axis=0)) == 6


@pytest.mark.parametrize("given", [(), ([1, 2],)])
def test_a_nodes_own_seed_decides_its_numbers(given):
    first, again, other = (draws(noise(f", seed = {seed}"), *given, runs=2) for seed in (5.0, 5.0, 6.0))
    np.testing.assert_array_equal(first, again)
    assert len(np.unique([*first, *other], axis=0)) == (4 if given else 8)


def test_a_uniform_draw_is_below_its_upper_end():
    model = popxl.from_onnx(parse("g () => (y) { y = RandomUniform<shape = [50000], dtype = 10>() }"))
    assert 0.999 < run_imported(model, {"random_seed": [1, 2]})[0].max() < 1


def test_a_call_from_a_subgraph_must_give_the_seed(ir):
    model = popxl.from_onnx(noise())
    with pytest.raises(ValueError, match="must give 'random_seed'"):
        ir.create_graph(lambda: model({}))


@pytest.mark.parametrize("trips", [3, 20000])
def test_each_trip_of_a_loop_draws_its_own(trips):
    proto = parse(
        """g () => (float[?, 4] all) {
            all = Loop(trips, "") <body = b (int64 i, bool c) => (bool c, float[4] r) {
                r = RandomUniform<shape = [4]>()
            }>
        }""",
        trips=trips,
    )
    (rows,) = run_imported(popxl.from_onnx(proto), {"random_seed": [1, 2]})
    assert len(np.unique(rows, axis=0)) == trips


NORM = "BatchNormalization<training_mode = 1, momentum = 0.75>"
START = {"scale": normal(3), "bias": normal(3, seed=1), "mean": normal(3, seed=2), "var": np.abs(normal(3))}


@pytest.mark.parametrize(
    ("nodes", "passes"),
    [
        (f"y, m, v = {NORM}(x, scale, bias, mean, var)", 1),
        (f"a = Identity(mean)  b = Cast<to = 1>(var)  y = {NORM}(x, scale, bias, a, b)", 1),
        (f"h = {NORM}(x, scale, bias, mean, var)  y = {NORM}(h, scale, bias, mean, var)", 2),
        (
            f"""y = Loop(trips, , x) <body = b (int64 i, bool c, float[4, 3] h) => (bool c, float[4, 3] n)
            {{ n = {NORM}(h, scale, bias, mean, var) }}>""",
            3,
        ),
    ],
)
def test_running_statistics_follow_the_data(nodes, passes):
    model = popxl.from_onnx(parse(f"g (float[4, 3] x) => (float[4, 3] y) {{ {nodes} }}", **START, trips=3))
    assert (model.updated, list(model.trainable())) == (("mean", "var"), ["scale", "bias"])
    with model.ir.main_graph:
        source = popxl.h2d_stream((4, 3), popxl.float32)
        (y,) = model(ops.host_load(source))
        store(y)
    scale, bias, mean, var = map(torch.tensor, START.values())
    with popxl.Session(model.ir, "cpu") as session:
        for seed in range(2):
            x = torch.tensor(normal(4, 3, seed=seed))
            session.run({source: x.numpy()})
            for _ in range(passes):
                mean, var = 0.75 * mean + 0.25 * x.mean(0), 0.75 * var + 0.25 * x.var(0, correction=0)
                x = torch.nn.functional.batch_norm(x, None, None, scale, bias, True)
        found = [session.get_tensor_data(model.variables()[name]) for name in model.updated]
    np.testing.assert_allclose(found, [mean, var], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (
            f"a = Identity(bias)  y = {NORM}(x, scale, bias, a, var)",
            "'bias', which is also its scale or its bias",
        ),
        (
            f"""y = If(flag) <then_branch = t () => (float[4, 3] a) {{ a = {NORM}(x, scale, bias, mean, var) }},
            else_branch = e () => (float[4, 3] b) {{ b = Neg(x) }}>""",
            "'mean', which it cannot do under a run-time condition",
        ),
    ],
)
def test_statistics_that_cannot_be_updated_are_refused(nodes, message):
    with pytest.raises(UnsupportedModelError, match=message):
        popxl.from_onnx(parse(f"g (float[4, 3] x, bool flag) => (float[4, 3] y) {{ {nodes} }}", **START))


def test_an_output_that_is_listed_twice_is_returned_twice():
    model = popxl.from_onnx(parse("g (float[2] x) => (float[2] y, float[2] x, float[2] y) { y = Neg(x) }"))
    assert model.output_names == ("y", "x", "y")
    np.testing.assert_array_equal(
        run_main(model.ir, model, [np.float32([1, 2])]), [[-1, -2], [1, 2], [-1, -2]]
    )
