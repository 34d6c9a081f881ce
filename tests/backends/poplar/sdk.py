"""Lays the test double out as an SDK: headers under Poplar's names, and its libraries."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

SOURCES = Path(__file__).with_name("double")
COMPILER = [*(shlex.split(os.environ.get("CXX", "")) or ["c++"]), "-std=c++17", "-O0", "-pthread"]

# Only these headers exist, so including any other fails the build.
HEADERS = {
    "poplar": "CSRFunctions Device DeviceManager Engine Executable Graph IPUModel OptionFlags Program "
    "StreamCallback Target Tensor Type exceptions",
    "popops": "Cast DynamicSlice ElementWise Encoding Expr Reduce SortOrder TopK Zero codelets",
    "poplin": "ConvParams ConvPreplan ConvUtil Convolution MatMul codelets",
    "popnn": "GroupNorm LogSoftmax NonLinearity Pooling codelets",
    "poprand": "RandomGen codelets",
    "poputil": "TileMapping Util",
    "gcl": "Collectives TileAllocation",
}


def install_double(root):
    for library, names in HEADERS.items():
        (root / "include" / library).mkdir(parents=True)
        for name in names.split():
            target = "poplar.h" if library == "poplar" else "poplibs.h"
            (root / "include" / library / f"{name}.hpp").write_text(f'#include "../{target}"\n')
    for name in ("poplar.h", "poplibs.h"):
        shutil.copy(SOURCES / name, root / "include")
    shutil.copy(SOURCES / "vertex.h", root / "include" / "poplar" / "Vertex.hpp")

    header = ["-fPIC", "-fvisibility=hidden", "-x", "c++-header", "precompiled.h", "-o", "precompiled.h.gch"]
    (root / "precompiled.h").write_text('#include "include/poplibs.h"\n')
    subprocess.run([*COMPILER, *header], cwd=root, check=True)

    (root / "lib").mkdir()
    whole = root / "double.cpp"  # one translation unit reads the standard headers once
    whole.write_text("".join(f'#include "{source}"\n' for source in sorted(SOURCES.glob("*.cpp"))))
    subprocess.run([*COMPILER, "-fPIC", "-c", whole.name], cwd=root, check=True)
    link = ["-shared", "-Wl,-soname,libpoplar.so", "-o", "lib/libpoplar.so", "double.o", "-ldl"]
    subprocess.run([*COMPILER, *link], cwd=root, check=True)
    for library in HEADERS.keys() - {"poplar"}:
        (root / "lib" / f"lib{library}.so").symlink_to("libpoplar.so")
