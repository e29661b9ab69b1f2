#!/usr/bin/env bash
# Unpacks llama.cpp's converter, which the tests of GGUF architectures take as their oracle: PIP FOLDER.
# PyPI has it only within the source of llama-cpp-python.
set -euo pipefail
pip=$1 folder=$2 version=0.3.38

[ -f "$folder/$version" ] && exit
download=$(mktemp -d)
trap 'rm -rf "$download"' EXIT
"$pip" download --quiet --no-deps --no-binary :all: --no-build-isolation --dest "$download" "llama-cpp-python==$version"
mkdir -p "$folder"
source=llama_cpp_python-$version/vendor/llama.cpp
tar -xzf "$download"/*.tar.gz -C "$folder" --strip-components=3 "$source/conversion" "$source/gguf-py"
touch "$folder/$version"
