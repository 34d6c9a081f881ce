"""Programs for the report to show."""

import functools

import popxl
from popxl import ops
from tests.model.programs import estimate, keep, load, program, weight

MARKUP = '</script><img src=x onerror="alert(1)">[/b][red]:smile:&amp;{{7*7}}<!--'
SLOW_IPU = 2


def stage(x, w, depth):
    for _ in range(depth):
        x = x @ w
    return x


def pipeline(batches):
    """Three stages with a ramp-up and a loop. The last has twice the work."""
    weights, graphs, inputs = [], [], []
    for ipu, depth in enumerate((3, 3, 6)):
        with popxl.ipu(ipu):
            weights.append(weight(2048, 2048, name=f"w{ipu}"))
            inputs.append(load(256, 2048))
            graphs.append(popxl.gir().create_graph(stage, inputs[-1], weights[-1], depth))

    def cycle(inputs, weights: list[popxl.TensorByRef], active=3):
        results = [ops.call(graphs[i], inputs[i], weights[i])[0] for i in range(active)]
        moved = {(i + 1) % 3: y.copy_to_ipu((i + 1) % 3) for i, y in enumerate(results)}
        return [moved.get(i, x) for i, x in enumerate(inputs)]

    inputs = cycle(cycle(inputs, weights, 1), weights, 2)
    for x in ops.repeat(popxl.gir().create_graph(cycle, inputs, weights), batches, inputs, weights):
        with popxl.ipu(x.ipu):
            keep(x)


@functools.cache
def pipelined(batches=6):
    return estimate(lambda: pipeline(batches))


def with_names(name):
    """An Ir that does not fit, in which a variable, a scope, a graph and a source file all have this name."""

    def build():
        graph = popxl.gir().create_empty_graph(name)
        with graph:
            popxl.graph_output(ops.exp(popxl.graph_input((8, 250_000), popxl.float16, name)))
        with popxl.name_scope(name):
            tensors = {"x": load(8, 2048), "w": weight(2048, 250_000, name=name)}
            y = eval(compile("x @ w", name.replace("/", "|"), "eval"), tensors)
        keep(ops.call(graph, y)[0])

    return program(build)
