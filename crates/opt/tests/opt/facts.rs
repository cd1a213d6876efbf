//! How strong the facts are. That they are sound is checked on random programs, in `smalti-fuzz`.

use smalti_ir::{Func, Op};
use smalti_opt::facts::AxisFacts;

use crate::{lower, optimized};

/// The width of each store along its last axis.
fn widths(func: &Func, facts: &AxisFacts) -> Vec<u32> {
    let insts = func.insts_within(func.body).into_iter().map(|inst| &func[inst]);
    let stores = insts.filter(|data| matches!(data.op, Op::Store(_)));
    let width =
        |args: &[_]| facts.access_width(args[0], args[1], func.ty(args[2]).elem.bytes(), func.ty(args[0]).rank() - 1);
    stores.map(|data| width(&data.args)).collect()
}

fn store_widths(body: &str) -> Vec<u32> {
    let func = optimized(lower("p=*i8:16, q=*fp32:16, t=*i32, n=i32:16, odd=i32", body));
    widths(&func, &AxisFacts::of(&func))
}

#[test]
fn alignment_masks_and_sizes_limit_an_access() {
    let body = "
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(p + i, 0, mask=i < n)
    tl.store(q + i, 0, mask=i < n)
    tl.store(p + i, 0, mask=i < odd)
    tl.store(p + i, 0, mask=i >= 8)
    tl.store(p + i, 0, mask=i > 8)
    tl.store(p + i + 4, 0)
    tl.store(p + i * 2, 0)
    tl.store(p + tl.arange(0, 112), 0)
    tl.store(p + tl.arange(0, 24), 0)
    tl.store(p + i[:, None] * n + i[None, :], 0)
    tl.store(p + i[:, None] * odd + i[None, :], 0)";
    assert_eq!(store_widths(body), [16, 4, 1, 8, 1, 4, 1, 16, 8, 16, 1]);
}

#[test]
fn facts_go_through_control_flow_and_rearrangements() {
    let body = "
    i = tl.arange(0, 64)
    at = p + i
    for k in range(0, n, 32):
        tl.store(p + k + i, 0)
        tl.store(at, 0)
        at += tl.load(t + k) * 8
    tl.store(p + tl.where(i < 4, i, i + n), 0)
    tl.store(tl.reshape(p + i, (8, 8)), 0)
    tl.store(tl.trans(p + i[:, None] + i[None, :] * n), 0)";
    assert_eq!(store_widths(body), [16, 8, 4, 8, 16]);
}

#[test]
fn promises_count_only_for_the_runs_that_they_speak_of() {
    let body = "
    i = tl.arange(0, 64)
    tl.store(p + tl.multiple_of(odd, 8) + i, 0)
    tl.store(p + tl.max_contiguous(tl.multiple_of((odd + i) % n, 16), 16), 0)
    tl.store(p + tl.multiple_of(tl.load(t + i), 16)[:, None] + i[None, :], 0)
    tl.store(p + tl.multiple_of((n + i) % n, 16)[:, None] + i[None, :], 0)";
    assert_eq!(store_widths(body), [8, 16, 16, 1]);
}

#[test]
fn a_remainder_is_contiguous_only_if_its_dividend_cannot_be_negative() {
    let body = "
    i = tl.arange(0, 64)
    tl.store(p + i % n, 0)
    tl.store(p + (i - 32) % n, 0)
    tl.store(p + (tl.program_id(0) * 64 + i) % n, 0)
    for k in range(0, n, 64):
        tl.store(p + (k + i) % n, 0)";
    let func = optimized(lower("p=*i8:16, n=i32:16", body));
    assert_eq!(widths(&func, &AxisFacts::of(&func)), [16, 1, 1, 16]);
    assert_eq!(widths(&func, &AxisFacts::within_grid(&func, [1 << 20, 1, 1])), [16, 1, 16, 16]);
}
