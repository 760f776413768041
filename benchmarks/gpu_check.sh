#!/usr/bin/env bash
# Everything that needs a GPU, from a bare checkout and offline: the build, the benchmark, the tests, compute-sanitizer.
# It needs nvcc, and a Python with torch, ninja, pybind11, pytest and hypothesis. It builds in a copy of the checkout
# and installs nothing. Logs go to $OUT. A missed speed target is reported; a failed stage also fails the script.
# The libraries go to $OUT/built. With BUILT naming such a folder, from the same sources, they are not built again.
set -uo pipefail
cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-python3}
OUT=$(realpath -m "${OUT:-benchmarks/results}")
BUILT=${BUILT:+$(realpath "$BUILT")}
WORK=$(mktemp -d)
trap 'rm -rf "$WORK"' EXIT
mkdir -p "$OUT"
PYTHON=$("$PYTHON" -c "import sys; print(sys.executable)") || exit 1
PATH=$(dirname "$PYTHON"):$PATH # ninja lives there

has() { "$PYTHON" -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$1'))"; }

failed=()
stage() {
  local name=$1 limit_seconds=$2 started=$SECONDS
  shift 2
  timeout --kill-after 1 "$limit_seconds" "$@" >"$OUT/$name.log" 2>&1
  local status=$?
  tail -n "${SHOWN_LINES:-25}" "$OUT/$name.log" | cut -c 1-200
  echo "== $name: status $status after $((SECONDS - started)) s"
  ((status == 0)) || failed+=("$name")
  return $status
}

if ! "$PYTHON" -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then
  echo "gpu_check.sh needs a GPU, and torch finds none" >&2
  exit 1
fi

tar -c --exclude='*.so' --exclude=__pycache__ --exclude=results \
  benchmarks csrc examples kvstore tests MANIFEST.in README.md pyproject.toml setup.py | tar -x -C "$WORK"
cd "$WORK" || exit 1
export PYTHONPATH=$WORK KVSTORE_CUDA=1 MAX_JOBS=${MAX_JOBS:-$(nproc)} HF_HUB_OFFLINE=1
export PYTHONUNBUFFERED=1 # or a stage that is cut off would lose the end of its log

has flashinfer && timeout 160 "$PYTHON" -m benchmarks.peers.flashinfer >"$OUT/flashinfer.log" 2>&1 &
build=(build_ext --inplace)
[[ $BUILT ]] && build=() && { cp "$BUILT"/*.so kvstore || exit 1; }
SHOWN_LINES=5 stage build 160 "$PYTHON" setup.py egg_info "${build[@]}" || exit 1
mkdir -p "$OUT/built" && cp kvstore/*.so "$OUT/built"
wait
stage check 20 "$PYTHON" -m kvstore check
SHOWN_LINES=120 stage kernels 50 "$PYTHON" -m benchmarks.gpu kernels --out "$OUT/kernels.json"

pytest=("$PYTHON" -m pytest -q -rs --tb=short -p no:cacheprovider --continue-on-collection-errors -m "gpu and not slow")
if ! has gguf; then
  echo "gguf is not installed, so tests/kernels/test_formats.py is left out; tests/backends/cuda compares stored bytes with the CPU's"
  pytest+=(--ignore tests/kernels/test_formats.py)
fi
workers=()
has xdist && workers=(-n 8)
OMP_NUM_THREADS=2 stage tests 110 "${pytest[@]}" "${workers[@]}" tests
stage model 125 "$PYTHON" -m benchmarks.gpu model --out "$OUT/model.json"

# Without its caching allocator, torch gives each tensor its own allocation, whose bounds memcheck then knows.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1 SHOWN_LINES=8
first_use=("$PYTHON" -c "import kvstore; kvstore.KVCache(1, 1, 64, device='cuda')") # starts every kernel
sanitizer=(compute-sanitizer --error-exitcode 1 --kernel-name kns=kvstore --tool)
stage memcheck 25 "${sanitizer[@]}" memcheck "${first_use[@]}"
stage racecheck 35 "${sanitizer[@]}" racecheck "${first_use[@]}"

echo "== finished after $SECONDS s; failed: ${failed[*]:-nothing}"
((${#failed[@]} == 0))
