#!/usr/bin/env bash
# Cross-compiles the engine for aarch64, and runs the kernels' tests and the random programs under qemu.
# It needs Debian or Ubuntu with g++-aarch64-linux-gnu and qemu-user, and writes only to build/aarch64.
set -euo pipefail
cd "$(dirname "$0")/.."
for tool in aarch64-linux-gnu-g++ qemu-aarch64 apt-get; do
  command -v $tool >/dev/null || { echo "$tool is missing: apt-get install g++-aarch64-linux-gnu qemu-user" >&2; exit 1; }
done
work=$PWD/build/aarch64
root=$work/root

# The distribution's Python for arm64, unpacked but not installed.
if [ ! -e "$work/unpacked" ]; then
  mkdir -p "$work"/apt/{lists,archives}/partial "$root"
  touch "$work/apt/status"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
    -o APT::Sandbox::User="$(id -un)" -o Dir::State="$work/apt" -o Dir::State::status="$work/apt/status"
    -o Dir::Cache="$work/apt" -o Dir::Cache::archives="$work/apt/archives")
  "${apt[@]}" update
  "${apt[@]}" install -y --download-only --no-install-recommends python3-minimal libpython3-dev libstdc++6
  for package in "$work"/apt/archives/*.deb; do dpkg-deb -x "$package" "$root"; done
  ln -sfn "$(find "$root" -name ld-linux-aarch64.so.1 -type f | head -1)" "$root/lib/ld-linux-aarch64.so.1"
  touch "$work/unpacked"
fi
version=$(readlink "$root/usr/bin/python3" | sed 's/^python//')
if [ ! -e "$work/installed" ]; then
  pip=(python -m pip install -q --no-compile --upgrade --target "$work/packages" --only-binary :all:
    --python-version "$version" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64)
  "${pip[@]}" numpy ml_dtypes rich jinja2 pytest typing_extensions sympy
  "${pip[@]}" --no-deps torch==2.9.1 # pip would choose its dependencies for this machine
  touch "$work/installed"
fi

cmake -S . -B "$work/engine" -G Ninja -DCMAKE_BUILD_TYPE=Release \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" -Dpybind11_DIR="$(python -m pybind11 --cmakedir)" \
  -DPYBIND11_USE_CROSSCOMPILING=ON -DPython_INCLUDE_DIR="$root/usr/include/python$version" \
  -DPYTHON_MODULE_EXTENSION=.so >/dev/null
cmake --build "$work/engine"

# qemu itself aborts when a forked child starts a thread.
[ $# -gt 0 ] || set -- tests/engine tests/property -k "not forked"
PYTHONHOME=$root/usr PYTHONPATH=$PWD:$work/engine:$work/packages qemu-aarch64 -cpu neoverse-n1 -L "$root" \
  "$root/usr/bin/python3" -m pytest -q -p no:cacheprovider "$@"
