//! The canonical forms. That results do not change is checked on random programs, in `smalti-fuzz`.

use insta::assert_snapshot;
use smalti_ir::{Func, Op, parse};

use crate::{lower, optimized};

fn count(func: &Func, is_wanted: impl Fn(&Op) -> bool) -> usize {
    func.insts_within(func.body).into_iter().filter(|&inst| is_wanted(&func[inst].op)).count()
}

#[test]
fn advanced_pointers_become_functions_of_the_index() {
    let body = "
    i = tl.arange(0, 16)
    left = a + i[:, None] * stride + i[None, :]
    right = b + i[:, None] * stride + i[None, :]
    depth = i
    acc = tl.zeros((16, 16), tl.float32)
    for _ in range(0, K, 16):
        acc += tl.dot(tl.load(left), tl.load(right, mask=depth[:, None] < K))
        left += 16
        right += 16 * stride
        depth += 16
    tl.store(c + i[:, None] * 16 + i[None, :], acc)";
    assert_snapshot!(optimized(lower("a=*fp16, b=*fp16, c=*fp32, K=i32, stride=i32", body)));
}

#[test]
fn inductions_close_through_nested_and_successive_loops() {
    let body = "
    for i in range(n):
        for j in range(0, m, 4):
            p += 1
            tl.store(p, j)
            p += 2
    for k in range(m, n, -3):
        tl.store(p, k)
        p -= m";
    let func = optimized(lower("p=*i32, n=i32, m=i32", body));
    let loops = func.insts_within(func.body).into_iter().filter(|&inst| func[inst].op == Op::For);
    assert_eq!(loops.map(|inst| func[inst].results.len()).collect::<Vec<_>>(), [0, 0, 0]);
}

#[test]
fn loops_of_no_trip_or_one_are_gone() {
    let body = "
    pid = tl.program_id(0)
    for i in range(pid * 128, (pid + 1) * 128, 128):
        tl.store(p, i)
    for i in range(n, n):
        tl.store(p + 1, i)
    for i in range(n, n + 129, 128):
        tl.store(p + 2, i)";
    assert_snapshot!(optimized(lower("p=*i32, n=i32", body)));
}

#[test]
fn broadcasts_come_last_and_invariant_work_leaves_loops() {
    let body = "
    i = tl.arange(0, 8)
    rows = tl.broadcast_to(i[:, None], (8, 4))
    for k in range(n):
        scale = tl.full((4, 8), 2, tl.int32) * n + tl.zeros((4, 1), tl.int32)
        tl.store(p + tl.trans(rows) * scale, k, mask=i[None, :] < 8)";
    assert_snapshot!(optimized(lower("p=*i32, n=i32", body)));
}

#[test]
fn float_identities_that_are_not_exact_are_left_alone() {
    let text = "kernel k(%p: ptr, %on: i1, %x: f32, %e: f8e5m2) {
  %0 = const<0.0> : f32
  %1 = fadd %x, %0 : f32
  %2 = fmul %1, %0 : f32
  %3 = fsub %2, %2 : f32
  %4 = fcast %3 : f16
  %5 = fcast %4 : f32
  %6 = feq %5, %5 : i1
  %7 = fcast %e : f16
  %8 = fcast %7 : f8e5m2
  store %p, %6, %8
}
";
    assert_eq!(optimized(parse(text).unwrap()).to_string(), text);
}

#[test]
fn a_sum_joins_its_dot_only_where_that_loses_nothing() {
    let sums_left = |signature: &str, statements: &str| {
        let body = format!(
            "
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    acc = tl.load(c + at)
    product = tl.dot(tl.load(a + at), tl.load(a + at))
    {statements}
    tl.store(c + at, acc)"
        );
        count(&optimized(lower(signature, &body)), |op| *op == Op::Binary(smalti_ir::BinaryOp::FAdd))
    };
    assert_eq!(sums_left("a=*fp16, c=*fp32", "acc += product"), 0);
    assert_eq!(sums_left("a=*fp8e4nv, c=*fp32", "acc += product"), 1);
    assert_eq!(sums_left("a=*fp16, c=*fp32", "acc = (acc + product) * product"), 1);
    assert_eq!(sums_left("a=*fp16, c=*fp32", "for _ in range(4):\n        acc += product"), 1);
}
