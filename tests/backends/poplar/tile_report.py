"""Builds a program on the double without running it, and reads what the double found on the tiles."""

import functools
import re
from typing import NamedTuple

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.backends import PoplarBackend
from tests.building import store

TILE_BYTES = 624 * 1024
WORDS, WIDTH = 50_257, 768


class Report(NamedTuple):
    fullest: list[int]  # the bytes of each IPU's fullest tile
    notes: list[str]

    def most(self, verb, scope):
        """The largest tensor that an op in a name scope has "moved" or "rearranged"."""
        found = (re.match(rf"{verb} (\d+) .* {scope}/", note) for note in self.notes)
        return max((int(match[1]) for match in found if match), default=0)


def tiles_of(ir, folder):
    """A tile that overflows is reported, not refused."""
    ir.options.engineOptions["debug.allowOutOfMemory"] = "true"
    options = popxl.CompilationOptions(backend=PoplarBackend())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POPXL_POPLAR_TARGET", "compile_only")
        patch.setenv("POPLAR_DOUBLE_TILES", str(folder / "tiles"))
        options.backend.load(popxl.compiler.compile(ir, options), options).unload()
    lines = (folder / "tiles").read_text().splitlines()
    return Report([int(line.split()[1]) for line in lines if line.startswith("fullest")], lines)


def no_data(shape, dtype=popxl.float32):
    return popxl.DeferredData(shape, dtype, functools.partial(pytest.fail, "a weight was allocated"))


def weight(*shape, dtype=popxl.float32):
    return popxl.variable(no_data(shape, dtype))


def load(*shape, dtype=popxl.float32):
    return ops.host_load(popxl.h2d_stream(shape, dtype))


def gpt2_decoding(dtype):
    from examples.gpt2 import Decoder

    config = {"n_positions": 1024, "n_head": 12, "n_embd": WIDTH, "n_layer": 12, "vocab_size": WORDS}
    shapes = {"ln_1": (), "ln_2": (), "attn.c_attn": (1, 3), "attn.c_proj": (1, 1)}
    shapes |= {"mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    layers = {f"h.{i}.{name}": shape for i in range(12) for name, shape in shapes.items()} | {"ln_f": ()}
    weights = {"wte.weight": no_data((WORDS, WIDTH)), "wpe.weight": np.zeros((1024, WIDTH), np.float32)}
    for name, multiples in layers.items():
        shape = [WIDTH * multiple for multiple in multiples or (1,)]
        weights |= {f"{name}.weight": no_data(shape), f"{name}.bias": no_data(shape[-1:])}
    return Decoder({**config, "layer_norm_epsilon": 1e-5}, weights, 1024, dtype).ir


def language_model_training(dtype, tokens=512):
    """An embedding and a layer on one IPU, the projection and the loss on another, and a step of SGD."""

    def embed(ids, table, matrix, bias):
        return ops.gelu(ops.gather(table, ids) @ matrix + bias)

    def loss_of(x, labels, projection):
        return ops.cross_entropy(x @ projection, labels)

    def differentiated(function, arguments, wanted):
        graph = ir.create_graph(function, *arguments)
        backward = popxl.transforms.autodiff(graph, grads_required=[graph.inputs[i] for i in wanted])
        site = ops.call_with_info(graph, *arguments)
        return site.outputs[0], lambda g: ops.call(backward.graph, g, inputs_dict=backward.inputs_dict(site))

    ir = popxl.Ir()
    if dtype is popxl.float32:  # with the default of 0.6, the double and the IPU model both overflow
        ir.options.matmulOptions["availableMemoryProportion"] = "0.3"
    with ir.main_graph, popxl.in_sequence():
        first = [weight(*shape, dtype=dtype) for shape in ((WORDS, WIDTH), (WIDTH, WIDTH), (WIDTH,))]
        x, first_gradients = differentiated(embed, [load(tokens, dtype=popxl.int32), *first], (1, 2, 3))
        with popxl.ipu(1):
            arguments = [x.copy_to_ipu(1), load(tokens, dtype=popxl.int32), weight(WIDTH, WORDS, dtype=dtype)]
            loss, gradients = differentiated(loss_of, arguments, (0, 2))
            store(loss)
            dx, step = gradients(popxl.constant(1, dtype))
            ops.scaled_add_(arguments[2], step, b=-0.1)
        for variable, step in zip(first, first_gradients(dx.copy_to_ipu(0)), strict=True):
            ops.scaled_add_(variable, step, b=-0.1)
    return ir
