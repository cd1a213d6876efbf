#!/bin/sh
# Tests and times smalti on a GPU:  benchmarks/card.sh FOLDER PART...
#
# The parts are: tests fuzz kernels gemm ops engine llm libraries sanitizer. Each step has a time limit and a log in FOLDER,
# and one that fails does not stop the others. It needs a release build of the package, pytest-xdist and Triton; `fuzz` needs
# smalti-fuzz on the path, `gemm` DeepGEMM, and `libraries` liger-kernel. `engine-prepare` does beforehand what `engine`
# can do while the GPU is shared.
set -u
mkdir -p "$1" && logs=$(realpath "$1") && shift && cd "$(dirname "$0")/.." || exit
export PYTHONUNBUFFERED=1
status=0

# step SECONDS NAME COMMAND...
step() {
    limit=$1 name=$2 began=$(date +%s)
    shift 2
    outcome=ok
    timeout --kill-after 5 "$limit" "$@" >"$logs/$name.log" 2>&1 || { outcome="FAILED ($?)"; status=1; }
    echo "== $name: $outcome, $(($(date +%s) - began)) s"
    tail -n 12 "$logs/$name.log"
}

bench() {
    name=$1
    shift
    step 60 "$name" python -m smalti bench "$@" --device cuda --json "$logs/$name.json"
}

for part; do
    case $part in
    # A kernel that faults spoils its process, so each file gets its own. Status 5 means that it has no test for a GPU.
    tests) step 240 tests env SMALTI_TEST_TARGETS=cuda sh -c 'ls tests/test_*.py | xargs -P 12 -I FILE sh -c \
        "python -m pytest -q --tb=short -p no:cacheprovider -k \"cuda or gpu or card or memory\" FILE || [ \$? = 5 ]"' ;;
    fuzz) step 90 fuzz smalti-fuzz --seeds 0..300 --targets cuda --schedules 1 --brief ;;
    kernels) step 300 kernels python benchmarks/run.py start memory bf16 fp8 attention distance ;;
    gemm) step 300 gemm python -m smalti bench gemm --sweep 6 ;;
    ops)
        for p in 1 2 3; do bench "cdist-$p" cdist p=$p --backward --sizes 4096; done
        for d in 64 128; do
            bench "attention-$d" attention batch=4 heads=16 d=$d causal=1 --sizes 1024,4096
            bench "attention-$d-backward" attention batch=4 heads=16 d=$d causal=1 --sizes 1024,4096 --backward
        done
        bench matmul matmul --sizes 1024,2048,4096,8192
        bench conv2d conv2d batch=32 channels=128 filters=128 --sizes 28 --backward
        bench layer_norm layer_norm m=16384 --sizes 1024,4096 --backward
        ;;
    engine-prepare) step 300 engine-prepare python benchmarks/engine_gpu.py "${TMPDIR:-/tmp}/smalti-engine" --prepare ;;
    engine) step 360 engine env TRITON_PRINT_AUTOTUNING=1 python benchmarks/engine_gpu.py "${TMPDIR:-/tmp}/smalti-engine" ;;
    llm) step 300 llm python benchmarks/llm_gpu.py "${TMPDIR:-/tmp}/smalti-llm" ;;
    libraries)
        step 240 dropin env SMALTI_TEST_TARGETS=cuda LIGER_FUSED_MOE_AUTOTUNE=0 python -m smalti run -m pytest -q -n 8 \
            -p no:cacheprovider -k cuda tests/dropin/check_liger.py tests/dropin/check_inductor.py
        step 240 liger env LIGER_FUSED_MOE_AUTOTUNE=0 python benchmarks/liger.py
        step 300 torch_compile python benchmarks/torch_compile.py
        ;;
    sanitizer)
        for tool in memcheck synccheck; do
            step 120 $tool compute-sanitizer --error-exitcode 1 --tool $tool python benchmarks/sanitize.py
        done
        # It has one known report, which docs/gpu.md explains.
        step 120 racecheck compute-sanitizer --tool racecheck python benchmarks/sanitize.py
        ;;
    *) echo "there is no part $part" && status=1 ;;
    esac
done
exit $status
