"""`export_poplar`, and the C++ that it writes."""

import json
import os
import re
import shutil
import subprocess
import sysconfig

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import UnsupportedOpError
from popxl.examples import digits
from tests.backends.poplar.programs import accumulator
from tests.building import store

HOSTILE = [
    '"); std::abort(); ("',
    "a\n#error newline\n",
    "a\r#error return\r",
    "*/ std::abort(); /*",
    "ends in a backslash \\",
    "a trigraph ??/",
    'R"(',
    "nul \0, separator \u2028, override \u202e, surrogate \udc80",
    "$sources ${x} %s {0}",
    "9" * 10_000,
]
WEIGHTS = np.array([[1234.5, -2], [0.25, 8]], np.float32)


def named_program(name):
    """Everything that can have a name has this one, even the file of Python."""
    ir = popxl.Ir(replication=2)
    ir.num_host_transfers = 2

    def layer(x, w):
        return ops.relu(x @ w) + popxl.constant([4321.5, 1.0], name=name)

    def fill():
        with ir.main_graph, popxl.in_sequence(), popxl.name_scope(name):
            source = popxl.h2d_stream((2,), popxl.float32, name)
            sink = popxl.d2h_stream((2,), popxl.float32, name)
            w = popxl.variable(WEIGHTS, name=name)
            graph = ir.create_graph(layer, source.spec, w)
            for _ in range(2):
                (y,) = ops.call(graph, ops.host_load(source, name), w)
                ops.host_store(sink, ops.print_tensor(y, name))

    layer.__name__ = layer.__qualname__ = name.replace("\0", "").replace("\udc80", "")
    for function in (layer, fill):
        function.__code__ = function.__code__.replace(co_filename=layer.__name__)
    fill()
    return ir


def code_of(folder):
    return {
        path.name: path.read_bytes().decode("ascii")
        for path in folder.iterdir()
        if path.suffix in (".cpp", ".h")
    }


