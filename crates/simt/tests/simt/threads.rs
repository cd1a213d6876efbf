//! What ordinary instructions compute in the simulator.

use smalti_num::Scalar::{self, *};
use smalti_num::{AtomicOp, BinaryOp, CompareOp, MemoryOrder, MemoryScope};
use smalti_simt::RegClass::{B16, B32, B64};
use smalti_simt::Space::{Global, Shared};
use smalti_simt::*;

use crate::build::{Builder, access, imm, int};
use crate::launch::{Device, table};

/// The value that each lane of one warp computes from its number.
fn per_lane(ty: Scalar, build: impl FnOnce(&mut Builder, Operand) -> Operand) -> Vec<u64> {
    let mut b = Builder::new(32, 1024, &[ParamKind::B64]);
    let (lane, out) = (b.special(Special::ThreadId), b.pointer(0));
    let (value, address) = (build(&mut b, lane), b.element(out, lane, ty.bytes()));
    b.effect(Op::Store(access(Global, ty.bytes())), &[address, value]);
    let mut device = Device::default();
    let out = device.upload(ty, [0; 32]);
    device.run(&b.kernel, [1; 3], &[Argument::Bits(out)]).unwrap();
    device.download(ty, out)
}

fn lanes(value: impl Fn(u64) -> u64) -> Vec<u64> {
    (0..32).map(value).collect()
}

#[test]
fn scalar_operations() {
    let float = |value: f32| u64::from(value.to_bits());
    let cases: [(Op, Scalar, &[u64], u64); 13] = [
        (Op::Pack, I32, &[0x1234, 0xabcd], 0xabcd_1234),
        (Op::Pack, I64, &[1, 2], 0x2_0000_0001),
        (Op::NarrowPair(BF16), I32, &[float(1.0), float(-2.0)], 0xc000_3f80),
        (Op::NarrowPair(F8E4M3), I16, &[float(1.0), float(1e9)], 0x7e38),
        (Op::WidenPair(F8E4M3), I32, &[0xc038], 0xc000_3c00),
        (Op::MulWide { signed: true }, I64, &[0xffff_ffff, 2], -2i64 as u64),
        (Op::MulWide { signed: false }, I64, &[0xffff_ffff, 2], 0x1_ffff_fffe),
        (Op::Binary(BinaryOp::Shl, I16), I16, &[1, 0x1_0001], 0),
        (Op::Binary(BinaryOp::AShr, I16), I16, &[0x8000, 0x1_0000], 0xffff),
        (Op::Binary(BinaryOp::Sub, I32), I32, &[0, 1], 0xffff_ffff),
        (Op::Binary(BinaryOp::Add, Ptr), I64, &[u64::MAX, 3], 2),
        (Op::Fma(F32), I32, &[float(2.0), float(3.0), float(1.0)], float(7.0)),
        (Op::Select, I16, &[0, 5, 6], 6),
    ];
    for (op, ty, inputs, expected) in cases {
        let inputs: Vec<_> = inputs.iter().map(|&bits| imm(bits)).collect();
        assert_eq!(per_lane(ty, |b, _| b.value(RegClass::of(ty), op, &inputs)), [expected; 32], "{op}");
    }
    for (half, expected) in [(0, 0x1234), (1, 0xabcd)] {
        let unpack = |b: &mut Builder, _| {
            let halves = [b.fresh(B16), b.fresh(B16)];
            b.assign(&halves, Op::Unpack, &[imm(0xabcd_1234u32)]);
            halves[half]
        };
        assert_eq!(per_lane(I16, unpack), [expected; 32]);
    }
}

#[test]
fn shuffles() {
    let butterfly = per_lane(I32, |b, lane| b.value(B32, Op::Shuffle(ShuffleMode::Butterfly), &[lane, int(5)]));
    assert_eq!(butterfly, lanes(|lane| lane ^ 5));
    let rotation = per_lane(I32, |b, lane| {
        let next = b.binary(BinaryOp::Add, lane, int(1));
        b.value(B32, Op::Shuffle(ShuffleMode::Index), &[lane, next])
    });
    assert_eq!(rotation, lanes(|lane| (lane + 1) % 32));
}

#[test]
fn a_guarded_lane_keeps_its_outputs() {
    let loaded = per_lane(I32, |b, lane| {
        let (base, value) = (b.shared(0), b.value(B32, Op::Move, &[int(99)]));
        let address = b.step(base, lane, 4);
        b.first(7, |b| {
            b.store(Shared, address, lane);
            b.assign(&[value], Op::Load(access(Shared, 4)), &[address]);
        });
        value
    });
    assert_eq!(loaded, lanes(|lane| if lane < 7 { lane } else { 99 }));
}

#[test]
fn words_are_little_endian_and_offsets_signed() {
    let loaded = per_lane(I64, |b, _| {
        let (address, offset) = (b.shared(32), -16);
        b.effect(Op::Store(Access { offset, ..access(Shared, 2) }), &[address, int(1), int(2), int(3), int(4)]);
        b.effect(Op::Store(Access { offset: -13, ..access(Shared, 1) }), &[address, int(0x1ff)]);
        b.value(B64, Op::Load(Access { offset, ..access(Shared, 8) }), &[address])
    });
    assert_eq!(loaded, [0x0004_0003_ff02_0001; 32]);
}

