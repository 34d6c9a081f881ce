"""Programs that run in one process or in several. As a script, it writes each instance's results to a folder."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np

import popdist
import popxl
from popxl import ops
from popxl.backends import CpuBackend, ReferenceBackend
from popxl.compiler import CompilationOptions
from popxl.ops import collectives
from popxl_addons import optimizers
from popxl_addons.trainer import Location, Locations, MicroBatch, Step, StepPlan, StepSession

BACKENDS = {"cpu": CpuBackend, "reference": ReferenceBackend}
GROUPINGS = {4: [(1, 4), (1, 2), (2, 2), (1, 1)], 6: [(1, 6), (1, 3), (2, 3), (3, 2)]}  # strides and sizes
IRREGULAR = {4: [0, 1, 1, 0], 6: [0, 1, 1, 1, 0, 0]}  # every instance holds both groups only in the first
REDUCTIONS = {"add": np.sum, "mean": np.mean, "mul": np.prod, "min": np.min, "max": np.max}
LAYOUTS = ["whole", "sharded", "remote", "strided"]
LARGE = 300_001  # elements: beyond the size that MPI sends eagerly, and not a multiple of any group's
STEPS, RATE, DECAY = 6, 0.05, 0.9


def data(*shape):
    return np.random.default_rng(shape).uniform(0.5, 1.5, shape).astype(np.float32)


def own(ir, array):
    """This instance's rows of an array with one for each replica."""
    rows = array[ir.instance_replicas]
    return rows if len(rows) > 1 else rows[0]


def stored(t):
    stream = popxl.d2h_stream(t.shape, t.dtype)
    ops.host_store(stream, t)
    return stream


def run_once(replication, build, feed, backend="cpu"):
    """`build` makes named tensors from a replica's row of `feed(replicas)`. Each result has a row per replica."""
    ir = popxl.Ir(replication)
    rows = feed(ir.replication_factor)
    with ir.main_graph:
        source = popxl.h2d_stream(rows.shape[1:], popxl.dtype.as_dtype(rows))
        sinks = {name: stored(t) for name, t in build(ir, ops.host_load(source)).items()}
    with popxl.Session(ir, options=CompilationOptions(backend=BACKENDS[backend]())) as session:
        results = session.run({source: own(ir, rows)})
    return {
        name: results[sink].reshape(ir.instance_replication_factor, *sink.shape)
        for name, sink in sinks.items()
    }


def every_collective(ir, t):
    results = {}
    for stride, size in GROUPINGS[ir.replication_factor]:
        group = ir.replica_grouping(stride, size)
        made = {name: collectives.replicated_all_reduce(t, name, group) for name in REDUCTIONS}
        made["in place"] = collectives.replicated_all_reduce_(t * 2, group=group)
        made["half"] = collectives.replicated_all_reduce(ops.cast(t, popxl.float16), group=group)
        made["or"] = collectives.replicated_all_reduce(ops.greater(t, popxl.constant(1.3)), "or", group)
        made["scatter"] = collectives.replicated_reduce_scatter(t, group=group)
        made["shard"] = collectives.replica_sharded_slice(t, group)
        made["gather"] = collectives.replicated_all_gather(t.T, group=group, output_shape="new_axis")
        made["halo"] = collectives.replicated_permute(t, [(rank, rank - 1) for rank in range(1, size)], group)
        made["all to all"] = collectives.replicated_all_to_all(made["gather"] * t.T, group)
        results |= {f"{name} {stride} {size}": result for name, result in made.items()}
    return results


def large_sum(ir, t):
    return {"sample": collectives.replicated_all_reduce(t)[::1000]}


