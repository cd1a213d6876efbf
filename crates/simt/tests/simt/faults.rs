//! Each kind of fault, beside the nearest kernel that is sound.

use smalti_num::Scalar::{F16, I32};
use smalti_simt::RegClass::B32;
use smalti_simt::Space::{Global, Shared};
use smalti_simt::sim::Fault;
use smalti_simt::sim::FaultKind::{self, *};
use smalti_simt::*;

use crate::build::{Builder, access, imm, int};
use crate::launch::{Device, matrix_map};

/// Runs a kernel that is given the address of 64 words, and has a map of them as 16 x 4 with a box of one row.
fn run(threads: u32, seed: u64, build: &dyn Fn(&mut Builder, Operand)) -> Result<Vec<u64>, Fault> {
    let mut b = Builder::new(threads, 4096, &[ParamKind::B64, ParamKind::TensorMap]);
    let buffer = b.pointer(0);
    build(&mut b, buffer);
    let mut device = Device::default();
    (device.config.seed, device.config.step_limit) = (seed, 100_000);
    let buffer = device.upload(I32, 1000..1064);
    let map = matrix_map(buffer, I32, [16, 4], [16, 1], Swizzle::None);
    device.run(&b.kernel, [b.kernel.cluster, 1, 1], &[Argument::Bits(buffer), Argument::TensorMap(map)])?;
    Ok(device.download(I32, buffer))
}

/// Under each of several schedules there is a fault of one of these kinds, or none if there are none.
#[track_caller]
fn expect(kinds: &[FaultKind], threads: u32, build: impl Fn(&mut Builder, Operand)) {
    for seed in 0..16 {
        match run(threads, seed, &build) {
            Ok(_) => assert!(kinds.is_empty(), "seed {seed} gives no fault"),
            Err(fault) => assert!(kinds.contains(&fault.kind()), "seed {seed} gives {fault}"),
        }
    }
}

/// The kernel is sound if it is built with `true`, and has one of these faults with `false`.
#[track_caller]
fn needs(kinds: &[FaultKind], threads: u32, build: impl Fn(&mut Builder, Operand, bool)) {
    expect(&[], threads, |b, buffer| build(b, buffer, true));
    expect(kinds, threads, |b, buffer| build(b, buffer, false));
}

fn effect_if(b: &mut Builder, wanted: bool, op: Op, inputs: &[Operand]) {
    if wanted {
        b.effect(op, inputs);
    }
}

#[test]
fn warps_race_without_a_barrier() {
    for space in [Global, Shared] {
        for (first_writes, second_writes) in [(true, false), (false, true), (true, true)] {
            needs(&[Race], 64, |b, buffer, sound| {
                let address = if space == Global { buffer } else { b.shared(0) };
                let touch = |b: &mut Builder, writes, value| match writes {
                    true => b.store(space, address, int(value)),
                    false => _ = b.load(space, address),
                };
                b.store(space, address, int(1));
                b.sync();
                b.split(32, |b| touch(b, first_writes, 2), |_| {});
                effect_if(b, sound, Op::BarrierSync, &[int(0), int(64)]);
                b.split(32, |_| {}, |b| touch(b, second_writes, 3));
            });
        }
    }
}

#[test]
fn replicas_and_neighbouring_bytes_do_not_race() {
    expect(&[], 128, |b, _| {
        let (base, thread) = (b.shared(0), b.special(Special::ThreadId));
        b.store(Shared, base, int(7));
        b.load(Shared, base);
        let byte = b.step(base, thread, 1);
        b.effect(Op::Store(Access { offset: 7, ..access(Shared, 1) }), &[byte, int(1)]);
    });
}

#[test]
fn a_barrier_orders_only_those_who_wait_at_it() {
    needs(&[Race, Unwritten], 96, |b, _, sound| {
        let address = b.shared(0);
        let write = |b: &mut Builder| {
            b.store(Shared, address, int(1));
            b.effect(Op::BarrierArrive, &[int(1), int(64)]);
        };
        b.split(32, write, |b| {
            b.split(64, |b| b.effect(Op::BarrierSync, &[int(1), int(64)]), |_| {});
            b.split(if sound { 64 } else { 96 }, |b| _ = b.load(Shared, address), |_| {});
        });
    });
}

