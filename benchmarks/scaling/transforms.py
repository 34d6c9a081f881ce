"""Every transform of popxl and popxl_addons, on a model whose ops and weights both grow."""

from __future__ import annotations

import numpy as np

import popxl
import popxl_addons as addons
from benchmarks.scaling.measuring import Case, Meter
from benchmarks.scaling.programs import SHAPE, weight
from popxl import ops, transforms
from popxl_addons import performance_utils, remote, rts
from popxl_addons.optimizers import Adam
from popxl_addons.route_tensor import route_tensors_into_graph
from popxl_addons.transforms import disable_fc_pass, set_available_memory_proportion_by_ipu
from popxl_addons.transforms.repeat_graph import repeat_graph

SPEC = popxl.TensorSpec(SHAPE, popxl.float32)
LAYER_OPS = 4


def layer(x: popxl.Tensor, w: popxl.Tensor) -> popxl.Tensor:
    """A residual block."""
    return x + ops.relu(x @ w) * x


class Model(addons.Module):
    """Each layer has a named weight."""

    def build(self, x: popxl.Tensor, size: int) -> popxl.Tensor:
        """About `size` ops."""
        for index in range(size // LAYER_OPS):
            x = layer(x, self.add_variable_input(f"w{index}", lambda: np.ones(SHAPE, np.float32)))
        return x


def load() -> popxl.Tensor:
    """From a new stream."""
    return ops.host_load(popxl.h2d_stream(SHAPE, popxl.float32))


def store(t: popxl.Tensor) -> None:
    """To a new stream."""
    ops.host_store(popxl.d2h_stream(t.shape, t.dtype), t)


def unrolled(size: int) -> tuple[popxl.Tensor, list[popxl.Tensor]]:
    """The model in the main graph: its result and its weights."""
    x, weights = load(), [weight() for _ in range(size // LAYER_OPS)]
    for w in weights:
        x = layer(x, w)
    return x, weights


def shared_weight(size: int, meter: Meter) -> None:
    """One weight is used throughout, so its gradient is one long sum."""

    def model(x: popxl.Tensor, w: popxl.Tensor) -> popxl.Tensor:
        for _ in range(size // LAYER_OPS):
            x = layer(ops.print_tensor(x), w)
        return x

    graph = popxl.Ir().create_graph(model, SPEC, SPEC)
    with meter("without_effects"):
        silent = transforms.without_effects(graph)
    with meter("autodiff"):
        info = transforms.autodiff(silent)
    with meter("decompose_sum"):
        transforms.decompose_sum(info.graph)


def exchanges(size: int, meter: Meter) -> None:
    """All transfers are in one block."""
    with popxl.Ir().main_graph as main:
        main.ir.options.numIOTiles = 32
        with meter("merge_exchange"), transforms.merge_exchange():
            loaded = [load() for _ in range(size // 2)]
        with popxl.io_tiles():
            moved = [ops.io_tile_copy(t) for t in loaded]
        with meter("io_tile_exchange"), transforms.io_tile_exchange():
            for t in moved:
                store(t)
    with meter("Session"):
        popxl.Session(main.ir)
    with meter("estimate"):
        popxl.estimate(main.ir)


def pipelined_training(size: int, meter: Meter) -> None:
    """A model is spread over IPUs, differentiated in place and pipelined."""
    with popxl.Ir().main_graph as main:
        main.ir.num_host_transfers = 8
        result, weights = unrolled(size)
        loss = ops.sum(result)
        store(loss)
        with meter("auto_shard"):
            transforms.auto_shard(main, 4)
        with meter("backward"):
            gradients = addons.backward(loss, weights)
        for gradient in gradients:
            with popxl.editing.beside(gradient):
                ops.var_updates.accumulate_(weight(), gradient)
        with meter("stages_by_placement"):
            stages = addons.stages_by_placement(main.ops)
        with meter("pipeline_ops"):
            addons.pipeline_ops(stages, 8)
    with meter("Session"):
        popxl.Session(main.ir)
    with meter("estimate"):
        popxl.estimate(main.ir)


def pipeline_by_hand(size: int, meter: Meter) -> None:
    """Every activation of the first stage waits for the last."""
    with popxl.Ir().main_graph, meter("pipelined_execution"), addons.pipelined_execution(6) as pipeline:
        with pipeline.stage(0):
            saved = [load()]
            for _ in range(size // 2):
                saved.append(ops.relu(saved[-1]))
            x = saved[-1].copy_to_ipu(1)
        with pipeline.stage(1), popxl.ipu(1):
            x = ops.relu(x).copy_to_ipu(0)
        with pipeline.stage(2):
            for activation in saved:
                x = x * activation
            store(x)


def early_backward(size: int, meter: Meter) -> None:
    """Each step of a recurrence has a head, which is differentiated at once."""
    with popxl.Ir().main_graph, meter("Backprop"):
        x, recurrent, head = load(), weight(), weight()
        backprop = addons.Backprop([recurrent, head])
        for _ in range(size // (LAYER_OPS + 2)):
            x = layer(x, recurrent)
            backprop.early_backward(ops.sum(x @ head), until=x)
        backprop.backward()


def module_training(size: int, meter: Meter) -> None:
    """The transforms of graphs with named arguments."""
    with popxl.Ir().main_graph as main:
        with meter("Module.create_graph"):
            factories, graph = Model().create_graph(SPEC, size)
        _, other = Model().create_graph(SPEC, size)
        with meter("autodiff"):
            addons.autodiff(other)
        with meter("autodiff_with_accumulation"):
            sums, gradient = addons.autodiff_with_accumulation(graph, graph.args.tensors)
        with meter("recompute_graph"):
            gradient = addons.recompute_graph(gradient)
        with meter("bind and call"):
            x = load()
            site = graph.bind(factories.init()).call_with_info(x)
            gradient.bind(sums.init()).call(x, args=gradient.grad_graph_info.inputs_dict(site))
        with meter("hints and FLOPs"):
            set_available_memory_proportion_by_ipu(main.ir, [0.2])
            disable_fc_pass(main.ir)
            performance_utils.total_FLOPs(main.ir)


def batch_serial(size: int, meter: Meter) -> None:
    """Every activation goes through a remote buffer."""
    with popxl.Ir().main_graph as main:
        main.ir.options.numIOTiles = 32
        _, graph = Model().create_graph(SPEC, size)
        x, y = graph.graph.inputs[0], graph.graph.outputs[0]
        table = addons.batch_serial_buffer(x)
        with meter("batch_serialise"):
            addons.batch_serialise(graph, 4, {x: (table, 0)}, {}, {y: (table, 1)}, io_mode="io_overlapped")
        _, gradient = addons.autodiff_with_accumulation(graph, graph.args.tensors)
        handles = {x: (table, 0), gradient.graph.inputs[0]: (table, 2)}
        with meter("batch_serialise_fwd_and_grad"):
            addons.batch_serialise_fwd_and_grad(graph, gradient, graph.args, 4, handles, {}, {y: (table, 1)})


def loops(size: int, meter: Meter) -> None:
    """The main graph becomes a loop, and many tensors are then passed into it."""
    with popxl.Ir().main_graph as main:
        store(unrolled(size)[0])
        outside = [weight() for _ in range(size // LAYER_OPS)]
        with meter("repeat_graph"):
            body = repeat_graph(main, 2)
        with meter("route_tensors_into_graph"):
            route_tensors_into_graph(outside, body)
    with meter("lint"):
        popxl.lint(main.ir)


def trees_of_weights(size: int, meter: Meter) -> None:
    """Weights are sharded, kept in remote buffers and optimised."""
    with popxl.Ir(2).main_graph:
        factories, _ = Model().create_graph(SPEC, size)
        with meter("remote buffers"):
            buffers = remote.named_variable_buffers(factories)
            factories.init_remote(buffers)
            loading, names = remote.load_remote_graph(buffers)
            shards = addons.NamedTensors.pack(names, loading.call(0))
            remote.store_remote_graph(buffers).bind(shards).call(0)
        with meter("sharding"):
            gathering, names = rts.all_gather_replica_sharded_graph(shards)
            whole = addons.NamedTensors.pack(names, gathering.bind(shards).call())
            rts.reduce_replica_sharded_graph(whole)[0].bind(whole).call()
        variables = factories.init()
        with meter("optimiser"):
            Adam(variables, lr=0.1).step(whole)


CASES = {
    run.__name__: Case(run, 2_000)
    for run in (
        shared_weight,
        exchanges,
        pipelined_training,
        pipeline_by_hand,
        early_backward,
        module_training,
        batch_serial,
        loops,
        trees_of_weights,
    )
}
