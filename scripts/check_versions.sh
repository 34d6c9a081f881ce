#!/usr/bin/env bash
# check_versions.sh oldest|newest PYTHON [pytest arguments]
# Installs popxl on that Python, with the oldest or newest dependencies that pyproject.toml allows, and runs
# the tests that need no extra. It writes only to build/.
set -euo pipefail
cd "$(dirname "$0")/.."
end=$1 python=$2
shift 2
unset PYTHONPATH

claimed=$(sed -n 's/.*"Programming Language :: Python :: \(3\.[0-9]*\)".*/\1/p' pyproject.toml)
case $end in
oldest)
  version=$(head -1 <<<"$claimed")
  read -ra pins <<<"$(sed -n '/^dependencies = /{s/^dependencies = //; s/[]",[]//g; s/>=/==/g; p;}' pyproject.toml)"
  [ ${#pins[@]} -gt 0 ] || { echo "pyproject.toml must list the dependencies on one line" >&2; exit 1; }
  ;;
newest) version=$(tail -1 <<<"$claimed") pins=(numpy) ;;
*) echo "$end is not oldest or newest" >&2; exit 2 ;;
esac
python=${python:-python$version}
if [ "$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')" != "$version" ]; then
  echo "$python is not Python $version. Give the paths: make test-versions OLDEST=... NEWEST=..." >&2
  exit 1
fi

env=build/$end
"$python" -m venv --clear "$env"
"$env/bin/python" -m pip install -q . pytest pytest-xdist psutil "${pins[@]}"
"$env/bin/python" -c 'import sys, numpy; print("Python", sys.version.split()[0], "NumPy", numpy.__version__)'
# The tests left out start MPI or a C++ compiler.
PATH=$PWD/$env/bin:$PATH python -m pytest -q -p tests.without_extras --ignore tests/distributed --ignore tests/backends/poplar "$@"