def branches(ir, t):
    """Even replicas sum three times in a loop, while odd ones take a maximum once. Then all loop on a sum."""
    alike = ir.replica_grouping(stride=2)
    add = ir.create_graph(lambda t: collectives.replicated_all_reduce(t, group=alike), t)
    thrice = ir.create_graph(lambda t: ops.repeat(add, 3, t)[0], t)
    largest = ir.create_graph(lambda t: collectives.replicated_all_reduce(t, "max", alike), t)
    is_odd = ops.cast(ops.replication_index() % 2, popxl.bool)
    (result,) = ops.conditional(is_odd, largest, thrice, [t], [t])
    is_large = ir.create_graph(
        lambda t: ops.greater(ops.sum(collectives.replicated_all_reduce(t)), popxl.constant(9.0)), t
    )
    shrink = ir.create_graph(lambda t: collectives.replicated_permute(t, [(0, 3), (3, 1), (1, 0)]) / 2, t)
    (small,) = ops.while_loop(is_large, shrink, result)
    return {"own": result, "all": collectives.replicated_all_reduce(result), "small": small}


def random_numbers(ir, seed):
    index = ops.cast(ops.replication_index(), popxl.uint32)
    derived = ops.create_random_seed(popxl.constant([1, 2], popxl.uint32), index)
    return {
        "fed": ops.random_uniform(seed, (4,)),
        "derived": ops.random_normal(derived, (4,)),
        "index": index,
    }


def seeds(replicas):
    return popxl.create_seeds(7, replicas=replicas)


def training_data(replicas, layout):
    """First weights for each group, then inputs and targets for each step and replica."""
    weights = data(2, 5, 3) if layout == "strided" else data(5, 3)
    return weights, data(STEPS, replicas, 4, 5) - 1, data(STEPS, replicas, 4, 3)


def train(replication, layout):
    """RMSprop on a linear model. "strided" trains one on the even replicas and another on the odd ones."""
    ir = popxl.Ir(replication)
    first, xs, ys = training_data(ir.replication_factor, layout)
    group = ir.replica_grouping(stride=2 if layout == "strided" else 1)
    with ir.main_graph, popxl.in_sequence():
        x_in, y_in = popxl.h2d_stream((4, 5), popxl.float32), popxl.h2d_stream((4, 3), popxl.float32)
        x, y = ops.host_load(x_in), ops.host_load(y_in)
        w = popxl.variable(first, name="w", replica_grouping=group)
        loss = ir.create_graph(lambda x, y, w: ops.sum((x @ w - y) * (x @ w - y)), x, y, w)
        backward = popxl.transforms.autodiff(loss, grads_required=loss.inputs[2:])
        site = ops.call_with_info(loss, x, y, w)
        (gradient,) = ops.call(backward.graph, 1.0, inputs_dict=backward.inputs_dict(site))
        if layout == "whole":
            state = squares = popxl.variable(first * 0)
            gradient = collectives.replicated_all_reduce(gradient, "mean")
        else:
            gradient = collectives.replicated_reduce_scatter(gradient, "mean", group, True)
            if layout == "remote":
                buffer = popxl.replica_sharded_buffer(first.shape, popxl.float32)
                state = popxl.remote_replica_sharded_variable(first * 0, buffer)
                squares = ops.remote_load(buffer, 0)
            else:
                state, squares = popxl.replica_sharded_variable(first * 0, replica_grouping=group)
        ops.var_updates.accumulate_moving_average_square_(squares, gradient, DECAY)
        if layout == "remote":
            ops.remote_store(buffer, 0, squares)
        step = gradient / (ops.sqrt(squares) + 1e-3)
        if layout != "whole":
            step = collectives.replicated_all_gather(step, group=group)
        ops.scaled_add_(w, step, b=-RATE)
    session = popxl.Session(ir)
    for half in np.split(np.arange(STEPS), 2):  # the state goes through the host in between
        with session:
            for index in half:
                session.run({x_in: own(ir, xs[index]), y_in: own(ir, ys[index])})
    return {"w": session.get_tensor_data(w), "state": session.get_tensor_data(state)}


