//! The encodings of TMA and WGMMA.

use smalti_num::Scalar::{self, *};
use smalti_simt::RegClass::B32;
use smalti_simt::Space::{Global, Shared};
use smalti_simt::Swizzle::{Bytes32, Bytes64, Bytes128};
use smalti_simt::sim::{Fault, FaultKind};
use smalti_simt::*;

use crate::build::{Builder, imm, int};
use crate::launch::{Device, encode, matrix_map, product, small, table};

/// The words of shared memory after one tensor load to `offset`.
fn load_tile(device: &mut Device, map: &TensorMap, origin: &[i32], offset: u32) -> Result<Vec<u64>, Fault> {
    let words = map.box_size.iter().take(map.rank).product::<u32>() * map.element_bytes / 4;
    let mut b = Builder::new(32, 8192, &[ParamKind::TensorMap, ParamKind::B64]);
    let (full, tile, handle, out) = (b.mbarrier(8184, 1), b.shared(offset), b.pointer(0), b.pointer(1));
    let origin: Vec<_> = origin.iter().map(|&at| int(at)).collect();
    b.elected(Op::MbarrierArriveExpect, &[full, imm(4 * words)]);
    b.elected(Op::TensorLoad, &[&[tile, full, handle], &origin[..]].concat());
    b.effect(Op::MbarrierWait, &[full, int(0)]);
    b.repeat(words, |b, word| {
        let (from, to) = (b.step(tile, word, 4), b.element(out, word, 4));
        let value = b.load(Shared, from);
        b.store(Global, to, value);
    });
    let out = device.upload(I32, (0..words).map(|_| 0));
    device.run(&b.kernel, [1; 3], &[Argument::TensorMap(map.clone()), Argument::Bits(out)])?;
    Ok(device.download(I32, out))
}

#[test]
fn swizzles_permute_chunks_by_their_address() {
    let cases = [
        (Bytes32, 2, 0, vec![0, 1, 2, 3, 4, 5, 6, 7, 9, 8, 11, 10, 13, 12, 15, 14, 16, 17]),
        (Bytes64, 4, 0, vec![0, 1, 2, 3, 4, 5, 6, 7, 9, 8, 11, 10, 13, 12, 15, 14, 18, 19, 16, 17]),
        (Bytes128, 8, 0, vec![0, 1, 2, 3, 4, 5, 6, 7, 9, 8, 11, 10, 13, 12, 15, 14, 18, 19, 16, 17, 22, 23, 20, 21]),
        (Bytes128, 8, 7 * 128, vec![7, 6, 5, 4, 3, 2, 1, 0, 8, 9, 10, 11, 12, 13, 14, 15]),
    ];
    for (swizzle, row_chunks, offset, expected) in cases {
        let (mut device, size) = (Device::default(), [4 * row_chunks, expected.len() as u32 / row_chunks]);
        let base = device.upload(I32, (0..4 * expected.len() as u64).map(|word| word / 4));
        let words = load_tile(&mut device, &matrix_map(base, I32, size, size, swizzle), &[0, 0], offset).unwrap();
        assert_eq!(words.into_iter().step_by(4).collect::<Vec<_>>(), expected, "{swizzle:?}");
    }
}

#[test]
fn a_load_fills_what_lies_outside_with_zeros() {
    let mut device = Device::default();
    let base = device.upload(I32, 1..=3 * 8);
    let mut map = matrix_map(base, I32, [8, 3], [16, 5], Swizzle::None);
    map.extents[0] = 6;
    let expected = table(5, 16, |row, column| match (row, column) {
        (1..4, 4..10) => u64::from(8 * (row - 1) + column - 3),
        _ => 0,
    });
    assert_eq!(load_tile(&mut device, &map, &[-4, -1], 0).unwrap(), expected);
}

#[test]
fn outer_axes_reach_any_address() {
    let mut device = Device::default();
    let data = device.upload(I32, 0..8);
    for base in [data - 160, data + 160, 0] {
        let mut map = matrix_map(base, I32, [4, 2], [4, 2], Swizzle::None);
        (map.rank, map.box_size) = (4, [4, 2, 1, 1, 0]);
        map.extents[2..4].fill(1 << 30);
        map.strides[2..4].copy_from_slice(&[16, 1 << 34]);
        let distance = data.wrapping_sub(base);
        let origin = [0, 0, (distance >> 4) as i32 & 0x3fff_ffff, (distance >> 34) as i32];
        assert_eq!(load_tile(&mut device, &map, &origin, 0).unwrap(), [0, 1, 2, 3, 4, 5, 6, 7]);
    }
}

