//! The safe front of the operators. Their numerics are tested from Python; here each field must reach its operator.

use smalti::ops::*;
use smalti::{Buffer, Device, E4M3, ErrorKind, Result, Tensor, TensorMut, bf16};

use crate::{assert_fails, devices};

fn queue() -> Queue {
    Queue::new("interp".parse().unwrap())
}

fn of<'a>(values: &'a [f32], shape: &[usize]) -> Tensor<'a> {
    Tensor::from_slice(values, shape).unwrap()
}

fn to<'a>(values: &'a mut [f32], shape: &[usize]) -> TensorMut<'a> {
    TensorMut::from_slice(values, shape).unwrap()
}

#[track_caller]
fn assert_close(found: &[f32], wanted: &[f32]) {
    assert!(found.len() == wanted.len() && found.iter().zip(wanted).all(|(a, b)| (a - b).abs() < 1e-5), "{found:?}");
}

#[test]
fn a_view_is_accepted_exactly_if_it_lies_within_its_buffer() -> Result<()> {
    let buffer = Device::cpu().upload(&(0..24).collect::<Vec<i32>>())?;
    let (queue, mut seed) = (queue(), 1u64);
    let mut below = |bound: u64| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        ((seed >> 33) % bound) as usize
    };
    for _ in 0..60 {
        let (offset, shape, strides) = (below(25), [below(4), below(4)], [below(9), below(5)]);
        let at = |index: usize| (offset + index / shape[1] * strides[0] + index % shape[1] * strides[1]) as i32;
        let wanted: Vec<_> = (0..shape[0] * shape[1]).map(at).collect();
        let view = buffer.strided(offset, &shape, &strides);
        assert_eq!(view.is_ok(), wanted.iter().all(|&index| index < 24), "{offset} {shape:?} {strides:?}");
        if let Ok(view) = view {
            let mut found = vec![-1; wanted.len()];
            queue.copy(&view, &mut TensorMut::from_slice(&mut found, &shape)?)?;
            assert_eq!(found, wanted);
        }
    }
    let matrix = || buffer.view(&[4, 6]).unwrap();
    for outcome in [
        buffer.view(&[5, 5]),
        buffer.view(&[usize::MAX, usize::MAX, 0]),
        buffer.strided(0, &[2, 2], &[1 << 63, 1 << 63]),
        buffer.strided(0, &[1 << 40, 1 << 40], &[0, 0]),
        buffer.strided(0, &[1; 33], &[1; 33]),
        buffer.strided(0, &[1], &[]),
        matrix().narrow(1, 2..7),
        matrix().select(0, usize::MAX),
        matrix().transpose(0, 2),
    ] {
        assert_fails(outcome, ErrorKind::Argument, "");
    }
    let mut column = [0; 2];
    queue.copy(
        &matrix().transpose(0, 1)?.select(0, 5)?.narrow(0, 1..3)?,
        &mut TensorMut::from_slice(&mut column, &[2])?,
    )?;
    assert_eq!(column, [11, 17]);
    Ok(())
}

#[test]
fn matmul_runs_on_each_device_and_checks_its_output() -> Result<()> {
    for device in devices() {
        let (a, bias, mut out) =
            (device.upload(&[1f32, 2.0, 3.0, 4.0])?, device.upload(&[-6f32, 0.0])?, device.zeros::<f32>(4)?);
        let (queue, a, bias) = (Queue::new(device), a.view(&[2, 2])?, bias.view(&[2])?);
        let b = a.clone().transpose(0, 1)?;
        let mut product = Product::new(&a, &b);
        (product.bias, product.activation) = (Some(&bias), Some(Activation::Relu));
        queue.matmul(&product, &mut out.view_mut(&[2, 2])?)?;
        assert_fails(queue.matmul(&product, &mut out.view_mut(&[1, 4])?), ErrorKind::Argument, "shape");
        assert_fails(
            queue.matmul(&product, &mut out.strided_mut(0, &[2, 2], &[1, 1])?),
            ErrorKind::Argument,
            "overlap",
        );
        assert_eq!(out.to_vec()?, [0.0, 11.0, 5.0, 25.0], "on {device}");
    }
    Ok(())
}

