"""Runs a function of tensors on arrays, on the engine and on the reference back end."""

import numpy as np

import popxl
from popxl import ops
from popxl.backends import CpuBackend, ReferenceBackend
from popxl.dtype_sets import numeric_dtype
from tests.building import store
from tests.ops.table import FLOAT8, as_list

BACKENDS = {"engine": CpuBackend, "reference": ReferenceBackend}


def numpy_dtype(name):
    """The dtype of this name. For float8 it is the one of ml_dtypes, which NumPy can compute with."""
    return numeric_dtype(popxl.dtype.from_name(name))


def popxl_dtype(array):
    float8 = [name for name in FLOAT8 if numpy_dtype(name) == array.dtype]
    return popxl.dtype.as_dtype(float8[0] if float8 else array.dtype)


def build(function, arrays, replicas=1):
    """An Ir that streams the arrays through the function, with its feeds and its output streams."""
    ir, feeds = popxl.Ir(replication=replicas), {}
    with ir.main_graph, popxl.in_sequence():
        for array in map(np.asarray, arrays):
            stream = popxl.h2d_stream(array.shape[replicas > 1 :], popxl_dtype(array))
            feeds[stream] = array.view(stream.dtype.as_numpy())
        outputs = [store(t) for t in as_list(function(*[ops.host_load(stream) for stream in feeds]))]
    return ir, feeds, outputs


def evaluate(function, *arrays, replicas=1):
    """The function's list of results, by the name of the back end."""
    ir, feeds, outputs = build(function, arrays, replicas)
    results = {}
    for name, backend in BACKENDS.items():
        options = popxl.CompilationOptions(backend=backend(), verify_passes=True)
        with popxl.Session(ir, "cpu", options=options) as session:
            stored = session.run(feeds)
        results[name] = [stored[stream].view(numeric_dtype(stream.dtype)) for stream in outputs]
    return results


def gradients_of(function, count, wanted, inspect=None):
    """A function of `count` inputs and then a seed per floating result, which gives the wanted gradients.

    `inspect` is shown what autodiff returned.
    """

    def gradients(*tensors):
        inputs, seeds = tensors[:count], tensors[count:]
        graph = popxl.gcg().ir.create_graph(function, *inputs)
        provided = [t for t in graph.outputs if t.dtype.is_floating_point]
        info = popxl.transforms.autodiff(graph, provided, [graph.inputs[i] for i in wanted])
        if inspect:
            inspect(info)
        site = ops.call_with_info(graph, *inputs)
        return ops.call(info.graph, *seeds, inputs_dict=info.inputs_dict(site))

    return gradients
