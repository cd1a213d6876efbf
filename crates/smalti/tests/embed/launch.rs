//! Kernels and buffers from Rust.

use smalti::{Argument, Buffer, Config, DType, Device, ErrorKind, Kernel, Padding, Result, args};

use crate::{assert_fails, devices, kernel};

fn interpreter() -> Device {
    "interp".parse().unwrap()
}

/// The interpreter checks every access, so any launch on it is safe.
fn interpret(kernel: &Kernel, programs: usize, arguments: &[Argument]) -> Result<()> {
    // SAFETY: as said, and each test has its buffers to itself.
    unsafe { kernel.launch(interpreter(), programs, arguments) }
}

#[test]
fn a_masked_add_is_right_at_any_length_and_offset() -> Result<()> {
    let add = kernel("add");
    for device in devices() {
        let x = device.upload(&(0..1001).map(|i| i as f32).collect::<Vec<_>>())?;
        let y = device.upload(&[1f32; 1001])?;
        for (n, offset) in [(0, 0), (1, 0), (1000, 0), (1000, 1)] {
            let out = device.zeros::<f32>(1002)?;
            let [x, y, view] = [&x, &y, &out].map(|buffer| buffer.strided(offset, &[n], &[1]).unwrap());
            // SAFETY: each view has `n` elements.
            unsafe { add.launch(device, n.div_ceil(128), args![&x, &y, &view, n])? };
            let wanted = (0..1002).map(|i| if (offset..offset + n).contains(&i) { i as f32 + 1.0 } else { 0.0 });
            assert_eq!(out.to_vec()?, wanted.collect::<Vec<_>>(), "{n} at {offset} on {device}");
        }
    }
    Ok(())
}

#[test]
fn arguments_mean_what_they_would_from_python() -> Result<()> {
    let (kinds, mut out) = (kernel("kinds"), [0f64; 7]);
    let pair = [Argument::from(&[3i8][..]), 0.5.into()];
    for (inferred, product) in [(4i64, 0.0), (1 << 32, 2f64.powi(62))] {
        let (pair, absent) = (Argument::tuple(&pair), None::<i32>);
        interpret(&kinds, 1, args![&mut out[..], inferred, 1, 4, 0.1, pair, absent, "bits", DType::BF16])?;
        assert_eq!(out, [product, 1.0, 2f64.powi(32), 0.1, 1.5, 1.0, 16.0]);
    }
    Ok(())
}