#[test]
fn store_matrix_takes_row_addresses_from_lanes() {
    for matrix in 0..4 {
        let words = per_lane(I32, |b, lane| {
            let (last_row, first_word) = (b.shared(31 * 16), b.shared(128 * (3 - matrix)));
            let reversed = b.step(last_row, lane, -16i32 as u32);
            let words = [0, 100, 200, 300].map(|tag| b.binary(BinaryOp::Add, lane, int(tag)));
            b.effect(Op::StoreMatrix { offset: 0 }, &[&[reversed], &words[..]].concat());
            let address = b.step(first_word, lane, 4);
            b.load(Shared, address)
        });
        assert_eq!(words, lanes(|word| 100 * u64::from(matrix) + 4 * (7 - word / 4) + word % 4));
    }
}

#[test]
fn a_short_asynchronous_copy_is_filled_with_zeros() {
    let words = per_lane(I32, |b, lane| {
        let (out, base) = (b.pointer(0), b.shared(0));
        let (from, to) = (b.element(out, lane, 4), b.step(base, lane, 4));
        b.store(Global, from, int(-1));
        let source_bytes = b.binary(BinaryOp::URem, lane, int(5));
        b.effect(Op::CopyAsync { bytes: 4 }, &[to, from, source_bytes]);
        b.effect(Op::CopyAsyncWaitAll, &[]);
        b.load(Shared, to)
    });
    assert_eq!(words, lanes(|lane| (1 << (8 * (lane % 5))) - 1));
}

fn atomic(op: AtomicOp) -> Op {
    Op::Atomic {
        space: smalti_simt::Space::Global,
        op,
        ty: I32,
        order: MemoryOrder::Relaxed,
        scope: MemoryScope::Device,
    }
}

#[test]
fn only_one_compare_exchange_wins() {
    let old = per_lane(I32, |b, _| {
        let out = b.pointer(0);
        b.value(B32, atomic(AtomicOp::CompareExchange), &[out, int(0), int(7)])
    });
    assert_eq!(old, lanes(|lane| if lane == 0 { 0 } else { 7 }));
}

/// The ticket that each warp of a 2 x 2 grid of blocks draws from a counter.
fn tickets(seed: u64) -> Vec<u64> {
    let mut b = Builder::new(128, 0, &[ParamKind::B64; 2]);
    let (counter, out, thread) = (b.pointer(0), b.pointer(1), b.special(Special::ThreadId));
    let (x, y) = (b.special(Special::BlockId(0)), b.special(Special::BlockId(1)));
    let (ticket, block) = (b.value(B32, atomic(AtomicOp::Add), &[counter, int(1)]), b.step(x, y, 2));
    let index = b.step(thread, block, 128);
    let address = b.element(out, index, 4);
    b.store(Global, address, ticket);
    let mut device = Device::default();
    device.config.seed = seed;
    let (counter, out) = (device.upload(I32, [0]), device.upload(I32, [0; 512]));
    device.run(&b.kernel, [2, 2, 1], &[counter, out].map(Argument::Bits)).unwrap();
    device.download(I32, out).into_iter().step_by(32).map(|ticket| ticket / 32).collect()
}

#[test]
fn blocks_run_in_order_and_warps_as_the_seed_says() {
    assert_eq!(tickets(1), tickets(1));
    assert_ne!(tickets(1), tickets(2));
    let blocks: Vec<_> = tickets(1).iter().map(|ticket| ticket / 4).collect();
    assert_eq!(blocks, table(4, 4, |block, _| u64::from(block)));
}

#[test]
fn masked_elementwise_kernel() {
    const LEN: u32 = (1 << 20) - 12;
    let mut b = Builder::new(128, 0, &[ParamKind::B64, ParamKind::B64, ParamKind::B32]);
    let (thread, block) = (b.special(Special::ThreadId), b.special(Special::BlockId(0)));
    let (x, y, len) = (b.pointer(0), b.pointer(1), b.value(B32, Op::Param(2), &[]));
    let vector = b.step(thread, block, 128);
    let index = b.step(int(0), vector, 4);
    let inside = b.value(RegClass::Pred, Op::Compare(CompareOp::SLt, I32), &[index, len]);
    let (from, to, words) = (b.element(x, index, 4), b.element(y, index, 4), [(); 4].map(|()| b.fresh(B32)));
    b.guarded(inside, |b| b.assign(&words, Op::Load(access(Global, 4)), &[from]));
    let doubled = words.map(|word| b.value(B32, Op::Binary(BinaryOp::FAdd, F32), &[word, word]));
    b.guarded(inside, |b| b.effect(Op::Store(access(Global, 4)), &[&[to], &doubled[..]].concat()));

    let mut device = Device::default();
    let multiples = |factor: u32| (0..LEN).map(move |index| F32.from_f64((index * factor).into()));
    let (x, y) = (device.upload(F32, multiples(1)), device.upload(F32, multiples(0)));
    device.run(&b.kernel, [LEN.div_ceil(512), 1, 1], &[x, y, LEN.into()].map(Argument::Bits)).unwrap();
    assert!(device.download(F32, y).into_iter().eq(multiples(2)));
}
