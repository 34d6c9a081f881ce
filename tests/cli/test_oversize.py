"""`popxl profile` on scripts whose weights are larger than any machine's memory, and on one whose only start large."""

import json
import subprocess
import sys

import numpy as np
import pytest

from popxl.cli.blanks import blank
from tests.robustness.programs import unsanitized

TOO_LARGE = """
import functools, resource, numpy as np, popxl, popxl_addons as addons
from popxl_addons.layers import Linear
resource.setrlimit(resource.RLIMIT_AS, (16 << 30, 16 << 30))  # so that a fault cannot take the machine down
N, HALF = 1 << 18, popxl.float16

class Block(addons.Module):
    def build(self, x):
        drawn = self.add_variable_input("drawn", lambda: np.random.normal(0, 0.02, (N, N)), HALF)
        ones = self.add_variable_input("ones", functools.partial(np.ones, (N, N)), HALF)
        self.linear = Linear(N, bias=False)
        return self.linear(x @ drawn @ ones)

ir = popxl.Ir()
with ir.main_graph, popxl.in_sequence():
    source = popxl.h2d_stream((1, N), HALF)
    x = popxl.ops.host_load(source)
    factories, graph = Block().create_graph(x)
    mapped = np.memmap("own.bin", np.float16, "w+", shape=(N, N))
    mapped[:] = np.random.default_rng(0).uniform(size=(N, N))
    for data in (mapped, np.zeros((N, N)), (np.random.randn(N, N) / np.sqrt(N)).astype(np.float16)):
        x = x @ popxl.variable(data, HALF)
    for layer in range(32):
        state = factories.init(f"layer{layer}", memmap_dir="." if layer % 2 else None)
        (x,) = graph.bind(state).call(x)
    sink = addons.host_store(x)
print("built")
addons.TaskSession([source], [sink], state, ir=ir)
print("went on")
"""

FITS = """
import hashlib, pickle, sys, numpy as np, popxl, popxl_addons as addons
np.random.seed(0)
text, log = open(__file__, "rb", buffering=0), open("log", "a", buffering=1)
rng = pickle.loads(pickle.dumps(np.random.default_rng(1)))
ir = popxl.Ir()
with ir.main_graph:
    x = popxl.constant(np.random.randn(256, 256), popxl.float32)
    for step in range(4):
        np.empty(70 << (20 + step), np.uint8)  # each sends a scout, and only the last gets to the Session
        print(step, text.read(4), isinstance(rng, np.random.Generator), file=log)
        if step < 3:
            with open("log", "a") as again:
                again.write("opened\\n")
        factories, graph = addons.layers.Linear(256).create_graph(x)
        (x,) = graph.bind(factories.init()).call(x + popxl.variable(np.random.default_rng(2).random(x.shape), x.dtype))
    sink = addons.host_store(x)
with popxl.Session(ir) as session:
    print("digest", hashlib.sha1(session.run()[sink]).hexdigest(), np.random.rand(), open("log").read().split())
sys.exit(7)
"""


def run(folder, script, *command):
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(script)
    return subprocess.run([sys.executable, *command, "train.py"], cwd=folder, capture_output=True, text=True)


@unsanitized
def test_weights_beyond_the_memory_are_reported_but_never_made(tmp_path):
    result = run(tmp_path, TOO_LARGE, "-m", "popxl", "profile", "--json", "figures.json")
    assert result.returncode == 0 and "the weights exceed" in result.stderr, result.stderr
    assert result.stdout.count("built") == 1 and "went on" not in result.stdout
    assert {path.name for path in tmp_path.iterdir()} == {"train.py", "figures.json", "popxl_report.html"}
    figures, products, elements = json.loads((tmp_path / "figures.json").read_text()), 3 + 32 * 3, 1 << 36
    assert figures["by_op"][0]["flops"] == 2 * products * elements
    assert f"take {2 * products * elements >> 30}.0 GiB" in figures["findings"][0]["message"]


def test_a_script_that_fits_has_its_own_values_and_effects(tmp_path):
    plain = run(tmp_path / "plain", FITS)
    profiled = run(tmp_path / "profiled", FITS, "-m", "popxl", "profile")
    assert plain.stdout.startswith("digest") and profiled.stdout.endswith(plain.stdout), plain.stderr
    assert (profiled.returncode, profiled.stderr, profiled.stdout.count("digest")) == (7, "", 1)


def test_a_blank_has_numpys_types_and_cannot_be_saved(tmp_path):
    def steps(x):
        x *= 2
        return np.clip(x.astype("f2").T.copy() * 0.5 + np.ones(3, "f4"), -1, 1).reshape(-1)[2:]

    found, expected = steps(blank((3, 4), float)), steps(np.zeros((3, 4)))
    assert (found.shape, found.dtype, found.strides) == (expected.shape, expected.dtype, (0,))
    with pytest.raises(RuntimeError, match="cannot be saved"):
        np.save(tmp_path / "w.npy", found)
    assert not list(tmp_path.iterdir())
