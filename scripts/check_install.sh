#!/usr/bin/env bash
# Installs popxl as users do, from a wheel built from the sdist and from a git URL, each into a new environment,
# and runs it and checks its types outside the checkout. The git install takes the last commit.
# Arguments choose: wheel, git.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

check() { "$route/bin/python" "$checkout/scripts/inspect_install.py" "$@"; }

[ $# -gt 0 ] || set -- wheel git
for route in "$@"; do
  echo "== $route"
  python -m venv "$route"
  install=("$route/bin/python" -m pip install -q --no-compile)
  case $route in
  wheel)
    python -m build --outdir dist "$checkout" >build.log 2>&1 || { cat build.log; exit 1; }
    check sdist dist/*.tar.gz
    wheel=$(echo dist/*.whl)
    "${install[@]}" "$wheel"
    check core
    "${install[@]}" "${wheel}[examples]"
    ;;
  git) "${install[@]}" "popxl[examples] @ git+file://localhost$checkout" ;; # older pips need a host
  *) echo "$route is not wheel or git" >&2; exit 2 ;;
  esac
  check files
  check size
  "$route/bin/popxl" demo -o "$route.html"
  test -s "$route.html"
  (cd "$checkout" && "$work/$route/bin/python" -m popxl info) # the source tree must not hide the engine
  "${install[@]}" mypy
  "$route/bin/mypy" --strict "$checkout/scripts/typed_program.py"
done
echo "Installed and ran: $*"