def variables(replication):
    """Each replica adds its index to every kind of variable, in a program with no collective."""
    ir = popxl.Ir(replication)
    replicas = ir.replication_factor
    halves = ir.replica_grouping(group_size=replicas // 2)
    irregular = ir.replica_grouping_from_assignments(IRREGULAR[replicas])
    with ir.main_graph, popxl.in_sequence():
        index = ops.cast(ops.replication_index(), popxl.float32)
        made = {
            "halves": popxl.variable(data(2, 3), replica_grouping=halves),
            "irregular": popxl.variable(data(2, 3), replica_grouping=irregular),
            "each": popxl.variable(data(3), retrieval_mode="all_replicas"),
        }
        for variable in made.values():
            ops.add_(variable, index)
        made["sharded"], shard = popxl.replica_sharded_variable(data(7))
        ops.add_(shard, index)
        made["pairs"], shard = popxl.replica_sharded_variable(data(7), shard_over=2)
        ops.add_(shard, index)
        buffer = popxl.remote_buffer((3,), popxl.float32)
        made["remote"] = popxl.remote_variable(data(2, 3), buffer, replica_grouping=halves)
        ops.remote_store(buffer, 0, ops.remote_load(buffer, 0) + index)
    with popxl.Session(ir) as session:
        session.write_variable_data(made["sharded"], -data(7))
        session.run()
        if popdist.getInstanceIndex() == 0:
            session.get_tensor_data(made["each"])  # needs no other instance
        return {name: session.get_tensor_data(variable).copy() for name, variable in made.items()}


def step(replication):
    """The trainer's step, with a weight for every second replica and the optimiser's state in shards."""

    def forward(x, seed, own, shared):
        noise = ops.random_normal(seed, x.shape)
        return ops.sumsquare(ops.tanh((x + noise) @ own) @ shared), noise

    with (ir := popxl.Ir(replication)).main_graph:
        own = popxl.variable(data(2, 3, 3) - 1, replica_grouping=ir.replica_grouping(stride=2))
        shared, x = popxl.variable(data(3, 5)), popxl.TensorSpec((2, 3), popxl.float32)
        graph = ir.create_graph(forward, x, popxl.TensorSpec((2,), popxl.uint32), own, shared)
    batch = MicroBatch.from_graph(graph, {"own": own, "shared": shared}, ["loss", "noise"], "seed")
    adam = partial(optimizers.Adam, lr=RATE, hooks=[optimizers.clip_global_norm(0.5)])
    locations = Locations(optimizer_state=Location(off_chip=True, sharded=True))
    plan = StepPlan(loss="loss", optimizer=adam, accumulation=2, locations=locations)
    with StepSession(Step(batch, plan)) as session:
        for _ in range(2):
            noise = session(data(2, ir.replication_factor, 2, 3)[:, ir.instance_replicas])["noise"]
        return session.weights() | {"noise": noise.swapaxes(0, 1)}


def facts():
    names = (
        "InstanceIndex LocalInstanceIndex NumInstances NumLocalReplicas NumTotalReplicas ReplicaIndexOffset"
    )
    return {
        "launched": popdist.isPopdistEnvSet(),
        "joined": popdist.isBackendInitialized(),
        "chosen": popdist.execute_on_instances({1}, lambda word: word, "yes"),
        "arguments": sys.argv[2:],
        **{name: getattr(popdist, f"get{name}")() for name in names.split()},
    }


def everything():
    results = {
        "large": run_once("popdist", large_sum, lambda replicas: data(replicas, LARGE)),
        "random": run_once("popdist", random_numbers, seeds),
        "variables": variables("popdist"),
        "step": step("popdist"),
        "facts": facts(),
    }
    for backend in BACKENDS:
        for build in (every_collective, branches):
            results[f"{build.__name__} {backend}"] = run_once(
                "popdist", build, lambda n: data(n, 5, 3), backend
            )
    return results | {layout: train("popdist", layout) for layout in LAYOUTS}


if __name__ == "__main__":
    text = json.dumps(everything(), default=np.ndarray.tolist)
    Path(sys.argv[1], f"{popdist.getInstanceIndex()}.json").write_text(text)
