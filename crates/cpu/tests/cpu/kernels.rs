//! Kernels of the kinds that people write.

use smalti_cpu::{Error, Options, Vectors};
use smalti_ir::BinaryOp::*;
use smalti_ir::Scalar::*;
use smalti_ir::launch::Guard;
use smalti_ir::{AtomicOp, CastOp, CompareOp, Func, MemoryHints, MemoryOrder, MemoryScope, Op, Scalar, UnaryOp};

use crate::build::Kernel;
use crate::harness::{Argument, Built, Memory, array, check, int};

fn noise(elem: Scalar, length: u32) -> Argument {
    let mut random = fastrand::Rng::with_seed(length.into());
    array(elem, length, |_| if elem.is_float() { random.f64() * 4.0 - 2.0 } else { random.i8(..).into() })
}

pub fn add(block: u32) -> Func {
    let (k, [x, y, out, n]) = Kernel::new([Ptr, Ptr, Ptr, I32]);
    let i = k.add(k.mul(k.id(0), k.int(block)), k.iota(block));
    let live = k.less(i, n);
    k.store(out, i, live, k.add(k.load(F32, x, i, live), k.load(F32, y, i, live)));
    k.finish()
}

pub fn softmax(block: u32) -> Func {
    let (k, [x, out, width]) = Kernel::new([Ptr, Ptr, I32]);
    let column = k.iota(block);
    let wide = |x| k.cast(CastOp::SignExtend, x, I64);
    let (at, live) = (k.add(k.mul(wide(k.id(0)), wide(width)), wide(column)), k.less(column, width));
    let row = k.load_or(x, at, live, k.constant(F32, -f64::INFINITY));
    let weight = k.map(Op::Unary(UnaryOp::Exp), &[k.binary(FSub, row, k.reduce(FMax, row, 0))]);
    k.store(out, at, live, k.binary(FDiv, weight, k.reduce(FAdd, weight, 0)));
    k.finish()
}

/// Columns past the edge wrap around, in place of a mask. `b` is stored transposed if `transposed`.
pub fn matmul(elem: Scalar, sum: Scalar, [bm, bn, bk]: [u32; 3], transposed: bool) -> Func {
    let (k, [a, b, c, rows, columns, depth]) = Kernel::new([Ptr, Ptr, Ptr, I32, I32, I32]);
    let m = k.column(k.add(k.mul(k.id(0), k.int(bm)), k.iota(bm)));
    let n = k.row(k.add(k.mul(k.id(1), k.int(bn)), k.iota(bn)));
    let wrapped = k.binary(SRem, n, columns);
    let total =
        k.repeat([k.int(0), depth, k.int(bk)], &[k.broadcast(k.constant(sum, 0.0), &[bm, bn])], |start, acc| {
            let inner = k.add(start, k.iota(bk));
            let (across, down) = (k.row(inner), k.column(inner));
            let lhs =
                k.load(elem, a, k.add(k.mul(m, depth), across), k.binary(And, k.less(m, rows), k.less(across, depth)));
            let at = if transposed { k.add(down, k.mul(wrapped, depth)) } else { k.add(k.mul(down, columns), wrapped) };
            vec![k.dot(lhs, k.load(elem, b, at, k.less(down, depth)), acc[0])]
        });
    k.store(c, k.add(k.mul(m, columns), n), k.binary(And, k.less(m, rows), k.less(n, columns)), total[0]);
    k.finish()
}

/// The kernel's own function, without the library.
fn program(func: &Func, arguments: &[Argument]) -> String {
    let options = Options { vectors: Vectors::Avx2, fuse_multiply_add: true };
    let source = smalti_cpu::compile(func, &options, &Memory::new([1; 3], arguments).launch).unwrap().source;
    source.split_once("\n\n").unwrap().1.split("\nvoid ").next().unwrap().to_owned()
}

