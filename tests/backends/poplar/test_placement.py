"""The IPU model counts each buffer on the tiles where the generated C++ declares it."""

import json
import random
import re

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl._ir import Placement
from popxl.backends import PoplarBackend
from popxl.backends.poplar.project import generate
from popxl.backends.poplar.writer import Writer
from popxl.compiler.driver import legalise
from popxl.model.layout import Layout
from popxl.model.memory import Memory
from tests.backends.poplar.test_programs import suits_ipus
from tests.building import store
from tests.property.builder import Built
from tests.property.compare import Case


def declared_places(code):
    """The virtual graph that makes each tensor, read from the C++."""
    places = {}
    for name, value in re.findall(r"^  (?:Tensor|auto) (t\w+) = (?!m\.kept)(.*)", code, re.MULTILINE):
        if copied := re.search(r"copyToIpu\(m\.top\(\), .*?\b(t\d+\w*).*, prog, (\d+),", value):
            places[name] = places[copied[1]]._replace(ipu=int(copied[2]))
        elif graph := re.search(r"\bipu(\d+)(_io)?\b", value):
            places[name] = Placement(int(graph[1]), "io" if graph[2] else "compute")
        else:  # a view of an earlier result
            places[name] = places[re.search(r"\bt\d+\w*", value)[0]]
    return places


def exported_variables(ir, folder):
    popxl.export_poplar(ir, folder)
    code = "".join(path.read_text() for path in sorted(folder.glob("graphs_*.cpp")))
    storage, places = json.loads((folder / "manifest.json").read_text())["storage"], declared_places(code)
    found = re.findall(r"Tensor (\w+) = m\.variable\((\d+),", code)
    return {storage[int(number)]["name"]: places[name] for name, number in found}


def estimated_variables(ir):
    live = [(ipu.index, t) for ipu in popxl.estimate(ir).ipus for t in ipu.live_at_peak]
    return {t.name: Placement(index, t.tile_set) for index, t in live if t.kind == "variable"}


def test_a_variable_of_a_twice_called_graph_stays_on_its_ipu_when_another_reads_it(ir, tmp_path):
    w, other = (popxl.variable(np.ones(64, np.float32), name=name) for name in ("w", "other"))
    with popxl.ipu(1):
        x = ops.host_load(popxl.h2d_stream((64,), popxl.float32))
        layer = ir.create_graph(lambda x, w: ops.tanh(x * w), x, w)
        for weight in (w, other):
            (x,) = ops.call(layer, x, weight)
        store(x)
    with popxl.ipu(0):
        store(ops.exp(w))
    expected = {"w": Placement(1), "other": Placement(1)}
    assert estimated_variables(ir) == exported_variables(ir, tmp_path) == expected


def scattered(first_seed):
    """A random program whose ops are each on any of three IPUs and either set of tiles."""
    case, rng = (
        next(filter(suits_ipus, map(Case, range(first_seed, first_seed + 100)))),
        random.Random(first_seed),
    )
    built = Built(case.program)
    built.ir.options.numIOTiles = rng.choice([0, 32])
    for graph in built.ir.graphs:
        for op in graph.ops:
            op.placement = Placement(rng.randrange(3), rng.choice(["compute", "compute", "io"]))
    return case, built


def counted_places(memory):
    """Where the model's figures count each variable, temporary and parameter."""
    places = {b: place for place, held in memory.stored.items() for b in held if b.role == "variable"}
    frames = [memory.main]
    for frame in frames:
        places.update(frame.places)
        frames += {inner for callees in frame.inner.values() for inner in callees} - set(frames)
    return places


@pytest.mark.parametrize("seed", range(0, 2000, 100))
def test_every_buffer_of_a_random_program_is_placed_alike(seed, tmp_path, monkeypatch):
    ir = scattered(seed)[1].ir
    assert estimated_variables(ir).items() <= exported_variables(ir, tmp_path).items()

    names, declare = {}, Writer._declare

    def note_name(writer, view, value):
        declare(writer, view, value)
        names[view.buffer] = writer.parts[-1].lines[-1].split()[1]

    monkeypatch.setattr(Writer, "_declare", note_name)
    program, options = popxl.compiler.compile(ir), popxl.CompilationOptions(backend=PoplarBackend())
    declared = declared_places("".join(generate(legalise(program, ir, options), options).sources.values()))
    counted = counted_places(Memory(Layout(program, ir, popxl.Chip())))
    in_both = counted.keys() & names.keys()
    assert in_both
    assert {names[b]: counted[b] for b in in_both} == {names[b]: declared[names[b]] for b in in_both}


@pytest.mark.filterwarnings("ignore:num_host_transfers")
def test_a_scattered_program_computes_the_right_values(sdk):
    """The double also rejects any operand that is outside the virtual graph of its call."""
    case, built = scattered(100)
    with popxl.Session(built.ir, "ipu_hw") as session:
        for run in case.runs:
            case.check_run(built, session, run)
