//! A warp-specialised matrix product, whole and with each of its synchronisations left out.

use smalti_num::BinaryOp::{And, LShr, Xor};
use smalti_num::Scalar::BF16;
use smalti_simt::RegClass::{B16, B32};
use smalti_simt::sim::{Fault, FaultKind};
use smalti_simt::*;

use crate::build::{Builder, imm, int};
use crate::launch::{Device, encode, matrix_map, product, small, table};

const SIZE: u32 = 256;
const STEPS: u32 = SIZE / 64;

// Shared memory: two stages of a 128 x 64 tile of A and a 64 x 64 one of B, the result, and the mbarriers.
const STAGE: u32 = 3 * 8192;
const AT_B: u32 = 2 * 8192;
const RESULT: u32 = 2 * STAGE;
const FULL: u32 = RESULT + 2 * 8192;
const EMPTY: u32 = FULL + 16;

/// The source lines that the tests leave out.
#[derive(Clone, Copy, Debug)]
enum Line {
    PublishBarriers = 1,
    Shrink,
    WaitEmpty,
    Expect,
    WaitFull,
    Fence,
    WaitMma,
    Release,
    FenceResult,
    SyncResult,
    WaitStore,
    Linger,
}

fn on(b: &mut Builder, line: Line, build: impl FnOnce(&mut Builder)) {
    b.line = line as u32;
    build(b);
    b.line = 100;
}

/// The addresses of a step's stage and of its two mbarriers, and the parity of its phase.
fn stage(b: &mut Builder, step: Operand) -> [Operand; 4] {
    let (stage, round) = (b.binary(And, step, int(1)), b.binary(LShr, step, int(1)));
    let [tiles, full, empty] = [0, FULL, EMPTY].map(|offset| b.shared(offset));
    [b.step(tiles, stage, STAGE), b.step(full, stage, 8), b.step(empty, stage, 8), b.binary(And, round, int(1))]
}

fn produce(b: &mut Builder, [row, column]: [Operand; 2]) {
    let (a_map, b_map, rank) = (b.pointer(0), b.pointer(1), b.special(Special::ClusterRank));
    b.repeat(STEPS, |b, step| {
        let ([tile, full, empty, parity], k) = (stage(b, step), b.step(int(0), step, 64));
        let previous = b.binary(Xor, parity, int(1));
        on(b, Line::WaitEmpty, |b| b.effect(Op::MbarrierWait, &[empty, previous]));
        on(b, Line::Expect, |b| b.elected(Op::MbarrierArriveExpect, &[full, imm(STAGE)]));
        b.elected(Op::TensorLoad, &[tile, full, a_map, k, row]);
        let tile = b.step(tile, int(1), AT_B);
        if b.kernel.cluster == 1 {
            b.elected(Op::TensorLoad, &[tile, full, b_map, k, column]);
        } else {
            let (half, column, both) =
                (b.step(tile, rank, 4096), b.step(column, rank, 32), b.value(B16, Op::Move, &[int(3)]));
            b.elected(Op::TensorLoadMulticast, &[half, full, both, b_map, k, column]);
        }
    });
}

fn consume(b: &mut Builder, thread: Operand, group: Operand) -> Vec<Operand> {
    let accumulators: Vec<_> = (0..32).map(|_| b.value(B32, Op::Move, &[int(0)])).collect();
    let (lane, mma) =
        (b.binary(And, thread, int(31)), Wgmma { n: 64, a: BF16, b: BF16, a_transposed: false, b_transposed: false });
    b.repeat(STEPS, |b, step| {
        let [tile, full, empty, parity] = stage(b, step);
        let tiles = [b.step(tile, int(1), AT_B), b.step(tile, group, 8192)];
        on(b, Line::WaitFull, |b| b.effect(Op::MbarrierWait, &[full, parity]));
        on(b, Line::Fence, |b| b.effect(Op::WgmmaFence, &[]));
        for k in 0..4 {
            let [b_tile, a_tile] = tiles.map(|tile| b.descriptor(tile, 0x4000_0040_0000_0000 + 2 * k));
            b.assign(&accumulators, Op::Wgmma(mma), &[int(1), b_tile, a_tile]);
        }
        b.effect(Op::WgmmaCommit, &[]);
        on(b, Line::WaitMma, |b| b.effect(Op::WgmmaWait(0), &[]));
        let signals = b.less(lane, 2);
        on(b, Line::Release, |b| match b.kernel.cluster {
            1 => b.elected(Op::MbarrierArrive, &[empty]),
            _ => b.guarded(signals, |b| b.effect(Op::MbarrierArriveRemote, &[empty, lane])),
        });
    });
    b.effect(Op::WgmmaWait(0), &[]);
    accumulators
}

