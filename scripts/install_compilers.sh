#!/usr/bin/env bash
# Installs, from conda-forge, the newest g++ and clang that nvcc 13.0 accepts, and g++ for 64-bit Arm.
set -euo pipefail
prefix=${1:?the folder to install into}
packages=(gxx_impl_linux-64=15 gxx_impl_linux-aarch64=15 clangxx=20 llvm-openmp)

if [ "$(cat "$prefix/ferrule-packages" 2> /dev/null)" != "${packages[*]}" ]; then
  if ! command -v micromamba > /dev/null; then
    echo "install_compilers.sh needs micromamba on PATH" >&2
    exit 1
  fi
  micromamba create -y -q -p "$prefix" -c conda-forge "${packages[@]}"
  echo "${packages[*]}" > "$prefix/ferrule-packages"
fi