#[test]
fn bad_maps_and_coordinates_are_refused() {
    let mut device = Device::default();
    let good = matrix_map(device.upload(I32, 0..64), I32, [16, 4], [8, 2], Swizzle::None);
    let edits: [fn(&mut TensorMap); 10] = [
        |map| map.base += 8,
        |map| map.rank = 6,
        |map| map.extents[1] = 0,
        |map| map.extents[1] = (1 << 32) + 1,
        |map| map.strides[1] = 24,
        |map| map.strides[1] = 1 << 40,
        |map| map.box_size[0] = 6,
        |map| map.box_size[1] = 257,
        |map| (map.box_size[0], map.swizzle) = (16, Bytes32),
        |map| map.swizzle = Bytes64,
    ];
    let mut fault =
        |map: &TensorMap, origin: &[i32], offset| load_tile(&mut device, map, origin, offset).unwrap_err().kind();
    for edit in edits {
        let mut map = good.clone();
        edit(&mut map);
        assert_eq!(fault(&map, &[0, 0], 0), FaultKind::Invalid, "{map:?}");
    }
    assert_eq!(fault(&good, &[0], 0), FaultKind::Invalid);
    assert_eq!(fault(&good, &[2, 0], 0), FaultKind::Misaligned);
    assert_eq!(fault(&good, &[0, 0], 64), FaultKind::Misaligned);
    assert_eq!(fault(&good, &[0, 0], 8192), FaultKind::OutOfBounds);
    assert_eq!(fault(&TensorMap { extents: [16, 5, 0, 0, 0], ..good }, &[0, 3], 0), FaultKind::OutOfBounds);
}

#[test]
fn a_store_is_clipped_to_whole_chunks() {
    let store = |columns, origin: [i32; 2]| {
        let mut b = Builder::new(32, 128, &[ParamKind::TensorMap]);
        let (tile, lane, handle) = (b.shared(0), b.special(Special::ThreadId), b.pointer(0));
        let address = b.step(tile, lane, 4);
        b.store(Shared, address, lane);
        b.effect(Op::FenceAsyncProxy, &[]);
        b.elected(Op::TensorStore, &[tile, handle, int(origin[0]), int(origin[1])]);
        b.effect(Op::BulkCommit, &[]);
        b.effect(Op::BulkWait { pending: 0, reads_only: true }, &[]);
        let mut device = Device::default();
        let out = device.upload(I32, [99; 48]);
        let map = TensorMap { extents: [columns, 3, 0, 0, 0], ..matrix_map(out, I32, [12, 4], [8, 4], Swizzle::None) };
        device.run(&b.kernel, [1; 3], &[Argument::TensorMap(map)]).map_err(|fault| fault.kind())?;
        Ok(device.download(I32, out))
    };
    let expected = table(4, 12, |row, column| match (row, column) {
        (1..3, 4..8) => u64::from(8 * (row - 1) + column - 4),
        _ => 99,
    });
    assert_eq!(store(8, [4, 1]), Ok(expected));
    assert_eq!(store(7, [4, 1]), Err(FaultKind::OutOfBounds));
    assert_eq!(store(8, [0, -1]), Err(FaultKind::Invalid));
}

/// How an operand gets to its WGMMAs.
#[derive(Clone, Copy, Debug)]
enum Route {
    /// By TMA, in boxes one swizzle row wide and as tall as the matrix, which lie one after another.
    Shared {
        swizzle: Swizzle,
        transposed: bool,
        descriptor: u64,
        step: u64,
    },
    Registers,
}

const fn k_major(swizzle: Swizzle, descriptor: u64, step: u64) -> Route {
    Route::Shared { swizzle, transposed: false, descriptor, step }
}

const fn mn_major(swizzle: Swizzle, descriptor: u64, step: u64) -> Route {
    Route::Shared { swizzle, transposed: true, descriptor, step }
}

const K_128: Route = k_major(Bytes128, 0x4000_0040_0000_0000, 2);