def tokens(source):
    """What a compiler sees, but for the words in strings and after the numbers in generated names."""
    assert not re.search(r"\\\r?$|\?\?|\r|\0", source, re.MULTILINE)
    lexed = re.findall(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|\w+|\S', source, re.DOTALL)
    words = ('""' if len(t) > 1 and t[0] == '"' else t for t in lexed if not t.startswith(("//", "/*")))
    return [re.sub(r"^((?:build_)?[tg]\d+)\w*", r"\1", word) for word in words]


@pytest.mark.parametrize("name", HOSTILE, ids=range(len(HOSTILE)))
def test_no_name_alters_the_code(tmp_path, name):
    tame = code_of(popxl.export_poplar(named_program("tame"), tmp_path / "tame"))
    hostile = code_of(popxl.export_poplar(named_program(name), tmp_path / "hostile"))
    assert hostile != tame
    assert {file: tokens(text) for file, text in hostile.items()} == {
        file: tokens(text) for file, text in tame.items()
    }
    manifest = json.loads((tmp_path / "hostile" / "manifest.json").read_text())
    assert name in manifest["inputs"][0]["name"]


@pytest.mark.slow
def test_the_project_builds_with_cmake_and_runs_without_python(double, tmp_path):
    folder = popxl.export_poplar(named_program("".join(HOSTILE)[:110]), tmp_path / "my project")
    inputs = np.arange(-2, 6, dtype=np.float32).reshape(2, 2, 2)
    cmake = shutil.which("cmake", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    environment = {**os.environ, "POPLAR_SDK_ENABLED": str(double)}

    def run(*command):
        return subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, check=False
        )

    for step in (run(cmake, "-B", "build"), run(cmake, "--build", "build")):
        assert step.returncode == 0, step.stdout + step.stderr
    environment["POPXL_POPLAR_TARGET"] = "compile_only"
    assert "The program compiles" in run("build/run", "data").stdout
    environment["POPXL_POPLAR_TARGET"] = "cpu"
    assert "CPU device is one IPU, but the program needs 2" in run("build/run", "data").stderr
    environment["POPXL_POPLAR_TARGET"] = "ipu_model"
    assert "cannot open data/input0.bin" in run("build/run", "data").stderr
    inputs.tofile(folder / "data" / "input0.bin")
    assert run("build/run", "data").returncode == 0
    outputs = np.fromfile(folder / "data" / "output0.bin", np.float32).reshape(2, 2, 2)
    np.testing.assert_array_equal(outputs, np.maximum(inputs @ WEIGHTS, 0) + np.float32([4321.5, 1]))

    weights = folder / "data" / "weights.bin"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "cut short" in run("build/run", "data").stderr


def test_weights_and_constants_are_data(tmp_path):
    folder = popxl.export_poplar(named_program("w"), tmp_path)
    assert not re.search("1234|4321", "".join(code_of(folder).values()))
    assert WEIGHTS.tobytes() in (folder / "data" / "weights.bin").read_bytes()
    assert np.fromfile(folder / "data" / "constants.bin", np.float32).tolist() == [4321.5, 1]


def test_the_demo_keeps_its_structure(tmp_path):
    trainer = digits.Trainer(digits.initial_weights(np.random.default_rng(0)))
    code = code_of(popxl.export_poplar(trainer.ir, tmp_path))["graphs_0.cpp"]
    assert code.count("addFunction") == 3  # the stages
    assert code.count("poplin::matMulGrouped(") == 4 + 7  # each once, although every stage has three sites
    assert re.findall(r"Repeat\((\d+)", code) == ["6"]
    assert re.findall(r"matMulGrouped\((ipu\d)", code).count("ipu1") == 6
    assert "poputil::copyToIpu" in code
    assert not re.search(r"Copy\(t\d+_weight", code)  # the stages are built on the variables themselves
    line = digits.front_layers.__code__.co_firstlineno + 3
    assert f"// digits.py:{line} front/gelu\n" in code


def graph_code(ir, folder, *results):
    for t in results:
        store(t)
    return code_of(popxl.export_poplar(ir, folder))["graphs_0.cpp"]


def test_a_chain_of_elementwise_ops_is_one_expression(ir, tmp_path):
    x = ops.host_load(popxl.h2d_stream((4, 3), popxl.float32))
    code = graph_code(ir, tmp_path, ops.tanh(x * 2 + x).T - 1)
    assert re.findall(r"popops::map\w*\(ipu0, (.*), \{t", code) == [
        "Sub(Tanh(Add(Mul(_1, Const(2.0f)), _1)), Const(1.0f))"
    ]


def test_a_plain_program_includes_no_call_that_it_does_not_need(tmp_path):
    code = code_of(popxl.export_poplar(accumulator().ir, tmp_path))
    optional = {name: code.pop(name) for name in ("preplan.h", "random.h", "float8.h")}
    assert not re.search("|".join([*optional, "ConvPreplan", "poprand", "QUARTER"]), "".join(code.values()))


def test_numpys_print_options_do_not_round_a_number(ir, tmp_path):
    x = ops.host_load(popxl.h2d_stream((4,), popxl.float32))
    with np.printoptions(legacy="1.13"):
        code = graph_code(ir, tmp_path, x * (1 / 3))
    (number,) = re.findall(r"Const\((\S+)f\)", code)
    assert np.float32(number) == np.float32(1 / 3)


def test_planner_options_reach_poplin(ir, tmp_path):
    x = ops.host_load(popxl.h2d_stream((1, 2, 3, 3), popxl.float16))
    product = ops.matmul(x, x, 0.25, partials_type=popxl.float16)
    code = graph_code(ir, tmp_path, product, ops.conv(x, x, available_memory_proportions=[0.5]))
    assert '{{"partialsType", "half"}, {"availableMemoryProportion", "0.25"}}' in code
    assert (
        '{{"partialsType", "float"}, {"availableMemoryProportion", "0.5"}, {"pass", "INFERENCE_FWD"}}' in code
    )


def test_an_export_replaces_only_an_earlier_export(tmp_path):
    folder = popxl.export_poplar(named_program("first"), str(tmp_path / "deep" / "export"))
    for name in ("graphs_7.cpp", "notes.txt"):
        (folder / name).write_text("old")
    popxl.export_poplar(accumulator().ir, folder)
    assert not (folder / "graphs_7.cpp").exists()
    assert (folder / "notes.txt").read_text() == "old"
    assert json.loads((folder / "manifest.json").read_text())["storage"][0]["name"] == "total"
    for taken in (tmp_path, folder / "notes.txt"):
        with pytest.raises(FileExistsError, match="neither empty nor an earlier export"):
            popxl.export_poplar(accumulator().ir, taken)
    with pytest.raises(TypeError, match="needs an Ir"):
        popxl.export_poplar("ir", folder)


def test_a_new_repository_counts_as_empty(tmp_path):
    (tmp_path / ".git").mkdir()
    popxl.export_poplar(accumulator().ir, tmp_path)
    assert (tmp_path / ".git").is_dir() and (tmp_path / "CMakeLists.txt").is_file()


def test_a_choice_between_two_numbers_takes_its_type_from_a_tensor(ir, tmp_path):
    condition = ops.host_load(popxl.h2d_stream((4,), popxl.bool))
    code = graph_code(ir, tmp_path, ops.where(condition, popxl.constant(1.0), popxl.constant(2.0)))
    assert "Select(_1, Const(2.0f), _2)" in code


def test_a_refused_program_writes_nothing(ir, tmp_path):
    with pytest.raises(UnsupportedOpError, match=r"host_load at .*test_export.py:\d+.*no float64"):
        graph_code(ir, tmp_path / "export", ops.host_load(popxl.h2d_stream((), popxl.float64)))
    assert not (tmp_path / "export").exists()
