"""Cases for `benchmarks.weights_memory` with the addons' layers, whose weights are placed in each of four ways.

Each is given the layers and an empty folder, and returns the work that is measured.
"""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

import popxl
import popxl_addons as addons
from benchmarks.weights_clients import REPLICAS, Layers, Work
from popxl import ops
from popxl_addons.layers import Linear

ON_CHIP, PARALLEL, REMOTE, SHARDED = PLACES = ("on chip", "tensor-parallel", "remote", "remote and sharded")


def _session(place: str, count: int, width: int) -> addons.TaskSession:
    ir, state = popxl.Ir(REPLICAS), addons.NamedTensors()
    with ir.main_graph, popxl.in_sequence():
        x = popxl.constant(np.ones((1, width), np.float32))
        parts = REPLICAS if place == PARALLEL else 1
        layer = Linear(
            width // parts, bias=False, replica_grouping=ir.replica_grouping(group_size=REPLICAS // parts)
        )
        factories, graph = layer.create_graph(x)
        if is_remote := place in (REMOTE, SHARDED):
            buffers = addons.named_variable_buffers(factories, count, place == SHARDED)
        for index, name in enumerate(f"layer{index}" for index in range(count)):
            state.insert(
                name, factories.init_remote(buffers, index, name) if is_remote else factories.init(name)
            )
            w = addons.load_remote(buffers, index).weight if is_remote else state[name].weight
            if place == SHARDED:
                w = ops.collectives.replicated_all_gather(w).reshape((width, width))
            (x,) = graph.bind(addons.NamedTensors(weight=w)).call(x)
            if place == PARALLEL:
                x = ops.collectives.replicated_all_gather(x).reshape((1, width))
        sink = addons.host_store(x)
    return addons.TaskSession([], [sink], state, ir=ir)


def _check(session: addons.TaskSession) -> None:
    assert (session.run()[session.outputs[0]] == 1).all()


def saved(place: str, save: str, load: str, layers: Layers, folder: Path) -> Work:
    """Initialise, load what a session has saved, and save it again. Both are named by their methods."""
    arrays = list(layers)
    sizes = len(arrays), len(arrays[0])
    first = _session(place, *sizes)
    for variable, w in zip(first.state.tensors, arrays, strict=True):
        first.write_variable_data(variable, np.stack(np.hsplit(w, REPLICAS)) if place == PARALLEL else w)
    getattr(first, save)(folder)

    def work() -> None:
        with _session(place, *sizes) as session:
            getattr(session, load)(folder)
            _check(session)
            getattr(session, save)(folder)

    return work


def from_shards(layers: Layers, folder: Path) -> Work:
    """Load several safetensors files by their index, with other names and transposed."""
    from safetensors.numpy import save_file

    files = {}
    for index, w in enumerate(layers):
        name = f"model.layer{index}.weight"
        save_file({name: w}, folder / files.setdefault(name, f"{index}.safetensors"))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    sizes = len(files), len(w)

    def work() -> None:
        with _session(ON_CHIP, *sizes) as session:
            session.load_weights(
                folder, rename=lambda name: name[len("model.") :], transform=lambda _, w: w.T
            )
            _check(session)

    return work


def from_mapping(place: str, layers: Layers, folder: Path) -> Work:
    """Write the weights of PyTorch's layers, which are the user's, by `torch_mapping`."""
    import torch

    twins = []
    for w in layers:
        twins.append(torch.nn.Linear(*w.shape, bias=False, device="meta"))
        twins[-1].weight = torch.nn.Parameter(torch.from_numpy(w))

    def work() -> None:
        with _session(place, len(twins), twins[0].in_features) as session:
            weights = addons.WeightsDict()
            for index, twin in enumerate(twins):
                weights.update(Linear.torch_mapping(session.state[f"layer{index}"], twin))
            session.write_variables_data(weights)
            _check(session)

    return work