#[test]
fn named_barrier_misuse() {
    let arrive = |b: &mut Builder, threads| b.effect(Op::BarrierArrive, &[int(1), int(threads)]);
    expect(&[Barrier], 96, |b, _| b.split(32, |b| arrive(b, 64), |b| arrive(b, 96)));
    expect(&[Barrier], 128, |b, _| arrive(b, 64));
    expect(&[Barrier], 64, |b, _| b.split(32, |b| b.repeat(2, |b, _| arrive(b, 64)), |_| {}));
    expect(&[Deadlock], 64, |b, _| b.split(32, Builder::sync, |_| {}));
}

#[test]
fn bad_addresses() {
    for (offset, kinds) in [(252, &[][..]), (256, &[OutOfBounds]), (-4, &[OutOfBounds]), (2, &[Misaligned])] {
        expect(kinds, 32, |b, buffer| _ = b.value(B32, Op::Load(Access { offset, ..access(Global, 4) }), &[buffer]));
    }
    for (offset, kind) in [(0, Unwritten), (4096, OutOfBounds), (-4i32 as u32, OutOfBounds), (2, Misaligned)] {
        expect(&[kind], 32, |b, _| {
            let address = b.shared(offset);
            b.load(Shared, address);
        });
    }
    expect(&[Misaligned], 32, |b, buffer| {
        b.effect(Op::Store(Access { offset: 8, ..access(Global, 4) }), &[buffer, int(0), int(0), int(0), int(0)]);
    });
}

#[test]
fn divergence() {
    needs(&[Divergence], 64, |b, _, sound| b.split(if sound { 32 } else { 16 }, |_| {}, |_| {}));
    expect(&[Divergence], 32, |b, _| b.first(1, Builder::sync));
    needs(&[Divergence], 256, |b, _, sound| {
        b.split(if sound { 128 } else { 96 }, |b| b.effect(Op::WgmmaFence, &[]), |_| {})
    });
    expect(&[Divergence], 160, |b, _| b.effect(Op::ShrinkRegisters(40), &[]));
}

#[test]
fn an_asynchronous_copy_needs_its_own_lanes_wait() {
    for (waiting, kinds) in [(32, &[][..]), (31, &[Race]), (0, &[Race])] {
        expect(kinds, 32, |b, buffer| {
            let (base, lane) = (b.shared(0), b.special(Special::ThreadId));
            let to = b.step(base, lane, 16);
            b.effect(Op::CopyAsync { bytes: 16 }, &[to, buffer, int(16)]);
            b.first(waiting, |b| b.effect(Op::CopyAsyncWaitAll, &[]));
            b.load(Shared, to);
        });
    }
}

#[test]
fn copies_must_be_attached_before_the_arrival() {
    needs(&[Barrier, Race], 64, |b, buffer, sound| {
        let (full, to) = (b.mbarrier(64, 1), b.shared(0));
        let produce = |b: &mut Builder| {
            b.effect(Op::CopyAsync { bytes: 16 }, &[to, buffer, int(16)]);
            effect_if(b, sound, Op::CopyAsyncArrive, &[full]);
            b.elected(Op::MbarrierArrive, &[full]);
            effect_if(b, !sound, Op::CopyAsyncArrive, &[full]);
        };
        b.split(32, produce, |b| {
            b.effect(Op::MbarrierWait, &[full, int(0)]);
            b.load(Shared, to);
        });
    });
}

/// Loads a row of the buffer to the start of shared memory, and returns the mbarrier to wait for.
fn start_load(b: &mut Builder, expected_bytes: i32) -> Operand {
    let (full, tile, map) = (b.mbarrier(1024, 1), b.shared(0), b.pointer(1));
    b.elected(Op::MbarrierArriveExpect, &[full, int(expected_bytes)]);
    b.elected(Op::TensorLoad, &[tile, full, map, int(0), int(0)]);
    full
}

#[test]
fn a_tensor_load_needs_its_wait_and_its_byte_count() {
    let wait = |b: &mut Builder, full, wanted| effect_if(b, wanted, Op::MbarrierWait, &[full, int(0)]);
    needs(&[EarlyExit], 32, |b, _, sound| {
        let full = start_load(b, 64);
        wait(b, full, sound);
    });
    needs(&[Race], 32, |b, buffer, sound| {
        let full = start_load(b, 64);
        wait(b, full, sound);
        b.store(Global, buffer, int(0));
    });
    for (bytes, kind) in [(0, Barrier), (48, Deadlock), (80, Deadlock), (1 << 20, Barrier)] {
        expect(&[kind], 32, |b, _| {
            let full = start_load(b, bytes);
            wait(b, full, true);
        });
    }
    expect(&[MissingProxyFence], 32, |b, buffer| {
        b.store(Global, buffer, int(0));
        b.effect(Op::FenceAsyncProxy, &[]);
        start_load(b, 64);
    });
}

