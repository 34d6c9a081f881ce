"""Builds a recipe with popxl."""

import popxl
from popxl import ops
from popxl.ops import var_updates
from tests.building import store
from tests.property.networks.recipe import ADAM_EPSILON, BETA2, MOMENTUM, WEIGHT_DECAY


def _add_nodes(nodes, tensors, half):
    for node in nodes:
        arguments = [tensors[x] for x in node.arguments]
        if node.half:
            result = node.popxl(*(ops.cast(t, half) for t in arguments))
            tensors[node.result] = ops.cast(result, popxl.float32)
        else:
            tensors[node.result] = node.popxl(*arguments)


def _graph_of(add, tensors, inputs, outputs, by_ref=()):
    """A graph whose body is `add`, which reads and fills a dict of the values' tensors."""

    def body():
        inner = {x: popxl.graph_input(x.shape, tensors[x].dtype, x.name, by_ref=x in by_ref) for x in inputs}
        with popxl.in_sequence():
            add(inner)
        return tuple(inner[x] for x in outputs)

    return popxl.gir().create_graph(body)


class Built:
    """The Ir, with its `source` stream, its `streams` to the host by name, and its `variables` by value."""

    def __init__(self, recipe):
        self.recipe, self.ir, self.streams = recipe, popxl.Ir(replication=recipe.replicas), {}
        self.ir.num_host_transfers = recipe.steps
        with self.ir.main_graph, popxl.in_sequence():
            self.source = popxl.h2d_stream(recipe.network.input.shape, popxl.float32)
            self.variables = {x: popxl.variable(x.data.copy(), name=x.name) for x in recipe.variables}
            if recipe.wrapping == "inline":
                self._step(dict(self.variables))
                return
            written = {x for w, state in recipe.state.items() for x in (w, *state)}
            step = _graph_of(self._step, self.variables, recipe.variables, [], written)
            if recipe.wrapping == "call":
                ops.call(step, *self.variables.values())
            else:
                ops.repeat(step, recipe.steps, *self.variables.values())

    def _step(self, tensors):
        recipe = self.recipe
        tensors[recipe.network.input] = ops.host_load(self.source)
        if recipe.network.training:
            gradients = self._differentiate(tensors)
            self.streams |= {f"the gradient of {x.name}": store(gradients[x]) for x in recipe.shown_gradients}
            for w, state in recipe.state.items():
                self._update(tensors[w], gradients[w], *(tensors[x] for x in state))
        else:
            self._forward(tensors)
        self.streams |= {x.name: store(tensors[x]) for x in recipe.shown}

    def _forward(self, tensors):
        nodes, called, half = self.recipe.network.nodes, self.recipe.called, self.recipe.half
        inside, after = nodes[called.start : called.stop], nodes[called.stop :]
        _add_nodes(nodes[: called.start], tensors, half)
        if inside:
            needed = {*self.recipe.shown, *(x for node in after for x in node.arguments)}
            inputs = list(dict.fromkeys(x for node in inside for x in node.arguments if x in tensors))
            outputs = [node.result for node in inside if node.result in needed]
            graph = _graph_of(lambda inner: _add_nodes(inside, inner, half), tensors, inputs, outputs)
            tensors.update(zip(outputs, ops.call(graph, *(tensors[x] for x in inputs)), strict=True))
        _add_nodes(after, tensors, half)

    def _differentiate(self, tensors):
        recipe = self.recipe
        inputs = [recipe.network.input, *recipe.network.variables]
        wanted = [x for x in inputs if x in recipe.trained or x in recipe.shown_gradients]
        forward = _graph_of(self._forward, tensors, inputs, recipe.shown)
        required = [forward.inputs[inputs.index(x)] for x in wanted]
        backward = popxl.transforms.autodiff(forward, forward.outputs[:1], required)
        site = ops.call_with_info(forward, *(tensors[x] for x in inputs))
        tensors.update(zip(recipe.shown, site.outputs, strict=False))
        gradients = ops.call(backward.graph, 1.0, inputs_dict=backward.inputs_dict(site))
        return dict(zip(wanted, gradients, strict=True))

    def _update(self, w, direction, mean=None, square=None, count=None):
        if self.recipe.replicas > 1:
            direction = ops.collectives.replicated_all_reduce(direction, "mean")
        if square is not None:
            var_updates.accumulate_moving_average_square_(square, direction, BETA2)
        if mean is not None:
            direction = var_updates.accumulate_moving_average_(mean, direction, MOMENTUM)
        if square is not None:
            direction = var_updates.adam_updater(
                mean, square, w, count, WEIGHT_DECAY, MOMENTUM, BETA2, ADAM_EPSILON
            )
        ops.scaled_add_(w, direction, b=-self.recipe.rate)