#[test]
fn snapshots() {
    let x = || noise(F32, 1);
    insta::assert_snapshot!("add", program(&add(1024), &[x(), x(), x(), int(1)]));
    insta::assert_snapshot!("softmax", program(&softmax(128), &[x(), x(), int(1)]));
    insta::assert_snapshot!(
        "matmul",
        program(&matmul(BF16, F32, [4, 16, 8], false), &[x(), x(), x(), int(1), int(1), int(1)])
    );
}

#[test]
fn edges_touch_no_masked_memory() {
    let launches = [1, 15, 16, 17, 199, 200].map(|n| vec![noise(F32, n), noise(F32, n), noise(F32, n), int(n)]);
    check(&add(100), [2, 1, 1], &launches, 0.0);
    let launches = [1, 77, 500, 512].map(|width| vec![noise(F32, 3 * width), noise(F32, 3 * width), int(width)]);
    check(&softmax(512), [3, 1, 1], &launches, 1e-6);
}

#[test]
fn overlapping_arguments_are_read_before_they_are_written() {
    let overlapping = vec![noise(F32, 101), noise(F32, 100), Argument::Inside(0, 4), int(100)];
    let compiled = smalti_cpu::compile(&add(128), &Options::host(), &Memory::new([1; 3], &overlapping).launch).unwrap();
    assert!(compiled.assumptions.0.contains(&(Guard::Disjoint(0, 2), false)));
    check(&add(128), [1; 3], &[overlapping], 0.0);
}

#[test]
fn indices_that_wrap_within_a_row_are_followed() {
    let (k, [x, out, start, back]) = Kernel::new([Ptr, Ptr, I32, I64]);
    let i = k.add(start, k.iota(32));
    // Only the lanes that have wrapped are live, and `back` brings them into the array.
    k.store(out, k.iota(32), k.always(), k.load(I8, k.offset(x, I8, back), i, k.less(i, k.int(0))));
    let arguments = vec![noise(I8, 27), noise(I8, 32), int(i32::MAX - 4), Argument::Scalar(1 << 31)];
    check(&k.finish(), [1; 3], &[arguments], 0.0);
}

#[test]
fn matmuls() {
    let types = [(F32, F32), (F64, F64), (F16, F32), (BF16, F32), (F8E4M3, F32), (F8E5M2, F32), (I8, I32)];
    let tiles = [[32, 64, 16], [13, 21, 7], [16, 80, 32]];
    for (case, (elem, sum)) in types.into_iter().enumerate() {
        let (tile, [m, n, k]) = (tiles[case % 3], [37, 90, 45]);
        let arguments = vec![noise(elem, m * k), noise(elem, k * n), noise(sum, m * n), int(m), int(n), int(k)];
        let grid = [m.div_ceil(tile[0]), n.div_ceil(tile[1]), 1];
        check(&matmul(elem, sum, tile, case % 2 == 1), grid, &[arguments], if sum == F64 { 1e-13 } else { 1e-5 });
    }
}

/// Each launch has tiles that lie inside the arrays, tiles at an edge, or a right operand with no gaps.
#[test]
fn operands_are_read_in_place_or_along_the_depth() {
    let cases = [
        (F32, [14, 32, 16], false),
        (F32, [14, 32, 16], true),
        (F64, [3, 48, 5], false),
        (F32, [1, 5, 64], true),
        (F8E4M3, [3, 4, 48], true),
        (F16, [9, 2, 32], false),
        (I8, [2, 3, 32], true),
        (I8, [13, 21, 6], false),
        (I8, [9, 16, 34], true),
    ];
    for (elem, tile @ [bm, bn, bk], transposed) in cases {
        let sum = if elem == I8 {
            I32
        } else if elem == F64 {
            F64
        } else {
            F32
        };
        let launches = [[2 * bm, 2 * bn, 2 * bk], [2 * bm - 1, 2 * bn - 1, 2 * bk + 3], [bm, bn, 3 * bk]]
            .map(|[m, n, k]| vec![noise(elem, m * k), noise(elem, k * n), noise(sum, m * n), int(m), int(n), int(k)]);
        check(&matmul(elem, sum, tile, transposed), [2, 2, 1], &launches, if sum == F64 { 1e-13 } else { 1e-4 });
    }
}