#[test]
fn a_tensor_store_holds_both_sides_until_its_wait() {
    let cases =
        [(Shared, 0, true, &[][..]), (Shared, 1, true, &[Race]), (Global, 0, true, &[Race]), (Global, 0, false, &[])];
    for (space, pending, reads_only, kinds) in cases {
        expect(kinds, 32, |b, buffer| {
            let (full, tile, map) = (start_load(b, 64), b.shared(0), b.pointer(1));
            b.effect(Op::MbarrierWait, &[full, int(0)]);
            b.elected(Op::TensorStore, &[tile, map, int(0), int(1)]);
            b.effect(Op::BulkCommit, &[]);
            b.effect(Op::BulkWait { pending, reads_only }, &[]);
            let address = if space == Shared { tile } else { b.element(buffer, int(16), 4) };
            b.store(space, address, int(0));
        });
    }
}

#[test]
fn mbarrier_misuse() {
    expect(&[Barrier], 32, |b, _| {
        let address = b.shared(0);
        b.effect(Op::MbarrierWait, &[address, int(1)]);
    });
    expect(&[Barrier], 32, |b, _| {
        let address = b.mbarrier(0, 1);
        b.store(Shared, address, int(0));
    });
    needs(&[Barrier], 32, |b, _, sound| {
        let address = b.mbarrier(0, if sound { 32 } else { 1 });
        b.effect(Op::MbarrierArrive, &[address]);
    });
}

#[test]
fn a_waiter_that_holds_nothing_back_can_be_lapped() {
    needs(&[Barrier, Deadlock], 64, |b, _, sound| {
        let address = b.mbarrier(0, 1);
        b.split(32, |b| b.elected(Op::MbarrierArrive, &[address]), |_| {});
        b.effect(Op::MbarrierWait, &[address, int(0)]);
        effect_if(b, sound, Op::BarrierSync, &[int(0), int(64)]);
        b.split(32, |b| b.elected(Op::MbarrierArrive, &[address]), |_| {});
    });
}

/// A 64 x 8 WGMMA whose B is at the start of shared memory, and whose A is there too unless it is given.
fn wgmma(b: &mut Builder, accumulators: &[Operand], fragment: Option<Operand>) {
    let start = b.shared(0);
    let descriptor = b.descriptor(start, 0xc000_0010_0000_0000);
    let a = fragment.map_or(vec![descriptor], |word| vec![word; 4]);
    let mma = Wgmma { n: 8, a: F16, b: F16, a_transposed: false, b_transposed: false };
    b.assign(accumulators, Op::Wgmma(mma), &[&[int(0), descriptor], &a[..]].concat());
    b.effect(Op::WgmmaCommit, &[]);
}

fn fenced_accumulators(b: &mut Builder) -> [Operand; 4] {
    b.effect(Op::WgmmaFence, &[]);
    [(); 4].map(|()| b.fresh(B32))
}

#[test]
fn a_wgmma_owns_its_registers_until_its_wait() {
    for fragment_is_used in [false, true] {
        needs(&[RegisterInFlight], 128, |b, _, sound| {
            let word = b.value(B32, Op::Move, &[int(0)]);
            let (first, second) = (fenced_accumulators(b), fenced_accumulators(b));
            wgmma(b, &first, Some(word));
            wgmma(b, &first, Some(word));
            wgmma(b, &second, None);
            b.effect(Op::WgmmaWait(if sound { 1 } else { 2 }), &[]);
            b.assign(&[if fragment_is_used { word } else { first[3] }], Op::Move, &[int(0)]);
            b.effect(Op::WgmmaWait(0), &[]);
        });
    }
    expect(&[RegisterInFlight], 128, |b, _| {
        let (first, second) = (fenced_accumulators(b), fenced_accumulators(b));
        wgmma(b, &first, None);
        wgmma(b, &second, Some(first[0]));
    });
    needs(&[MissingWgmmaFence], 128, |b, _, sound| {
        let (accumulators, word) = (fenced_accumulators(b), b.value(B32, Op::Move, &[int(0)]));
        effect_if(b, sound, Op::WgmmaFence, &[]);
        wgmma(b, &accumulators, Some(word));
        b.effect(Op::WgmmaWait(0), &[]);
    });
}

