"""Initializers that are large enough to be kept apart from their model."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import popart
import popxl
from popxl.errors import ModelImportError

W = np.arange(300 * 301, dtype=np.float32).reshape(300, 301) % 97


@pytest.mark.parametrize("kind", ["bytes", "file", "external"])
def test_they_outlast_their_source_and_are_saved_again(kind, tmp_path):
    builder, path = popart.Builder(), tmp_path / "m.onnx"
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [1, 300]))
    w, b = builder.addInitializedInputTensor(W), builder.addInitializedInputTensor(W[0])
    y = builder.aiOnnx.add([builder.aiOnnx.matmul([x, w]), b])
    builder.addOutputTensor(y)
    content = builder.getModelProto()
    onnx.save(onnx.load_from_string(content), path, save_as_external_data=kind == "external", location="data")
    source = content if kind == "bytes" else str(path)
    imported = popxl.from_onnx(source)
    session = popart.InferenceSession(
        source, popart.DataFlow(1, [y]), popart.DeviceManager().createCpuDevice()
    )
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    assert_array_equal(imported.weights[w], W, strict=True)
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({x: np.ones((1, 300), np.float32)}, anchors))
    assert_array_equal(anchors[y][0], W.sum(0) + W[0])
    session.modelToHost(str(path))
    assert_array_equal(onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0]), W)
    with pytest.raises(ModelImportError, match="truncated"):
        popxl.from_onnx(content[: len(content) // 2])
