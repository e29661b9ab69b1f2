#!/usr/bin/env bash
# Makes an environment with vLLM from its source package. Its Python code is enough for layers. With --engine, its CPU
# extension is built too.
set -euo pipefail
version=${VLLM_RELEASE:-0.36.0}
prefix=${VLLM_ENV:-$HOME/.cache/ferrule/vllm-$version}
packages=(python=3.13 pip pytorch-cpu=2.14 gxx=13 libnuma cmake ninja)
wheels=(vllm-gguf-plugin==0.0.5 numba pytest)
site=$prefix/lib/python3.13/site-packages
source=$prefix/src/vllm-$version

install_python_code() {
  micromamba create -y -q -p "$prefix" -c conda-forge "${packages[@]}"
  pip install -q setuptools-scm setuptools-rust wheel "scikit-build-core>=0.11"
  # No device leaves the extensions out, and the version's suffix makes vLLM choose the CPU.
  export VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$version+cpu CARGO=false
  VLLM_VERSION_OVERRIDE=$version pip download -q --no-deps --no-build-isolation --no-binary vllm -d "$prefix/src" "vllm==$version"
  tar -xf "$source.tar.gz" -C "$prefix/src"
  pip install -q --no-build-isolation --no-compile "$source" "${wheels[@]}"
  # Qwen3.5's module imports torchvision, which conda-forge lacks for this PyTorch. PyPI's compiled ops need CUDA, and no
  # text model calls them, so their registration is emptied.
  pip install -q --no-deps --no-compile torchvision==0.29.1
  truncate -s 0 "$site"/torchvision/_{meta,autograd}_registrations.py
}

# vLLM's build would clone oneDNN. Debian's source package saves a machine that reaches only registries.
unpack_onednn() {
  local folder=$prefix/src/onednn
  mkdir -p "$folder/lists/partial"
  # shellcheck disable=SC2016
  echo "deb-src $(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -1) trixie main" > "$folder/sources.list"
  local apt=(apt-get -qq -oDir::Etc::sourcelist="$folder/sources.list" -oDir::Etc::sourceparts=-
    -oDir::State::Lists="$folder/lists" -oDir::Cache="$folder" -oAPT::Sandbox::User="$(id -un)")
  "${apt[@]}" update
  (cd "$folder" && "${apt[@]}" source --download-only onednn)
  mkdir -p "$folder/tree"
  tar -xf "$folder"/onednn_*.orig.tar.* -C "$folder/tree" --strip-components=1
  export FETCHCONTENT_SOURCE_DIR_ONEDNN=$folder/tree
}

build_extension() {
  if grep -qs '^ID=debian' /etc/os-release; then unpack_onednn; fi
  CC=gcc CXX=g++ cmake -S "$source" -B "$prefix/src/build" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
    -DVLLM_TARGET_DEVICE=cpu -DVLLM_PYTHON_EXECUTABLE="$prefix/bin/python" -DCMAKE_PREFIX_PATH="$prefix" \
    -DCMAKE_CXX_FLAGS="-isystem $prefix/include" -DCMAKE_MODULE_LINKER_FLAGS="-L$prefix/lib" -DCMAKE_INSTALL_RPATH="$prefix/lib"
  cmake --build "$prefix/src/build" --target "$extension" --parallel "$(nproc)"
  cmake --install "$prefix/src/build" --component "$extension" --prefix "$site"
}

if ! command -v micromamba > /dev/null; then
  echo "install_vllm.sh needs micromamba on PATH" >&2
  exit 1
fi
export PATH=$prefix/bin:$PATH
wanted="$version ${packages[*]} ${wheels[*]}"
if [ "$(cat "$prefix/ferrule-packages" 2> /dev/null)" != "$wanted" ]; then
  install_python_code
  echo "$wanted" > "$prefix/ferrule-packages"
fi

# vLLM loads one of three, by the processor.
extension=_C_AVX2
if grep -q avx512f /proc/cpuinfo; then extension=_C_AVX512; fi
if grep -q avx512_bf16 /proc/cpuinfo; then extension=_C; fi
if [ "${1:-}" = --engine ] && ! compgen -G "$site/vllm/$extension.*so" > /dev/null; then
  build_extension
fi
