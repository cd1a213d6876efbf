use crate::{PLAIN, PLAIN_KERNELS, compile};

#[test]
fn plain_kernels() {
    for (kernel, signature) in PLAIN_KERNELS {
        let func = compile(PLAIN, kernel, signature).unwrap_or_else(|error| panic!("{error}"));
        if matches!(kernel, "softmax_kernel" | "matmul_kernel") {
            insta::assert_snapshot!(kernel, func);
        }
    }
}