#[test]
fn a_proxy_fence_may_be_on_either_side_of_the_barrier() {
    for (fence_at, kinds) in [(0, &[MissingProxyFence][..]), (1, &[]), (2, &[])] {
        expect(kinds, 128, |b, _| {
            let (address, accumulators) = (b.shared(0), fenced_accumulators(b));
            effect_if(b, fence_at == 0, Op::FenceAsyncProxy, &[]);
            b.first(1, |b| b.store(Shared, address, int(0)));
            effect_if(b, fence_at == 1, Op::FenceAsyncProxy, &[]);
            b.sync();
            effect_if(b, fence_at == 2, Op::FenceAsyncProxy, &[]);
            wgmma(b, &accumulators, None);
            b.effect(Op::WgmmaWait(0), &[]);
        });
    }
}

#[test]
fn a_warp_reads_its_own_rows_of_a_and_all_of_b() {
    needs(&[Race], 128, |b, _, sound| {
        // Rows 8 to 15 belong to the first warp, and B lies over rows 0 to 7.
        let (address, accumulators) = (b.shared(if sound { 256 } else { 0 }), fenced_accumulators(b));
        wgmma(b, &accumulators, None);
        b.effect(Op::WgmmaWait(0), &[]);
        b.first(1, |b| b.store(Shared, address, int(0)));
    });
}

#[test]
fn a_wgmma_reads_unwritten_memory_as_nan() {
    let words = run(128, 0, &|b, buffer| {
        let accumulators = fenced_accumulators(b);
        wgmma(b, &accumulators, None);
        b.effect(Op::WgmmaWait(0), &[]);
        b.first(1, |b| b.store(Global, buffer, accumulators[0]));
    });
    assert!(f32::from_bits(words.unwrap()[0] as u32).is_nan());
}

#[test]
fn register_budgets() {
    let budget = |b: &mut Builder, consumers, producer| {
        b.split(256, |b| b.effect(Op::GrowRegisters(consumers), &[]), |b| b.effect(Op::ShrinkRegisters(producer), &[]));
    };
    needs(&[RegisterBudget], 384, |b, _, sound| budget(b, 240, if sound { 24 } else { 32 }));
    expect(&[RegisterBudget], 384, |b, _| budget(b, 160, 40));
    expect(&[RegisterBudget], 384, |b, _| budget(b, 168, 176));
}

#[test]
fn a_block_must_outlive_remote_arrivals() {
    needs(&[EarlyExit], 32, |b, _, sound| {
        b.kernel.cluster = 2;
        let (address, rank) = (b.mbarrier(0, 1), b.special(Special::ClusterRank));
        let other = b.step(int(1), rank, u32::MAX);
        b.effect(Op::ClusterSync, &[]);
        b.elected(Op::MbarrierArriveRemote, &[address, other]);
        effect_if(b, sound, Op::MbarrierWait, &[address, int(0)]);
    });
}

#[test]
fn endless_loops_and_invalid_kernels() {
    expect(&[StepLimit], 32, |b, _| b.repeat(u32::MAX, |_, _| {}));
    expect(&[Invalid], 32, |b, _| b.effect(Op::BulkCommit, &[imm(0u32)]));
    expect(&[Invalid], 32, |b, _| b.kernel.params.push(ParamKind::B32));
}

#[test]
fn reports_name_the_source_lines() {
    let race = run(32, 0, &|b, _| {
        b.line = 11;
        start_load(b, 64);
        b.line = 12;
        let tile = b.shared(16);
        b.load(Shared, tile);
    });
    let deadlock = run(64, 0, &|b, _| {
        let address = b.mbarrier(8, 2);
        b.line = 21;
        b.split(32, |b| b.effect(Op::MbarrierWait, &[address, int(0)]), Builder::sync);
    });
    insta::assert_snapshot!(format!("{}\n\n{}", race.unwrap_err(), deadlock.unwrap_err()));
}