#[test]
fn distances_norms_and_softmax_have_gradients() -> Result<()> {
    let (queue, x, ones) = (queue(), of(&[3.0, 4.0], &[1, 2]), of(&[1.0, 1.0], &[1, 2]));
    let (mut result, mut first, mut second) = ([0.0], [0.0; 2], [0.0; 2]);
    let mut distance = Distance::new(&x, &ones, 2.0);
    distance.eps = 1.0;
    queue.cdist(&distance, &mut to(&mut result, &[1, 1]))?;
    let (result, gradient) = (of(&result, &[1, 1]), of(&[5.0], &[1, 1]));
    queue.cdist_backward(
        &distance,
        &result,
        &gradient,
        Some(&mut to(&mut first, &[1, 2])),
        Some(&mut to(&mut second, &[1, 2])),
    )?;
    assert_close(&[first, second].concat(), &[3.0, 4.0, -3.0, -4.0]);

    let (weight, bias) = (of(&[2.0, 3.0], &[2]), of(&[10.0, 20.0], &[2]));
    let mut norm = Norm::layer(&x, 0.75);
    (norm.weight, norm.bias) = (Some(&weight), Some(&bias));
    queue.norm(&norm, &mut to(&mut first, &[1, 2]))?;
    queue.norm(&Norm::rms(&x, 12.5), &mut to(&mut second, &[1, 2]))?;
    assert_close(&[first, second].concat(), &[9.0, 21.5, 0.6, 0.8]);
    let mut third = [0.0; 2];
    let mut gradients = NormGradients::new(to(&mut first, &[1, 2]));
    (gradients.weight, gradients.bias) = (Some(to(&mut second, &[2])), Some(to(&mut third, &[2])));
    queue.norm_backward(&norm, &ones, &mut gradients)?;
    drop(gradients);
    assert_close(&[first, second, third].concat(), &[-0.375, 0.375, -0.5, 0.5, 1.0, 1.0]);

    queue.softmax(&ones, 1, &mut to(&mut first, &[1, 2]))?;
    queue.softmax_backward(&of(&first, &[1, 2]), &x, 1, &mut to(&mut second, &[1, 2]))?;
    assert_close(&[first, second].concat(), &[0.5, 0.5, -0.25, 0.25]);
    Ok(())
}

#[test]
fn attention_and_convolution_have_gradients() -> Result<()> {
    let (queue, shape) = (queue(), &[1, 2, 1]);
    let (query, key, value) = (of(&[0.0; 2], shape), of(&[0.0, 1.0], shape), of(&[2.0, 6.0], shape));
    let mut attention = Attention::new(&query, &key, &value);
    (attention.is_causal, attention.scale) = (true, Some(3.0));
    let [mut result, mut statistics, mut dq, mut dk, mut dv] = [[9.0; 2]; 5];
    queue.attention(&attention, &mut to(&mut result, shape), Some(&mut to(&mut statistics, &[1, 1, 2])))?;
    let mut gradients = AttentionGradients::new(to(&mut dq, shape), to(&mut dk, shape), to(&mut dv, shape));
    queue.attention_backward(
        &attention,
        &of(&result, shape),
        &of(&statistics, &[1, 1, 2]),
        &of(&[1.0; 2], shape),
        &mut gradients,
    )?;
    drop(gradients);
    assert_close(&[result, dq, dk, dv].concat(), &[2.0, 4.0, 0.0, 3.0, 0.0, 0.0, 1.5, 0.5]);

    let (image, filter) = (of(&[1.0, 2.0, 3.0], &[1, 1, 1, 3]), of(&[1.0, 10.0], &[1, 1, 1, 2]));
    let mut conv = Convolution::new(&image, &filter);
    (conv.stride, conv.padding) = ([1, 2], [[0, 0], [1, 0]]);
    let (shape, mut of_image, mut of_filter) = (conv.result_shape()?, [0.0; 3], [0.0; 2]);
    queue.conv2d(&conv, &mut to(&mut result, &shape))?;
    queue.conv2d_backward(
        &conv,
        &of(&[1.0; 2], &shape),
        Some(&mut to(&mut of_image, image.shape())),
        Some(&mut to(&mut of_filter, filter.shape())),
    )?;
    assert_close(&[&result[..], &of_image, &of_filter].concat(), &[10.0, 32.0, 10.0, 1.0, 10.0, 2.0, 4.0]);
    Ok(())
}

#[test]
fn grouped_gemms_leave_other_rows_and_accumulate() -> Result<()> {
    for device in devices() {
        let (queue, ones) = (Queue::new(device), device.upload(&[E4M3::from_f32(1.0); 2 * 8 * 128])?);
        let (of_a, of_b, counts) = (device.upload(&[1f32; 16])?, device.upload(&[1f32, 2.0])?, device.upload(&[1, 8])?);
        let (ones, of_a, of_b) = (ones.view(&[2, 8, 128])?, of_a.view(&[2, 8, 1])?, of_b.view(&[2, 1, 1])?);
        let (mut gemm, counts) = (Gemm::scaled(&ones, &of_a, &ones, &of_b), counts.view(&[2])?);
        (gemm.grouping, gemm.accumulate) = (Grouping::Masked { counts: &counts, expected: 4 }, true);
        let mut out: Buffer<bf16> = device.upload(&[bf16::from_f32(4.0); 128])?;
        queue.gemm(&gemm, &mut out.view_mut(&[2, 8, 8])?)?;
        let wanted = [vec![132.0; 8], vec![4.0; 56], vec![260.0; 64]].concat();
        assert_eq!(out.to_vec()?.into_iter().map(f32::from).collect::<Vec<_>>(), wanted, "on {device}");
    }
    Ok(())
}
