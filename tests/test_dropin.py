"""A selection from `dropin/`, whose checks each need a process in which `triton` means smalti."""

import pytest

from conftest import ROOT

INDUCTOR = [
    "test_a_transformer_block_trains[cpu-small]",
    "test_operators[sim:sm_90-reductions]",
    "test_a_users_kernels_within_a_graph[cpu]",
    "test_pytorch_learns_which_tensors_a_kernel_writes",
]
LIGER = [
    f"test_forward_and_backward[{target}-{name}-{dtype}]"
    for target, dtype in [("cpu", "fp32"), ("sim:sm_90", "bf16")]
    for name in ("rms_norm", "layer_norm", "geglu", "rope", "cross_entropy", "jsd")
]
SELECTIONS = {
    "host": [f"check_inductor.py::{name}" for name in INDUCTOR] + [f"check_liger.py::{name}" for name in LIGER],
    "mock card": ["check_inductor_cuda.py::test_pointwise_kernels_and_reductions"],
}


@pytest.mark.parametrize("selection", SELECTIONS)
def test_with_smalti_as_triton(python, tmp_path, selection):
    names = [f"{ROOT}/tests/dropin/{name}" for name in SELECTIONS[selection]]
    settings = dict(TORCHINDUCTOR_CACHE_DIR=tmp_path, TORCHINDUCTOR_COMPILE_THREADS=1, SMALTI_TEST_TARGETS="")
    # Otherwise Inductor builds and loads a C++ program for each set of vector instructions.
    settings["TORCHINDUCTOR_VEC_ISA_OK"] = 1
    done = python("-m", "smalti", "run", "-m", "pytest", "-q", "-p", "no:cacheprovider", *names, **settings)
    assert f"{len(names)} passed" in done.stdout