#[test]
fn a_descriptor_pads_its_tensor() -> Result<()> {
    let x = interpreter().upload(&(0..24).map(|i| i as f32).collect::<Vec<_>>())?;
    let (x, open) = (x.view(&[3, 8])?.narrow(1, 0..6)?, kernel("corner"));
    let declared = open.with_signature("tiles=tensordesc<fp32[2,4]>")?;
    for corner in [&open, &declared] {
        let mut out = [9f32; 8];
        interpret(corner, 1, args![Argument::descriptor(&x, &[2, 4], Padding::Zero), &mut out[..]])?;
        assert_eq!(out, [20.0, 21.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
    }
    let other_block = interpret(&declared, 1, args![Argument::descriptor(&x, &[4, 4], Padding::Zero), &x]);
    assert_fails(other_block, ErrorKind::Argument, "not the tensor descriptor");
    Ok(())
}

#[test]
fn wrong_launches_are_refused_by_name() -> Result<()> {
    let (add, x) = (kernel("add"), interpreter().zeros::<f32>(8)?);
    let declared = add.with_signature("x=*fp32:16, y=*fp16, n=u8")?;
    let (shifted, halves) = (x.strided(1, &[4], &[1])?, interpreter().zeros::<smalti::f16>(8)?);
    for (outcome, words) in [
        (interpret(&add, 1, args![&x, &x, &x]), "takes 5 arguments (x, y, out, n, BLOCK), and was given 3"),
        (interpret(&add, 1, args![&x, &x, &x, 8, 8, 8]), "was given 6"),
        (interpret(&add, 1, args![&x, &x, &x, 8, &x]), "`BLOCK` of `add`: an array cannot be a constant"),
        (interpret(&add, 1, args![&x, &x, &[0f32; 8][..], 8]), "`out` of `add`: the kernel may write it"),
        (interpret(&add, 1 << 31, args![&x, &x, &x, 8]), "below 2**31"),
        (interpret(&declared, 1, args![&shifted, &halves, &x, 4]), "multiple of 16, and it is not"),
        (interpret(&declared, 1, args![&x, &x, &x, 4]), "pointer<fp16>, and was given an array of fp32"),
        (interpret(&declared, 1, args![&x, &halves, &x, -1]), "uint8, and was given -1"),
        (interpret(&add.with_config(&Config::new().num_warps(3))?, 1, args![&x, &x, &x, 8]), "num_warps"),
        (add.with_signature("m=i32").map(drop), "no parameter `m`"),
        (declared.with_config(&Config::new().constant("n", 1)).map(drop), "`n` is given twice"),
        ("tpu".parse::<Device>().map(drop), "unknown target"),
    ] {
        assert_fails(outcome, ErrorKind::Argument, words);
    }
    assert_fails(interpret(&add, 1, args![&x, &x, &x, 9]), ErrorKind::Fault, "kernels.py:9");
    let error = interpret(&add, 1, args![&x, "text", &x, 8]).unwrap_err();
    assert_eq!((error.kind(), error.location()), (ErrorKind::Compilation, Some((crate::KERNELS, 9))));
    assert_fails(Kernel::from_source("def f(:", "f"), ErrorKind::Compilation, "invalid syntax");
    Ok(())
}

#[test]
fn a_buffer_may_be_the_callers_and_checks_its_bounds() -> Result<()> {
    let mut own = vec![1u16, 2, 3, 4];
    // SAFETY: the vector is left alone until the buffer is dropped.
    let mut buffer = unsafe { Buffer::from_raw(Device::cpu(), own.as_mut_ptr(), own.len()) }?;
    buffer.write(2, &[7, 8])?;
    assert_fails(buffer.write(3, &[0, 0]), ErrorKind::Argument, "do not fit");
    assert_fails(buffer.read(usize::MAX, &mut [0]), ErrorKind::Argument, "do not fit");
    // SAFETY: it is refused.
    let unaligned = unsafe { Buffer::from_raw(Device::cpu(), buffer.as_raw().wrapping_byte_add(1), 1) };
    assert_fails(unaligned, ErrorKind::Argument, "cannot lie at");
    drop(buffer);
    assert_eq!(own, [1, 2, 7, 8]);
    assert_fails(Device::cpu().zeros::<f64>(usize::MAX / 4), ErrorKind::Device, "cannot allocate");
    Ok(())
}

#[test]
fn threads_share_a_kernel() -> Result<()> {
    fn is_shared<T: Send + Sync>() {}
    fn is_sent<T: Send>() {}
    is_shared::<(smalti::Autotuner, smalti::Compiled, smalti::Error, smalti::TensorMut, Device, Config)>();
    is_sent::<smalti::ops::Queue>();

    let (add, x) = (kernel("add"), interpreter().upload(&[2i32; 40])?);
    std::thread::scope(|scope| {
        for n in [1, 16, 17, 32, 40, 40] {
            let (add, x) = (&add, &x);
            scope.spawn(move || {
                let mut out = vec![0; n];
                interpret(add, 1, args![x, x, &mut out[..], n]).unwrap();
                assert_eq!(out, vec![4; n]);
            });
        }
    });
    let compiled = add.compile("sim:sm_90".parse()?, 1, args![&x, &x, &x, 40])?;
    assert!(compiled.listing("ptx").unwrap().contains(".entry add(") && compiled.listing("c").is_none());
    Ok(())
}