/// Checks a 64 x `n` product of `steps` WGMMAs, whose operands' bits are ORed with `noise`.
fn check_product(types: [Scalar; 2], n: u32, steps: u32, routes: [Route; 2], noise: u64) {
    let (mut device, bytes) = (Device::default(), types[0].bytes());
    let (depth, result) = (steps * 32 / bytes, if types[0] == I8 { I32 } else { F32 });
    let mut b = Builder::new(128, 1 << 16, &[]);
    let (thread, mut arguments) = (b.special(Special::ThreadId), Vec::new());
    let operands = [0, 1].map(|matrix| {
        let (ty, lines) = (types[matrix as usize], [64, n][matrix as usize]);
        let element = |line, k| encode(ty, small(matrix, line, k)) | noise;
        let Route::Shared { swizzle, transposed, descriptor, step } = routes[matrix as usize] else {
            // CUTLASS's layout of A: thread (4, 8, 4) and value (T, 2, 2) to column, row, row; column, row, column.
            let per_word = 4 / bytes;
            let fragments = table(128, steps * 4 * per_word, |thread, value| {
                let (word, within) = (value / per_word, value % per_word);
                element(
                    thread / 4 % 8 + thread / 32 * 16 + word % 2 * 8,
                    (thread % 4 + word / 2 * 4) * per_word + within,
                )
            });
            let mine = b.element(imm(device.upload(ty, fragments)), thread, 16 * steps);
            return table(steps, 4, |step, word| 4 * step + word)
                .into_iter()
                .map(|word| {
                    let address = b.element(mine, imm(word), 4);
                    b.load(Global, address)
                })
                .collect();
        };
        let ([columns, rows], data) = match transposed {
            false => ([depth, lines], table(lines, depth, element)),
            true => ([lines, depth], table(depth, lines, |k, line| element(line, k))),
        };
        let width = (swizzle.mask() + 16) / bytes;
        b.kernel.params.push(ParamKind::TensorMap);
        let (handle, full) = (b.pointer(arguments.len() as u32), b.mbarrier(0xff00 + 8 * matrix, 1));
        arguments.push(Argument::TensorMap(matrix_map(
            device.upload(ty, data),
            ty,
            [columns, rows],
            [width, rows],
            swizzle,
        )));
        b.first(1, |b| {
            b.effect(Op::MbarrierArriveExpect, &[full, imm(columns * rows * bytes)]);
            for column in (0..columns).step_by(width as usize) {
                let to = b.shared(8192 * matrix + column * rows * bytes);
                b.effect(Op::TensorLoad, &[to, full, handle, imm(column), int(0)]);
            }
        });
        b.effect(Op::MbarrierWait, &[full, int(0)]);
        let start = b.shared(8192 * matrix);
        (0..steps).map(|index| b.descriptor(start, descriptor + step * u64::from(index))).collect::<Vec<_>>()
    });

    let [a_transposed, b_transposed] = routes.map(|route| matches!(route, Route::Shared { transposed: true, .. }));
    let mma = Wgmma { n, a: types[0], b: types[1], a_transposed, b_transposed };
    let accumulators: Vec<_> = (0..n / 2).map(|_| b.fresh(B32)).collect();
    b.effect(Op::WgmmaFence, &[]);
    for (step, a) in operands[0].chunks(operands[0].len() / steps as usize).enumerate() {
        b.assign(&accumulators, Op::Wgmma(mma), &[&[imm(step > 0), operands[1][step]], a].concat());
    }
    b.effect(Op::WgmmaCommit, &[]);
    b.effect(Op::WgmmaWait(0), &[]);
    let out = device.upload(result, vec![0; 64 * n as usize]);
    for (word, &accumulator) in (0..).zip(&accumulators) {
        let address = b.element(imm(out + 4 * word), thread, 2 * n);
        b.store(Global, address, accumulator);
    }
    device.run(&b.kernel, [1; 3], &arguments).unwrap_or_else(|fault| panic!("{fault}"));

    // CUTLASS's layout of C, over a column-major tile: ((4, 8, 4), (2, 2, n / 8)) : ((128, 1, 16), (64, 8, 512)).
    let expected = table(128, n / 2, |thread, word| {
        let at =
            thread % 4 * 128 + thread / 4 % 8 + thread / 32 * 16 + word % 2 * 64 + word / 2 % 2 * 8 + word / 4 * 512;
        encode(result, product(at % 64, at / 64, depth))
    });
    assert!(device.download(result, out) == expected, "{mma:?} by {routes:x?}");
}

/// The tensor maps, descriptors and steps here are those that Triton 3.6 prints for these products.
#[test]
fn descriptors_as_triton_prints_them() {
    let a_transposed = mn_major(Bytes128, 0x4000_0040_0000_0000, 0x80);
    let cases = [
        (128, 4, [K_128; 2]),
        (16, 2, [k_major(Bytes64, 0x8000_0020_0000_0000, 2); 2]),
        (16, 1, [k_major(Bytes32, 0xc000_0010_0000_0000, 0); 2]),
        (128, 2, [a_transposed, mn_major(Bytes128, 0x4000_0040_0100_0000, 0x80)]),
        (32, 2, [a_transposed, mn_major(Bytes64, 0x8000_0020_0000_0000, 0x40)]),
        (16, 2, [a_transposed, mn_major(Bytes32, 0xc000_0010_0000_0000, 0x20)]),
    ];
    cases.into_iter().for_each(|(n, steps, routes)| check_product([F16; 2], n, steps, routes, 0));
}

/// These follow from the canonical layouts of the PTX manual.
#[test]
fn descriptors_without_a_swizzle_or_with_several_columns() {
    let fields = |mode: u64, stride: u64, leading: u64| mode << 62 | (stride / 16) << 32 | (leading / 16) << 16;
    let k_plain = k_major(Swizzle::None, fields(0, 128, 1024), 128);
    for b in [
        k_plain,
        mn_major(Swizzle::None, fields(0, 512, 128), 16),
        mn_major(Bytes32, fields(3, 256, 1024), 32),
        mn_major(Bytes64, fields(2, 512, 2048), 64),
    ] {
        check_product([BF16; 2], 64, 2, [k_plain, b], 0);
    }
}

#[test]
fn every_type_from_shared_memory_and_from_registers() {
    for types in [[F16; 2], [BF16; 2], [F32; 2], [I8; 2], [F8E4M3, F8E5M2], [F8E5M2, F8E4M3]] {
        check_product(types, 24, 4, [K_128; 2], 0);
        check_product(types, 24, 4, [Route::Registers, K_128], 0);
    }
}

#[test]
fn tf32_drops_the_low_bits() {
    check_product([F32; 2], 8, 4, [Route::Registers, K_128], 0x1fff);
}