/// Where AVX-512 cannot run, the other tests pass it by.
#[test]
#[cfg(target_arch = "x86_64")]
fn code_for_avx512_compiles() {
    let options = Options { vectors: Vectors::Avx512, fuse_multiply_add: true };
    let sample = Memory::new([1; 3], &[noise(F32, 1), noise(F32, 1), noise(F32, 1), int(1), int(1), int(1)]);
    let products = [(F32, F32, [16, 64, 16]), (I8, I32, [9, 16, 32]), (F8E4M3, F32, [2, 4, 64])];
    for func in products.map(|(elem, sum, tile)| matmul(elem, sum, tile, true)).iter().chain([&softmax(256)]) {
        assert!(Built::new(func, &options, &sample).compiled.source.contains("x16"));
    }
}

#[test]
fn gathered_rows_are_multiplied_where_they_lie() {
    let (k, [x, picks, out, start]) = Kernel::new([Ptr, Ptr, Ptr, I32]);
    let (row, depth) = (k.column(k.load(I32, picks, k.iota(7), k.always())), k.row(k.iota(16)));
    let live = k.binary(And, k.less(k.int(-1), row), k.less(start, depth));
    let left = k.load_or(x, k.add(k.mul(row, k.int(16)), depth), live, k.constant(F32, 0.5));
    let square = |rows| k.add(k.mul(k.column(k.iota(rows)), k.int(16)), depth);
    let product = k.dot(left, k.load(F32, x, square(16), k.always()), k.broadcast(k.constant(F32, 0.0), &[7, 16]));
    k.store(out, square(7), k.always(), product);
    let picks = array(I32, 7, |n| [15.0, -1.0, 3.0, 3.0, -9999.0, 0.0, 8.0][n as usize]);
    let launches = [-1, 0, 11].map(|start| vec![noise(F32, 256), picks.clone(), noise(F32, 112), int(start)]);
    check(&k.finish(), [1; 3], &launches, 1e-5);
}

#[test]
fn every_narrow_number_is_widened_as_it_is_loaded() {
    let (k, []) = Kernel::new([]);
    let mut arguments = Vec::new();
    let floats = [F16, BF16, F8E4M3, F8E5M2].map(|elem| (elem, CastOp::Float, F32));
    for (elem, op, to) in floats.into_iter().chain([(I8, CastOp::SignedToFloat, F32), (I8, CastOp::SignExtend, I32)]) {
        let (count, from, out) = (1 << elem.bits(), k.param(Ptr), k.param(Ptr));
        k.store(out, k.iota(count), k.always(), k.cast(op, k.load(elem, from, k.iota(count), k.always()), to));
        arguments.extend([Argument::Array(elem, (0..count.into()).collect()), noise(to, count)]);
    }
    check(&k.finish(), [1; 3], &[arguments], 0.0);
}

#[test]
fn indices_that_wrap_from_row_to_row_are_followed() {
    let (k, [x, out, start, back]) = Kernel::new([Ptr, Ptr, I32, I64]);
    let own = k.add(k.mul(k.column(k.iota(4)), k.int(16)), k.row(k.iota(16)));
    let i = k.add(start, own);
    k.store(out, own, k.always(), k.load(I8, k.offset(x, I8, back), i, k.less(i, k.int(0))));
    let launches = [(i32::MAX - 31, 32), (i32::MIN, 64)]
        .map(|(start, live)| vec![noise(I8, live), noise(I8, 64), int(start), Argument::Scalar(1 << 31)]);
    check(&k.finish(), [1; 3], &launches, 0.0);
}