fn store(b: &mut Builder, thread: Operand, group: Operand, accumulators: &[Operand], [row, column]: [Operand; 2]) {
    let (result, warp, map) = (b.shared(RESULT), b.binary(LShr, thread, int(5)), b.pointer(2));
    let (row_in_warp, sixteens) = (b.binary(And, thread, int(15)), b.binary(LShr, thread, int(4)));
    let (my_row, half, twist) =
        (b.step(row_in_warp, warp, 16), b.binary(And, sixteens, int(1)), b.binary(And, thread, int(7)));
    let (line, chunk) = (b.step(result, my_row, 128), b.binary(Xor, half, twist));
    for (pair, values) in (0..).zip(accumulators.chunks(8)) {
        let chunk = b.binary(Xor, chunk, int(2 * pair));
        let mut inputs = vec![b.step(line, chunk, 16)];
        inputs.extend(values.chunks(2).map(|two| b.value(B32, Op::NarrowPair(BF16), two)));
        b.effect(Op::StoreMatrix { offset: 0 }, &inputs);
    }
    let (barrier, in_group) = (b.step(int(1), group, 1), b.binary(And, thread, int(127)));
    let (leads, tile, row) = (b.less(in_group, 1), b.step(result, group, 8192), b.step(row, group, 64));
    on(b, Line::FenceResult, |b| b.effect(Op::FenceAsyncProxy, &[]));
    on(b, Line::SyncResult, |b| b.effect(Op::BarrierSync, &[barrier, int(128)]));
    b.guarded(leads, |b| b.effect(Op::TensorStore, &[tile, map, column, row]));
    b.effect(Op::BulkCommit, &[]);
    on(b, Line::WaitStore, |b| b.effect(Op::BulkWait { pending: 0, reads_only: true }, &[]));
}

fn kernel(cluster: u32) -> Kernel {
    let mut builder = Builder::new(384, EMPTY + 16, &[ParamKind::TensorMap; 3]);
    let b = &mut builder;
    (b.kernel.cluster, b.line) = (cluster, 100);
    let [thread, x, y] =
        [Special::ThreadId, Special::BlockId(0), Special::BlockId(1)].map(|special| b.special(special));
    let (origin, group) = ([b.step(int(0), x, 128), b.step(int(0), y, 64)], b.binary(LShr, thread, int(7)));
    for (offset, arrivals) in [(FULL, 1), (FULL + 8, 1), (EMPTY, 8 * cluster), (EMPTY + 8, 8 * cluster)] {
        let address = b.shared(offset);
        b.first(1, |b| b.effect(Op::MbarrierInit, &[address, imm(arrivals)]));
    }
    b.effect(Op::FenceMbarrierInit, &[]);
    on(b, Line::PublishBarriers, |b| if cluster == 1 { b.sync() } else { b.effect(Op::ClusterSync, &[]) });
    let consumers = |b: &mut Builder| {
        b.effect(Op::GrowRegisters(232), &[]);
        let accumulators = consume(b, thread, group);
        store(b, thread, group, &accumulators, origin);
    };
    b.split(256, consumers, |b| {
        on(b, Line::Shrink, |b| b.effect(Op::ShrinkRegisters(40), &[]));
        b.split(288, |b| produce(b, origin), |_| {});
    });
    if cluster > 1 {
        on(b, Line::Linger, |b| b.effect(Op::ClusterSync, &[]));
    }
    builder.kernel
}

fn run(kernel: &Kernel, seed: u64) -> Result<Vec<u64>, Fault> {
    let mut device = Device::default();
    device.config.seed = seed;
    let bases =
        [0, 1, 2].map(|matrix| device.upload(BF16, table(SIZE, SIZE, |line, k| encode(BF16, small(matrix, line, k)))));
    let map = |base, rows| Argument::TensorMap(matrix_map(base, BF16, [SIZE; 2], [64, rows], Swizzle::Bytes128));
    let maps = [map(bases[0], 128), map(bases[1], 64 / kernel.cluster), map(bases[2], 64)];
    device.run(kernel, [SIZE / 128, SIZE / 64, 1], &maps)?;
    Ok(device.download(BF16, bases[2]))
}

fn remove(body: &mut Vec<Stmt>, line: Line) {
    body.retain(|stmt| !matches!(stmt, Stmt::Inst(inst) if inst.source.line == line as u32));
    for stmt in body {
        match stmt {
            Stmt::Inst(_) => {}
            Stmt::If { then, otherwise, .. } => [then, otherwise].into_iter().for_each(|body| remove(body, line)),
            Stmt::Loop { body, .. } => remove(body, line),
        }
    }
}

#[test]
fn the_product_is_right_under_every_schedule() {
    let expected = table(SIZE, SIZE, |row, column| encode(BF16, product(row, column, SIZE)));
    for kernel in [1, 2].map(kernel) {
        crate::print::assemble(&kernel);
        for seed in 0..4 {
            assert!(run(&kernel, seed).unwrap_or_else(|fault| panic!("{fault}")) == expected);
        }
    }
}

#[test]
fn every_synchronisation_is_missed_under_every_schedule() {
    use FaultKind::*;
    let cases: [(Line, &[FaultKind]); 12] = [
        (Line::PublishBarriers, &[Barrier]),
        (Line::Shrink, &[RegisterBudget]),
        (Line::WaitEmpty, &[Barrier]),
        (Line::Expect, &[Deadlock]),
        (Line::WaitFull, &[Race, Barrier]),
        (Line::Fence, &[MissingWgmmaFence]),
        (Line::WaitMma, &[Race]),
        (Line::Release, &[Deadlock]),
        (Line::FenceResult, &[MissingProxyFence]),
        (Line::SyncResult, &[Race, Unwritten]),
        (Line::WaitStore, &[EarlyExit]),
        (Line::Linger, &[EarlyExit]),
    ];
    for (line, kinds) in cases {
        for cluster in if matches!(line, Line::Linger) { 2..3 } else { 1..3 } {
            let mut kernel = kernel(cluster);
            remove(&mut kernel.body, line);
            for seed in 0..4 {
                let fault = run(&kernel, seed).err().unwrap_or_else(|| panic!("nothing missed {line:?}"));
                assert!(kinds.contains(&fault.kind()), "without {line:?}: {fault}");
            }
        }
    }
}
