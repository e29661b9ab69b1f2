#!/usr/bin/env bash
# Installs the DPC++ compiler and the OpenCL CPU device from conda-forge (3.4 GB).
set -euo pipefail
prefix=${1:-$HOME/.cache/ferrule/sycl}  # The build looks here by itself.

packages=(dpcpp_linux-64=2025.3.2 intel-opencl-rt=2025.3.2)
# Older than the runtime asks for. Later builds need a newer libstdc++ than Debian 12's, and the CPU device would then
# vanish from every program that has loaded the system's, Python among them.
tbb=tbb=2022.1.0

if [ "$(cat "$prefix/ferrule-packages" 2> /dev/null)" != "${packages[*]} $tbb" ]; then
  if ! command -v micromamba > /dev/null; then
    echo "install_sycl.sh needs micromamba on PATH" >&2
    exit 1
  fi
  micromamba create -y -q -p "$prefix" -c conda-forge "${packages[@]}" >&2
  micromamba install -y -q -p "$prefix" -c conda-forge --no-deps "$tbb" >&2
  echo "${packages[*]} $tbb" > "$prefix/ferrule-packages"
fi
echo "The SYCL compiler is $prefix/bin/icpx"
