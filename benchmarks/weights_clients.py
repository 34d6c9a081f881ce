"""Cases for `benchmarks.weights_memory` in which a file or another framework has the weights first.

Each is given the layers and an empty folder, and returns the work that is measured.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import popxl
import popxl_addons as addons
from popxl import ops

Layers = Iterable[np.ndarray]
Work = Callable[[], object]

REPLICAS = 4


def _run(model: Callable[[popxl.Tensor], popxl.Tensor], width: int, then: Callable | None = None) -> None:
    ir = popxl.Ir(REPLICAS)
    with ir.main_graph:
        sink = addons.host_store(model(popxl.constant(np.ones((1, width), np.float32))))
    state = addons.NamedTensors.from_dict({t.name: t for t in ir.main_graph.variables})
    with addons.TaskSession([], [sink], state, ir=ir) as session:
        if then:
            then(session)
        assert (session.run()[sink] == 1).all()


def _chain(weights: Iterable[Any]) -> Callable[[popxl.Tensor], popxl.Tensor]:
    def model(x: popxl.Tensor) -> popxl.Tensor:
        for index, w in enumerate(weights):
            x = ops.matmul(x, popxl.variable(w, name=f"w{index}"))
        return x

    return model


def saved(save: str, load: str, layers: Layers, folder: Path, dtype: Any = np.float32) -> Work:
    """Load what a session has saved, and save it again. Both are named by their methods."""
    arrays = list(layers)
    ir, count, width = popxl.Ir(), len(arrays), len(arrays[0])
    with ir.main_graph:
        state = {f"w{index}": popxl.variable(w.astype(dtype)) for index, w in enumerate(arrays)}
        addons.host_store(state["w0"])
    getattr(addons.TaskSession([], [], addons.NamedTensors(**state), ir=ir), save)(folder)

    def transfer(session: addons.TaskSession) -> None:
        getattr(session, load)(folder)
        getattr(session, save)(folder)

    others = (np.full((width, width), 2, np.float32) for _ in range(count))
    return lambda: _run(_chain(others), width, transfer)


def _onnx_file(layers: Layers, folder: Path, external: bool) -> tuple[str, int]:
    import onnx
    from onnx import helper

    import popart  # noqa: F401 (so that importing is not measured)

    stored = [onnx.numpy_helper.from_array(w, f"w{index}") for index, w in enumerate(layers)]
    names, width = ["x", *(f"h{index}" for index in range(1, len(stored))), "y"], stored[0].dims[0]
    nodes = [helper.make_node("MatMul", [names[i], w.name], [names[i + 1]]) for i, w in enumerate(stored)]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (1, width)) for name in "xy")
    graph = helper.make_graph(nodes, "chain", [x], [y], stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)])
    onnx.save(model, folder / "model.onnx", save_as_external_data=external)
    return str(folder / "model.onnx"), width


def from_onnx(external: bool, layers: Layers, folder: Path) -> Work:
    """Import a file."""
    path, width = _onnx_file(layers, folder, external)
    return lambda: _run(lambda x: popxl.from_onnx(path)(x)[0], width)


def on_popart(constant: bool, layers: Layers, folder: Path) -> Work:
    """An InferenceSession of a file."""
    import popart

    path, width = _onnx_file(layers, folder, external=False)

    def work() -> None:
        options, device = popart.SessionOptions(), popart.DeviceManager().createCpuDevice()
        options.constantWeights = constant
        session = popart.InferenceSession(path, popart.DataFlow(1, ["y"]), device, userOptions=options)
        session.prepareDevice()
        anchors = session.initAnchorArrays()
        session.run(popart.PyStepIO({"x": np.ones((1, width), np.float32)}, anchors))
        assert (anchors["y"] == 1).all()

    return work


def from_torch(through_poptorch: bool, layers: Layers, folder: Path) -> Work:
    """The module is the user's. A tiny one goes first, since PyTorch imports its tracer only when it is used."""
    import torch

    import poptorch

    def module_of(arrays: Layers) -> Any:
        module = torch.nn.Sequential()
        for w in arrays:
            module.append(torch.nn.Linear(*w.shape, bias=False, device="meta"))
            module[-1].weight = torch.nn.Parameter(torch.from_numpy(w))
        return module.eval()

    def work(module: Any) -> None:
        width = module[0].in_features
        if through_poptorch:
            options = poptorch.Options().useIpuModel(True)
            assert (poptorch.inferenceModel(module, options)(torch.ones(1, width)) == 1).all()
        else:
            _run(lambda x: popxl.from_torch(module, x)(x), width)

    work(module_of([np.eye(2, dtype=np.float32)]))
    module = module_of(layers)
    return lambda: work(module)


def resnet() -> Callable[[], int]:
    """Its activations, its many ops and its kernels' working memory all count. It returns the weights' bytes."""
    import torch
    from transformers import ResNetConfig, ResNetModel

    import poptorch

    def work(module: Any) -> int:
        image = torch.ones(1, 3, 224, 224)
        model = poptorch.inferenceModel(module, poptorch.Options().useIpuModel(True))
        for _ in range(3):  # the second run fills the packed-weight cache
            model(image)
        return sum(t.nbytes for t in module.state_dict().values())

    tiny = ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], return_dict=False)
    work(ResNetModel(tiny).eval())
    module = ResNetModel(ResNetConfig(return_dict=False)).eval()
    return lambda: work(module)
