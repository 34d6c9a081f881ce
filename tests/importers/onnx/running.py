"""Builds small models, and runs models on popxl and on onnxruntime."""

import numpy as np
import onnx.parser
from onnx import helper

import popxl
from popxl import ops
from tests.building import store


def parse(text, opset=17, functions="", **initializers):
    """A model from a graph in ONNX's text form, with these arrays as its initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.graphcore": 1, "local": 1]>'
    model = onnx.parser.parse_model(f"{header}\n{text}\n{functions}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(a), n) for n, a in initializers.items()
    )
    return model


def run_main(ir, build, feeds):
    """The values of the tensors that `build` makes in the main graph from a tensor for each array."""
    with ir.main_graph:
        sources = [popxl.h2d_stream(array.shape, popxl.dtype.as_dtype(array)) for array in feeds]
        results = build(*map(ops.host_load, sources))
        sinks = [store(t) for t in results]
    ipus = 1 + max((op.ipu for graph in ir.graphs for op in graph.ops), default=0)
    with popxl.Session(ir, "cpu" if ipus == 1 else "ipu_model") as session:
        outputs = session.run(dict(zip(sources, feeds, strict=True)))
    return [outputs[sink] for sink in sinks]


def single(op_type, opset, inputs, outputs=1, constants=(), **attributes):
    """A model of one node, and its feeds. `constants` are the positions of the inputs that are initializers."""
    domain, _, name = op_type.rpartition(".")
    names = ["" if x is None else f"i{index}" for index, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    stored = [onnx.numpy_helper.from_array(arrays.pop(names[index]), names[index]) for index in constants]
    results = [f"o{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(name, names, results, domain=domain, **attributes)],
        "g",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in arrays.items()
        ],
        [onnx.ValueInfoProto(name=n) for n in results],
        stored,
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid(domain, opset)]), arrays


def run_imported(model, feeds):
    arrays = [np.asarray(feeds[name]).astype(t.dtype.as_numpy()) for name, t in model.inputs.items()]
    return run_main(model.ir, model, arrays)


def run(proto, feeds, **options):
    return run_imported(popxl.from_onnx(proto, feeds, **options), feeds)


def run_onnxruntime(proto, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Its optimiser fuses some graphs that only resemble a layer norm.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = proto.SerializeToString() if isinstance(proto, onnx.ModelProto) else proto
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(None, feeds)


def check_against_onnxruntime(proto, feeds, tolerance=2e-5, **options):
    """Returns the imported model."""
    model = popxl.from_onnx(proto, feeds, **options)
    for found, expected in zip(run_imported(model, feeds), run_onnxruntime(proto, feeds), strict=True):
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)