#[test]
fn reductions_and_scans_with_several_values() {
    for (rows, columns, axis) in [(5, 37, 1), (5, 37, 0), (3, 320, 1), (20, 3, 1)] {
        let (k, [x, out]) = Kernel::new([Ptr; 2]);
        let at = k.add(k.mul(k.column(k.iota(rows)), k.int(columns)), k.row(k.iota(columns)));
        let (tile, size) = (k.load(I32, x, at, k.always()), rows * columns);
        let argmax = k.combine(Op::Reduce { axis }, &[tile, k.cast(CastOp::SignExtend, at, I64)], |p| {
            let tie = k.binary(And, k.compare(CompareOp::Eq, p[0], p[2]), k.less(p[1], p[3]));
            let first = k.binary(Or, k.less(p[2], p[0]), tie);
            vec![k.map(Op::Select, &[first, p[0], p[2]]), k.map(Op::Select, &[first, p[1], p[3]])]
        });
        k.store(out, k.iota(k.ty(argmax[1]).shape[0]), k.always(), k.cast(CastOp::Truncate, argmax[1], I32));
        for reverse in [false, true] {
            // Composes affine maps, which do not commute.
            let compose = |p: &[_]| vec![k.mul(p[0], p[2]), k.add(k.mul(p[1], p[2]), p[3])];
            let scanned = k.combine(Op::Scan { axis, reverse }, &[k.binary(Or, tile, k.int(1)), at], compose);
            k.store(out, k.add(at, k.int(size << u8::from(reverse))), k.always(), scanned[1]);
        }
        check(&k.finish(), [1; 3], &[vec![noise(I32, size), noise(I32, 3 * size)]], 0.0);
    }
}

#[test]
fn atomics_from_many_programs() {
    use AtomicOp as A;
    let (k, []) = Kernel::new([]);
    let mut arguments = Vec::new();
    let integer = [A::Add, A::SMin, A::UMin, A::SMax, A::UMax, A::And, A::Or, A::Xor].into_iter();
    let cases = integer.flat_map(|op| [(op, I32), (op, I64)]).chain([F16, BF16, F32, F64].map(|elem| (A::FAdd, elem)));
    let i = k.iota(40);
    for (op, elem) in cases {
        // Few programs add a float, so that the sum is exact in any order.
        let (value, live) = match elem {
            I32 => (k.binary(Sub, k.mul(i, k.id(0)), k.int(999)), k.less(i, k.int(37))),
            I64 => (k.cast(CastOp::SignExtend, k.binary(Sub, i, k.id(0)), I64), k.less(i, k.int(37))),
            _ => (k.constant(elem, 1.0), k.less(k.id(0), k.binary(SMin, i, k.int(30)))),
        };
        let pointer = k.offset(k.param(Ptr), elem, k.binary(SRem, i, k.int(7)));
        k.map(Op::Atomic { op, order: MemoryOrder::Relaxed, scope: MemoryScope::Device }, &[pointer, live, value]);
        arguments.push(array(elem, 7, f64::from));
    }
    check(&k.finish(), [500, 1, 1], &[arguments], 0.0);
}

#[test]
fn atomics_give_the_old_value() {
    let (k, []) = Kernel::new([]);
    let (i, mut arguments) = (k.iota(9), Vec::new());
    for (op, elem) in [(AtomicOp::Exchange, I64), (AtomicOp::CompareExchange, I16), (AtomicOp::FAdd, F32)] {
        let mut args = vec![k.offset(k.param(Ptr), elem, i), k.less(i, k.int(8)), k.constant(elem, 2.0)];
        args.extend((op == AtomicOp::CompareExchange).then(|| k.constant(elem, -5.0)));
        let old = k.map(Op::Atomic { op, order: MemoryOrder::AcquireRelease, scope: MemoryScope::Device }, &args);
        k.store(k.param(Ptr), i, k.always(), old);
        arguments.extend([array(elem, 8, f64::from), noise(elem, 9)]);
    }
    check(&k.finish(), [1; 3], &[arguments], 0.0);
}

