import numpy as np
import pytest
from onnx import helper

import popxl
from popxl.errors import ModelImportError
from popxl.importers.onnx import Converter, UnsupportedModelError, infer_types
from tests.building import kinds
from tests.importers.onnx.running import normal, parse, run_main

X, W = normal(2, 3), normal(3, 3)


def two_stages():
    return parse(
        """g (float[2, 3] x) => (float[2, 3] y) {
            [first] h = MatMul<__ipu_number = 0, __pipeline_stage = 0, __available_memory = 0.25>(x, w)
            r = Relu(h)
            [second] m = MatMul<__ipu_number = 1, __pipeline_stage = 1, __partials_type = "half">(r, w)
            size = Shape(m)
            y = Add<__ipu_number = 1, __pipeline_stage = 1>(m, r)
        }""",
        w=W,
    )


def test_any_tensor_by_name_with_initializers_as_constants(ir):
    def build(x):
        converter = Converter(two_stages(), placement=False)
        converter["x"] = x
        converter.convert()
        np.testing.assert_array_equal(converter.value("size"), [2, 3])
        with pytest.raises(ModelImportError, match="nothing defines the tensor 'z'"):
            converter["z"]
        return converter["r"], converter["size"]

    r, size = run_main(ir, build, [X])
    np.testing.assert_allclose(r, np.maximum(X @ W, 0), atol=1e-6)
    np.testing.assert_array_equal(size, [2, 3])
    assert {op.ipu for op in ir.main_graph.ops} == {0}


def test_node_attributes_place_and_tag_the_ops(ir):
    converter = Converter(two_stages())
    converter["x"], converter["w"] = popxl.variable(X), popxl.variable(W)
    for node in converter.model.proto.graph.node:
        converter.convert([node])
    first, second = converter["h"].producer, converter["m"].producer
    assert [converter[name].ipu for name in "hrmy"] == [0, 0, 1, 1]
    assert kinds(ir.main_graph).count("ipu_copy") == 2  # w and r, once each
    assert second.tags == {"pipeline_stage": 1, "onnx_node": "second"}
    assert (first.attributes["available_memory_proportion"], second.attributes["partials_type"]) == (
        0.25,
        popxl.float16,
    )
    with popxl.ipu(1):
        (y,) = run_main(ir, lambda: [converter["y"]], [])
    r = np.maximum(X @ W, 0)
    np.testing.assert_allclose(y, r @ W + r, atol=1e-5)


def test_an_old_dropout_drops_only_in_training_and_needs_a_seed(ir):
    proto = parse("g (float[1000] x) => (float[1000] y) { y = Dropout<ratio = 0.5>(x) }", opset=10)

    def converted(**options):
        converter = Converter(proto, **options)
        converter["x"] = popxl.constant(np.ones(1000))
        converter.convert()
        return converter["y"]

    with pytest.raises(ModelImportError, match="no seed"):
        converted(training=True)
    seed = popxl.constant([1, 2], popxl.uint32)
    kept, dropped = run_main(ir, lambda: [converted(), converted(training=True, seed=seed)], [])
    assert (set(kept), set(dropped)) == ({1}, {0, 2})


def test_types_are_inferred_node_by_node(ir):
    known = {"x": popxl.TensorSpec((2, 3, 4), popxl.float16), "order": np.array([2, 0, 1])}
    for node in (
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("Gather", ["shape", "order"], ["turned"]),
        helper.make_node("Reshape", ["x", "turned"], ["r"]),
        helper.make_node("TopK", ["r"], ["values", "indices"], k=2),
        helper.make_node("L1", ["values"], ["loss"], domain="ai.graphcore"),
    ):
        known |= infer_types(node, known, {"ai.onnx": 9, "ai.graphcore": 1})
    assert [str(known[name]) for name in ("values", "indices", "loss")] == [
        "float16[4, 2, 2]",
        "int64[4, 2, 2]",
        "float16[]",
    ]
    assert not ir.main_graph.tensors
    with pytest.raises(UnsupportedModelError, match="do not broadcast"):
        infer_types(helper.make_node("Add", ["x", "r"], ["y"]), known, {"": 9})


def test_a_whole_model_keeps_its_placement_and_is_given_inputs_from_elsewhere():
    model = popxl.from_onnx(two_stages())
    assert [op.ipu for op in model.graph.ops if op.kind == "matmul"] == [0, 1]
    with model.ir.main_graph, popxl.ipu(1):
        (y,) = run_main(model.ir, model, [X])
    r = np.maximum(X @ W, 0)
    np.testing.assert_allclose(y, r @ W + r, atol=1e-5)
