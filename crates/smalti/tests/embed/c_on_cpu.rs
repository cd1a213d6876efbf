//! `smalti compile --out` for the CPU.

use std::fs;

use smalti_cpu::Vectors;

use crate::KERNELS;
use crate::workshop::{PLAIN, Workshop, run};

const ADD: &str = "x=*fp32:16, y=*fp32:16, out=*fp32:16, n=i32";

#[test]
fn kernels_link_into_one_cxx_program_and_run_on_all_threads() {
    let workshop = Workshop::new();
    let odd_path = workshop.path().join("a \"b\" ??(*\\\n$NAME %s.py");
    fs::copy(KERNELS, &odd_path).unwrap();
    workshop.export(KERNELS, "add", ADD, "--arch cpu");
    workshop.export(&odd_path, "chain", "sums=*i32, this=fp32, größe=i64, new=i1", "--arch cpu:portable --debug");
    let matmul =
        "a=*fp32, b=*fp32, c=*fp32, M=i32, N=i32, K=i32, a_row=i32, a_col=1, b_row=i32, b_col=1, BM=8, BN=16, BK=8";
    workshop.export(PLAIN, "matmul_kernel", matmul, "--arch cpu --name matmul");
    workshop.build("cc -std=c11 -O2 -c add.c chain.c matmul.c");
    workshop.build("c++ -std=c++11 -x c++ c/on_cpu.c -x none add.o chain.o matmul.o -o program");
    let printed = run(workshop.program("program").env("SMALTI_NUM_THREADS", "3"));
    let assertion = printed.strip_prefix("program (5, 0, 0) failed an assertion: ").expect(&printed);
    assert!(assertion.starts_with(odd_path.to_str().unwrap()), "{printed}");
    assert!(assertion.contains("past */ the \"end\" ??/ %s\n"), "{printed}");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_processor_without_the_instructions_gets_an_error() {
    let workshop = Workshop::new();
    workshop.export(KERNELS, "add", &format!("{ADD}, BLOCK=16"), "--arch cpu:avx512");
    let program =
        "#include \"add.h\"\nint main(void) { float x = 1; return -add_launch(1, 1, 1, &x, 1, &x, 1, &x, 1, 1); }";
    fs::write(workshop.path().join("main.c"), program).unwrap();
    workshop.build("cc main.c add.c -lm -o program");
    let status = workshop.program("program").status().unwrap().code();
    assert_eq!(status, Some(if Vectors::Avx512.are_available() { 0 } else { 4 }));
}

#[test]
fn bad_names_and_the_users_own_files_are_refused() {
    let workshop = Workshop::new();
    fs::write(workshop.path().join("add.c"), "mine").unwrap();
    for (options, words) in [
        ("", "not smalti's to replace"),
        ("--name sum --arch gfx942", "not for gfx942"),
        ("--name ../up", "cannot name C functions"),
        ("--name a();b", "cannot name C functions"),
        ("--name sum --num-warps 3", "num_warps"),
    ] {
        let output = workshop.try_export(KERNELS, "add", ADD, options);
        assert!(
            output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains(words),
            "{output:?}"
        );
    }
    assert_eq!(fs::read_dir(workshop.path()).unwrap().count(), 1);
    assert_eq!(fs::read(workshop.path().join("add.c")).unwrap(), b"mine");
}