#[test]
fn loops_count_like_range() {
    let (least, most) = (i32::MIN, i32::MAX);
    let ranges = [[0, 9, 2], [9, 0, -4], [3, 3, 1], [0, 5, 0], [5, 0, 1], [-7, 40, 3], [most - 25, most, 4]];
    let huge = [[least, most, most], [most, least, least]];
    // With a constant step, the loop is unrolled.
    for constant in [None, Some(3), Some(1 << 28)] {
        let (k, [out, start, end, step]) = Kernel::new([Ptr, I32, I32, I32]);
        let range = [start, end, constant.map_or(step, |step| k.int(step))];
        let digest = k.repeat(range, &[k.iota(256)], |i, so_far| vec![k.add(k.mul(so_far[0], k.int(31)), i)]);
        k.store(out, k.iota(256), k.always(), digest[0]);
        let ranges = ranges.iter().chain(if constant == Some(3) { &huge[1..] } else { &huge });
        let launches: Vec<_> = ranges.map(|range| [vec![noise(I32, 256)], range.map(int).into()].concat()).collect();
        check(&k.finish(), [1; 3], &launches, 0.0);
    }
}

#[test]
fn carried_tiles_change_all_at_once() {
    let (k, [x, trips]) = Kernel::new([Ptr, I32]);
    let at = k.add(k.mul(k.column(k.iota(20)), k.int(20)), k.row(k.iota(20)));
    let results = k.repeat([k.int(0), trips, k.int(1)], &[at, k.load(I32, x, at, k.always()), at], |_, tiles| {
        let transposed = k.value(Op::Permute([1, 0].as_slice().into()), &[tiles[2]], I32, &[20, 20]);
        vec![tiles[1], k.add(tiles[0], tiles[1]), k.add(transposed, tiles[0])]
    });
    k.store(x, at, k.always(), k.add(results[1], results[2]));
    check(&k.finish(), [1; 3], &[0, 1, 7].map(|trips| vec![noise(I32, 400), int(trips)]), 0.0);
}

#[test]
fn batched_products() {
    let (k, [x, out]) = Kernel::new([Ptr; 2]);
    let tile = |shape: [u32; 3]| k.reshape(k.load(F32, x, k.iota(shape.iter().product()), k.always()), &shape);
    let transposed = k.value(Op::Permute([0, 2, 1].as_slice().into()), &[tile([3, 9, 20])], F32, &[3, 20, 9]);
    let first = k.dot(tile([3, 5, 20]), transposed, tile([3, 5, 9]));
    let second = k.dot(first, tile([3, 9, 1]), tile([3, 5, 1]));
    k.store(out, k.iota(15), k.always(), k.reshape(second, &[15]));
    check(&k.finish(), [1; 3], &[vec![array(F32, 540, |n| f64::from(n * n % 11) - 5.0), noise(F32, 15)]], 0.0);
}

#[test]
fn volatile_accesses_stay_in_order() {
    let (k, [x]) = Kernel::new([Ptr]);
    let (hints, i) = (MemoryHints { volatile: true, ..MemoryHints::default() }, k.iota(20));
    let old = k.map(Op::Load(hints), &[k.offset(x, F16, i), k.less(i, k.int(19)), k.constant(F16, 3.0)]);
    k.spread(Op::Store(hints), &[k.offset(x, F16, k.add(i, k.int(1))), k.always(), old], None);
    check(&k.finish(), [1; 3], &[vec![noise(F16, 21)]], 0.0);
}

#[test]
fn a_long_chain_compiles() {
    let (k, [x]) = Kernel::new([Ptr]);
    let i = k.iota(20);
    let end = (0..20_000).fold(k.load(I32, x, i, k.always()), |value, _| k.add(value, i));
    k.store(x, i, k.always(), end);
    let compiled = smalti_cpu::compile(&k.finish(), &Options::host(), &Memory::new([1; 3], &[noise(I32, 20)]).launch);
    assert!(compiled.unwrap().arena_bytes < 1024);
}

#[test]
fn huge_tiles_are_refused() {
    let (k, [x]) = Kernel::new([Ptr]);
    let i = k.iota(1 << 20);
    let tiles: Vec<_> = (0..300).map(|_| k.load(I32, x, i, k.always())).collect();
    tiles.into_iter().for_each(|tile| k.store(x, i, k.always(), tile));
    let compiled = smalti_cpu::compile(&k.finish(), &Options::host(), &Memory::new([1; 3], &[noise(I32, 1)]).launch);
    assert!(matches!(compiled, Err(Error::TilesTooLarge(_))));
}
