import numpy as np
import pytest
from onnx import helper

import popxl
from popxl.errors import ModelImportError
from popxl.importers.onnx import Converter, UnsupportedModelError, infer_types
from popxl_addons.optimizers import SGD
from popxl_addons.trainer import Step, StepPlan, StepSession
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


def placements(graph):
    """The IPU and the stage of each node's ops. A node must have only one of each."""
    found = {(op.tags["onnx_node"], op.ipu, op.stage) for op in graph.ops if op.kind != "ipu_copy"}
    assert len(found) == len({name for name, *_ in found})
    return {name: (ipu, stage) for name, ipu, stage in found}


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (
            "__ipu_number = 1, __pipeline_stage = 0",
            "__ipu_number = 0, __pipeline_stage = 1",
            [(1, 0), (0, 1)],
        ),
        ("__ipu_number = 0", "__ipu_number = 1", [(0, 0), (1, 1)]),
        ("__pipeline_stage = 1", "__pipeline_stage = 2", [(0, 1), (0, 2)]),
    ],
)
def test_an_unmarked_node_joins_the_latest_stage_that_it_reads(first, second, expected):
    proto = parse(
        f"""g (float[2, 3] x) => (float[2, 3] y) {{
            n = Neg(x)  h = MatMul<{first}>(n, w)  r = Relu(h)  m = MatMul<{second}>(r, w)  y = Add(r, m)
        }}""",
        w=W,
    )
    model = popxl.from_onnx(proto)
    assert placements(model.graph) == dict.fromkeys("nhr", expected[0]) | dict.fromkeys("my", expected[1])
    r = np.maximum(-X @ W, 0)
    np.testing.assert_allclose(run_main(model.ir, model, [X])[0], r + r @ W, atol=1e-5)


def test_a_model_without_marks_has_no_stages():
    model = popxl.from_onnx(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"))
    assert placements(model.graph) == {"y": (0, None)}


@pytest.mark.parametrize(
    "operator", ["local.Twice<__ipu_number = 1>", "Shrink<lambd = 0.0, __ipu_number = 1>"]
)
def test_the_body_of_a_function_goes_where_its_node_does(operator):
    proto = parse(
        f"g (float[2, 3] x) => (float[2, 3] y) {{ h = Neg<__ipu_number = 0>(x)  y = {operator}(h) }}",
        functions='<domain: "local", opset_import: ["": 17]> Twice (a) => (c) { b = Neg(a)  c = Neg(b) }',
    )
    model = popxl.from_onnx(proto)
    assert placements(model.graph) == {"h": (0, 0), "y": (1, 1)}
    assert kinds(model.graph).count("ipu_copy") == 1
    np.testing.assert_array_equal(run_main(model.ir, model, [X])[0], -X)


def test_the_nodes_of_a_function_keep_their_own_marks():
    proto = parse(
        "g (float[2, 3] x) => (float[2, 3] y) { h = local.Split2(x)  y = Abs(h) }",
        functions="""<domain: "local", opset_import: ["": 17]>
            Split2 (a) => (c) { b = Neg<__ipu_number = 0>(a)  c = Relu<__ipu_number = 1>(b) }""",
    )
    graph = popxl.from_onnx(proto).graph
    assert [(op.ipu, op.stage) for op in graph.ops] == [(0, 0), (0, 0), (1, 1), (1, 1)]
    assert kinds(graph) == ["negate", "ipu_copy", "relu", "abs"]


def test_a_partly_marked_model_trains_in_a_pipeline():
    proto = parse(
        """g (float[2, 3] x) => (float loss) {
            h = MatMul<__ipu_number = 0>(x, w)  r = Relu(h)  m = MatMul<__ipu_number = 1>(r, v)
            y = Add(r, m)  loss = ReduceSum<keepdims = 0>(y)
        }""",
        w=W,
        v=-W,
    )
    plan = StepPlan(
        loss="loss", optimizer=lambda w: SGD(w, lr=0.1), accumulation=3, reduction="sum", pipelined=True
    )
    x = normal(6, 3)
    with StepSession(Step(popxl.from_onnx(proto), plan), "ipu_model") as session:
        session(x)
        found = session.weights()
    r, ones = np.maximum(x @ W, 0), np.ones((6, 3))
    np.testing.assert_allclose(found["v"], -W - 0.1 * r.T @ ones, atol=1e-5)
    np.testing.assert_allclose(found["w"], W - 0.1 * x.T @ ((ones - ones @ W.T) * (r > 0)), atol=1e-5)
