"""The double rejects what Poplar would, so agreeing through it means something."""

import subprocess
from pathlib import Path

import pytest

from tests.backends.poplar.sdk import COMPILER

MISTAKES = {
    "unmapped operand": "an operand is not mapped to tiles",
    "unmapped variable": "the tensor loose is not mapped to tiles",
    "operand on another IPU": "outside the virtual graph",
    "missing codelets": "the codelets of popops were not added",
    "another library's codelets": "the codelets of poplin were not added",
    "mixed types": "Add is given the wrong types",
    "only constants": "an operation has only constants",
    "misprinted constant": "the literal -1e+09.f",
    "misprinted for scalars": "the literal 1e-30.f",
    "fused predicate": "IsNaN and IsInf give floats",
    "fused power": "fused, Pow does not take the type int",
    "lost update": "the update is lost",
    "update by nothing": "the update is lost",
    "narrowed long": "stepwise, Cast does not take the type long long",
    "selected long": "stepwise, Select does not take the type long long",
    "remainder of long": "quotient in 32 bits",
    "shifted long": "Shr cuts",
    "long constant": "cannot hold a constant in a double",
    "nested to the right": "the optimiser takes too long",
    "forced on a broadcast": "the map cannot fuse",
    "bad option of a map": "bad option forceGenerateCodelet=on",
    "maximum of halves": "an integer that cannot hold it",
    "unsupported type": "Exp does not take the type int",
    "copy between types": "differ in type or shape",
    "copy to a broadcast": "writes a constant or a broadcast view",
    "map to a broadcast": "writes a constant or a broadcast view",
    "write to a constant": "writes a constant or a broadcast view",
    "overlapping output": "an operand overlaps the output",
    "bad option": "bad option partialsType=double",
    "unwritten operand": "reads an unwritten element",
    "division by zero": "divided by zero",
    "offset out of range": "an offset is out of range",
    "narrow plain table": "out of memory: tile 0",
    "linear table": "out of memory: tile 0",
    "two live temporaries": "out of memory: tile 7",
    "written in pieces": "out of memory: tile 7",
    "lookup of shorts": "does not take the type short",
    "plan for sums": "the plan is for another operation",
    "plan for nothing": "used for slices or for updates",
    "replicas: stream in a branch": "different branches around Copy (load)",
    "replicas: remote copy in a branch": "different branches around Copy (store)",
    "replicas: collective in a branch": "different branches around allGatherCrossReplica",
    "replicas: stale declaration": "different branches around Copy (load)",
    "replicas: false declaration": "the replicas differ",
    "replicas: serialised model": "only an executable for IPUs",
    "replicas: overrun": "overruns the stream",
    "replicas: second callback": "a broadcast stream has one callback",
    "bad pass": "bad option pass=TRAINING_WU",
}

VERTEX_MISTAKES = {
    "none": "it runs",
    "no codelet": "there is no codelet Last",
    "unknown field": "Last has no field z",
    "wrong type": "a vector of its own type",
    "loose field": "is not connected",
    "half mapped": "a field is not mapped to tiles",
    "no tile": "a vertex is not mapped to a tile",
    "another tile": "not on its vertex's tile",
    "no estimate": "no estimate of its cycles",
    "constant output": "writes a constant",
    "overlapping outputs": "an output overlaps another field",
    "reading an output": "an output overlaps another field",
    "short field": "reaches element 1 of a field of 1",
    "unwritten output": "reads an unwritten element",
}


@pytest.fixture(scope="module")
def mistakes(double, tmp_path_factory):
    program = tmp_path_factory.mktemp("mistakes") / "mistakes"
    paths = [f"-I{double / 'include'}", f"-L{double / 'lib'}", f"-Wl,-rpath,{double / 'lib'}"]
    source = Path(__file__).with_name("mistakes.cpp")
    subprocess.run([*COMPILER, source, *paths, "-lpoplar", "-o", program], check=True)
    return lambda *arguments: subprocess.run(
        [program, *arguments], capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(("name", "words"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_is_rejected_and_its_mended_form_is_not(mistakes, name, words):
    wrong, mended = mistakes(name), mistakes(name, "mended")
    assert (wrong.returncode, mended.returncode, mended.stdout) == (1, 0, "")
    assert words in wrong.stdout


def test_a_mistake_in_a_compute_set_is_rejected(mistakes):
    lines = mistakes("vertices", *VERTEX_MISTAKES).stdout.splitlines()
    for words, line in zip(VERTEX_MISTAKES.values(), lines, strict=True):
        assert words in line
