#!/usr/bin/env bash
# Installs what the tests need, and exports where it is. Source it. Everything goes in
# $LOWBIT_TOOLS (default .tools), but for the system's Vulkan driver and Chromium.
# With only_tools set to python or llvm, it installs just that.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export LOWBIT_TOOLS=${LOWBIT_TOOLS:-$root/.tools}
export XDG_RUNTIME_DIR=${XDG_RUNTIME_DIR:-$LOWBIT_TOOLS}
mkdir -p "$LOWBIT_TOOLS"
missing=()

# Every script builds with these arguments, so that Cargo picks one set of features and builds CubeCL
# once. Burn's autotuning is left out: it would compile dozens of Burn's own kernels in each test.
workspace=(--workspace --exclude lowbit-benches --no-default-features --features lowbit/default,lowbit-burn/fusion)

# build TARGET...: with a test among the targets, dependencies get the features that tests give them.
build() {
    cargo build "${workspace[@]}" --test launcher "$@"
}

# burn_on CHIP: the Burn plug-in's tests, with Burn's CUDA backend on a simulated chip.
burn_on() {
    local simulate
    simulate=$(realpath "${CARGO_TARGET_DIR:-target}/debug/simulate")
    LOWBIT_TEST_BURN_CUDA=1 cargo test "${workspace[@]}" --test burn \
        --config "target.'cfg(all())'.runner = ['$simulate', '--tools', '$LOWBIT_TOOLS', '$1', '--']"
}

# once NAME COMMAND...: runs the command unless it has already succeeded with these arguments.
once() {
    local stamp=$LOWBIT_TOOLS/$1.installed
    shift
    [ "$(cat "$stamp" 2>/dev/null)" = "$*" ] || { "$@" >&2 && echo "$*" >"$stamp"; }
}

python_packages() {
    python3 -m venv "$LOWBIT_TOOLS/python" && "$LOWBIT_TOOLS/python/bin/pip" install --quiet "$@" &&
        ln -sfn "$LOWBIT_TOOLS"/python/lib/python3*/site-packages/nvidia/cu13 "$LOWBIT_TOOLS/cuda"
}

conda_packages() {
    local conda prefix=$LOWBIT_TOOLS/$1
    shift
    conda=$(command -v micromamba || command -v mamba || command -v conda) || return
    "$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@"
}

system_packages() {
    local as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    command -v apt-get >/dev/null && "${as_root[@]}" apt-get update -qq >&2 &&
        "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >&2
}

through_conda="from conda-forge, through micromamba, mamba or conda"

install_python() {
    once python python_packages nvidia-cuda-{nvrtc,runtime,crt,cccl}==13.0.* nvidia-cuda-{cuobjdump,nvdisasm}==13.* \
        ml_dtypes==0.7.* numpy safetensors selenium matplotlib ruff==0.17.* mypy==2.5.* ||
        missing+=("NVRTC, cuobjdump and ml_dtypes: they come from PyPI, through python3 with its venv module")
}

install_llvm() {
    once llvm conda_packages llvm clang=22 lld=22 llvm-tools=22 ||
        missing+=("clang, lld and llvm-tools 22, $through_conda")
}

install_the_rest() {
    compgen -G '/usr/share/vulkan/icd.d/lvp_icd*.json' >/dev/null || system_packages mesa-vulkan-drivers libvulkan1 ||
        missing+=("lavapipe and the Vulkan loader: the system packages mesa-vulkan-drivers and libvulkan1")
    command -v g++ >/dev/null || system_packages g++ || missing+=("g++, to compile NVIDIA's headers")
    command -v chromedriver >/dev/null || system_packages chromium chromium-driver ||
        missing+=("Chromium and its driver: the system packages chromium and chromium-driver")
    once hip conda_packages hip hip-runtime-amd=6.3.3 || missing+=("hipRTC: hip-runtime-amd 6.3.3, $through_conda")
    once lavapipe conda_packages lavapipe mesa-lavapipe=26 ||
        missing+=("a lavapipe that flushes subnormals: mesa-lavapipe 26, $through_conda")
    [ -d "$(rustc --print target-libdir --target wasm32-unknown-unknown)" ] ||
        once wasm conda_packages wasm rust=1.96 rust-std-wasm32-unknown-unknown=1.96 ||
        missing+=("Rust's target wasm32-unknown-unknown: from rustup, or $through_conda")
}

for group in ${only_tools:-python llvm the_rest}; do "install_$group"; done

if [ ${#missing[@]} -gt 0 ]; then
    printf 'error: could not install %s\n' "${missing[@]}" >&2
    return 1
fi
