"""Builds a generated program with popxl's public API."""

import contextlib
import math

import numpy as np

import popxl
from popxl import ops
from tests.property.programs import PERIOD, REMOTE_ENTRIES, THRESHOLD, small_integers


class Built:
    """The Ir, with its variables by value, and its streams and remote buffers by shape."""

    def __init__(self, program):
        self.program, self.dtype = program, getattr(popxl, program.dtype)
        self.ir = popxl.Ir(replication=program.replicas)
        self.ir.num_host_transfers = program.main.cost
        self.ir.options.enableInplaceAmbiguityChecking = program.in_sequence
        self.graphs = {}
        with self.ir.main_graph:
            self.inputs = {
                shape: popxl.h2d_stream(shape, self.dtype) for shape in program.shapes_of("host_load")
            }
            self.outputs = {
                shape: popxl.d2h_stream(shape, self.dtype) for shape in program.shapes_of("host_store")
            }
            self.remote = {
                shape: popxl.remote_buffer(shape, self.dtype, REMOTE_ENTRIES)
                for shape in program.shapes_of("remote")
            }
            self.variables = {value: self.variable(value) for value in program.main.inputs}
        for graph in program.graphs[:-1]:
            self.graphs[graph] = self.ir.create_empty_graph(graph.name)
            with self.graphs[graph]:
                inputs = {
                    v: popxl.graph_input(v.shape, self.dtype, v.name, v in graph.by_ref) for v in graph.inputs
                }
                self.fill(graph, inputs)
        with self.ir.main_graph:
            self.fill(program.main, dict(self.variables))

    def variable(self, value):
        if self.program.replicas == 1:
            return popxl.variable(np.zeros(value.shape), self.dtype, value.name)
        data, apart = np.zeros((self.program.replicas, *value.shape)), self.ir.replica_grouping(group_size=1)
        return popxl.variable(data, self.dtype, value.name, replica_grouping=apart)

    def exceeds(self, x, number, dtype=popxl.bool):
        return ops.cast(ops.greater(x, popxl.constant(number, self.dtype)), dtype)

    def fill(self, graph, tensors):
        with popxl.in_sequence() if self.program.in_sequence else contextlib.nullcontext():
            for step in graph.steps:
                operands = [tensors[value] for value in step.operands]
                if step.op in ("call", "repeat", "if_positive"):
                    results = self.control_flow(step, tensors)
                else:
                    results = [
                        self.op(step.op, (step.results or step.operands)[0].shape, operands, step.attributes)
                    ]
                    if results[0] is not None and results[0].producer and results[0].producer.modified_inputs:
                        ops.identity(
                            results[0]
                        )  # a write that nothing reads may be refused, and this copy is pruned
                tensors.update(zip(step.results, results, strict=False))
        for value in graph.outputs:
            popxl.graph_output(tensors[value])

    def op(self, name, shape, operands, attributes):
        if name in ("reshape", "reshape_"):
            return getattr(ops, name)(*operands, shape)
        if name in ("slice", "slice_"):
            bounds = (
                [getattr(s, bound) for s in attributes["slices"]] for bound in ("start", "stop", "step")
            )
            return getattr(ops, name)(*operands, *bounds)
        if name in ("concat", "concat_"):
            return getattr(ops, name)(operands, **attributes)
        if name.startswith("dynamic"):
            x, chooser, *update = operands
            index = self.exceeds(chooser, 0, popxl.uint32) * attributes["start"]
            return getattr(ops, name)(x, index, *update, [attributes["axis"]], [attributes["size"]], False)
        if name.startswith("remote"):
            entry = attributes["entry"]
            offset = self.exceeds(operands.pop(), 0, popxl.int32) if entry is None else entry
            return getattr(ops, name)(self.remote[shape], offset, *operands)
        if "groups" in attributes:
            group = self.ir.replica_grouping_from_assignments(attributes["groups"])
            reduction = {"op": attributes["reduction"]} if "reduction" in attributes else {}
            return getattr(ops.collectives, f"replicated_{name}")(*operands, group=group, **reduction)
        special = {
            "constant": lambda seed: popxl.constant(small_integers(seed, shape), self.dtype),
            "init": lambda: ops.init(shape, self.dtype),
            "positions": lambda: ops.cast(ops.arange(math.prod(shape)) % PERIOD, self.dtype).reshape(shape),
            "host_load": lambda: ops.host_load(self.inputs[shape]),
            "host_store": lambda x: ops.host_store(self.outputs[shape], x),
            "clip": lambda x: ops.clip(x, -3, 4),
            "select": lambda x, y, z: ops.where(ops.greater(x, y), z, x),
            "cast_and_back": lambda x, dtype: ops.cast(ops.cast(x, getattr(popxl, dtype)), self.dtype),
            "likely": lambda x, axis: self.exceeds(ops.softmax(x, axis), THRESHOLD, self.dtype),
            "outstanding": lambda *xs: self.exceeds(ops.layer_norm(*xs), THRESHOLD, self.dtype),
            "conv": lambda x, weight, step, padding: ops.conv(x, weight, (step,) * 2, (padding,) * 4),
            "max_pool": lambda x: ops.max_pool(x, (2, 2), (2, 2)),
            "cumsum": lambda x, axis: ops.cumsum(x, axis),
            "expand": lambda x, to: ops.identity(ops.broadcast_to(x, to)),
            "take": lambda x, rows: ops.gather(x, popxl.constant(rows, popxl.int32), zero_OOR=True),
            "scan": self.scan,
        }
        function = special.get(name) or getattr(ops, name, None) or getattr(ops.var_updates, name)
        return function(*operands, **attributes)

    def scan(self, table, state, weight, trips, reads):
        start, second, *_ = *trips, 0, 0

        def trip(row, table, state, weight):
            with popxl.in_sequence():
                state = ops.clip(state @ weight, -3, 4)
                if reads:
                    state = state + ops.dynamic_slice(table, row, [0], [1], True, zero_OOR=True)
                table = ops.dynamic_update_(table, row, state, [0], [1], True, skip_OOR=True)
                return row + (second - start), table, state

        arguments = popxl.constant(start, popxl.int32), table, ops.unsqueeze(state, 0), weight
        return ops.repeat(self.ir.create_graph(trip, *arguments), len(trips), *arguments)[1]

    def control_flow(self, step, tensors):
        sites = [step.attributes[name] for name in ("site", "then", "otherwise") if name in step.attributes]
        graphs = [self.graphs[site.graph] for site in sites]
        arguments = [
            [self.argument(tensors[v], v in site.modified) for v in site.arguments] for site in sites
        ]
        if step.op == "call":
            info = ops.call_with_info(*graphs, *arguments[0])
        elif step.op == "repeat":
            info = ops.repeat_with_info(*graphs, step.attributes["count"], *arguments[0])
        else:
            info = ops.conditional_with_info(self.exceeds(tensors[step.operands[0]], 0), *graphs, *arguments)
        for site, given in zip(sites, arguments, strict=True):
            for value, tensor in zip(site.arguments, given, strict=True):
                if value in site.modified:
                    info.set_parent_input_modified(tensor)
        return info.outputs

    @staticmethod
    def argument(tensor, modified):
        """Marking goes by tensor, so a marked argument gets an alias that no other input is given."""
        return ops.detach_(tensor) if modified else tensor
