#!/usr/bin/env bash
# Builds the engine another way in build/, and runs tests on it. Linux only.
# Usage: check_build.sh asan|tsan|clang [pytest arguments]
set -euo pipefail
cd "$(dirname "$0")/.."
name=${1:-}
work=$PWD/build/$name
case $name in
  asan)
    options=(-DCMAKE_CXX_COMPILER=g++ -DPOPXL_SANITIZE=address,undefined)
    tests=(tests)
    ;;
  tsan)
    options=(-DCMAKE_CXX_COMPILER=g++ -DPOPXL_SANITIZE=thread)
    tests=(tests/{backends,engine,property,session} tests/ops/test_{collectives,remote_buffers}.py --ignore tests/backends/poplar tests/robustness/test_{threads,interrupts}.py -k "not forked")
    ;;
  clang)
    compiler=${CLANG:-clang++}
    work=$PWD/build/$(basename "$compiler") # CMake cannot change a folder's compiler
    options=(-DCMAKE_CXX_COMPILER="$compiler" -DCMAKE_CXX_FLAGS="${CLANG_FLAGS:-}" -DCMAKE_BUILD_TYPE=Release)
    tests=(tests/{backends,engine,ops,property,robustness,session} --ignore tests/backends/poplar)
    ;;
  *) echo "usage: $0 asan|tsan|clang [pytest arguments]" >&2; exit 2 ;;
esac
shift
[ $# -gt 0 ] || set -- "${tests[@]}"

cmake -S . -B "$work" -G Ninja "${options[@]}" \
  -DCMAKE_CXX_COMPILER_LAUNCHER="$(command -v ccache || true)" -DPython_EXECUTABLE="$(command -v python)" \
  -Dpybind11_DIR="$(python -m pybind11 --cmakedir)" >/dev/null
cmake --build "$work"

# An editable install outranks PYTHONPATH, so every Python of this run is told where the engine is.
mkdir -p "$work/site"
cat >"$work/site/sitecustomize.py" <<'PYTHON'
import sys
from importlib.machinery import PathFinder
from pathlib import Path


class ThisEngine:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, [str(Path(__file__).parents[1])]) if name == "_popxl_engine" else None


sys.meta_path.insert(0, ThisEngine)
PYTHON

variables=(PYTHONPATH="$work/site${PYTHONPATH:+:$PYTHONPATH}")
if [ "$name" != clang ]; then
  # Python keeps memory until it exits, so leaks are left to tests/robustness. The sanitizer's runtime must be
  # loaded first, and finds C++'s throw only if that is loaded too.
  variables+=(POPXL_TEST_SANITIZER="$name"
    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1
    TSAN_OPTIONS=halt_on_error=1:ignore_noninstrumented_modules=1
    LD_PRELOAD="$(g++ -print-file-name="lib$name.so") $(g++ -print-file-name=libstdc++.so)")
fi
python=(env "${variables[@]}" python)
"${python[@]}" -c "import sys, _popxl_engine; assert _popxl_engine.__file__.startswith(sys.argv[1])" "$work"
# With --capture=sys, a sanitizer's reports bypass pytest.
exec "${python[@]}" -m pytest -q --capture=sys -n auto --maxprocesses 4 --dist loadgroup "$@"
