mod edit;
mod facts;
mod hazard;
mod optimize;

use smalti_ir::Func;

/// The tile IR of a kernel with this body, whose parameters are those of `signature`.
fn lower(signature: &str, body: &str) -> Func {
    let params: Vec<_> = signature.split(", ").map(|param| &param[..param.find('=').unwrap()]).collect();
    let source =
        format!("import triton\nimport triton.language as tl\n@triton.jit\ndef k({}):{body}\n", params.join(", "));
    smalti_front::compile_source(&source, "k", signature).unwrap_or_else(|error| panic!("{error}"))
}

fn optimized(mut func: Func) -> Func {
    smalti_opt::optimize(&mut func);
    smalti_ir::verify(&func).unwrap();
    func
}
