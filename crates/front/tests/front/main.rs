//! Source in; tile IR or a diagnostic out.

mod errors;
mod lowering;

use smalti_front::{Diagnostic, compile_source};
use smalti_ir::Func;

const PLAIN: &str = include_str!("../../../../benchmarks/plain.py");

/// Each kernel of `PLAIN`, with a signature.
const PLAIN_KERNELS: [(&str, &str); 7] = [
    ("add_kernel", "x=*fp32:16, y=*fp32:16, out=*fp32:16, n=i32, BLOCK=1024"),
    ("softmax_kernel", "x=*bf16:16, out=*bf16:16, width=i32, BLOCK=1024"),
    ("rms_norm_kernel", "x=*bf16, gain=*bf16, out=*bf16, width=i32, eps=fp32, BLOCK=96"),
    (
        "matmul_kernel",
        "a=*bf16, b=*bf16, c=*bf16, M=i32, N=i32, K=i32, a_row=i32, a_col=1, b_row=1, b_col=i32, BM=128, BN=128, BK=64",
    ),
    (
        "scaled_matmul_kernel",
        "a=*fp8e4nv, a_scale=*fp32, b=*fp8e4nv, b_scale=*fp32, c=*bf16, M=1, N=i32, K=i32, as_row=1, as_col=i32, BM=64, BN=128",
    ),
    ("attention_kernel", "q=*bf16, k=*bf16, v=*bf16, out=*bf16, L=i32, scale=fp32, D=128, BM=128, BN=64, CAUSAL=True"),
    ("l1_distance_kernel", "x=*fp32, y=*fp32, out=*fp32, N1=i32, N2=i32, D=1, BM=64, BN=64"),
];

/// Compiles, and checks that the verifier accepts the result.
fn compile(source: &str, kernel: &str, signature: &str) -> Result<Func, Diagnostic> {
    let func = compile_source(source, kernel, signature)?;
    smalti_ir::verify(&func).unwrap_or_else(|error| panic!("{error}\n{source}\n{func}"));
    Ok(func)
}
