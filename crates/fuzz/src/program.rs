//! A kernel with its launch, and the memory that one run of it uses.

use std::fmt;

use smalti_ir::launch::PlainLaunch;
use smalti_ir::{Func, Scalar};

pub struct Program {
    pub seed: u64,
    pub func: Func,
    pub grid: [u32; 3],
    pub(crate) arguments: Vec<Argument>,
}

pub enum Argument {
    Scalar(u64),
    Array(Array),
}

pub struct Array {
    pub elem: Scalar,
    pub elements: Vec<u64>,
    /// How many elements past an aligned address it starts.
    pub misalignment: u32,
    /// How far a result may lie from the reference's. It is zero unless the kernel uses approximate operations.
    pub tolerance: f64,
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "// grid {:?}", self.grid)?;
        for ((param, argument), &value) in
            self.func.params.iter().zip(&self.arguments).zip(&self.func[self.func.body].params)
        {
            match argument {
                Argument::Scalar(bits) => write!(f, ", {} = {}", param.name, self.func.ty(value).elem.to_f64(*bits))?,
                Argument::Array(array) => write!(f, ", {} = {}[{}]", param.name, array.elem, array.elements.len())?,
            }
        }
        write!(f, "\n{:#}", self.func)
    }
}

/// Bytes that no kernel may touch lie this wide around each array.
const MARGIN: usize = 256;
const UNTOUCHED: u8 = 0xa5;

/// Fresh copies of a program's arrays.
pub struct Memory<'a> {
    program: &'a Program,
    /// By argument: the bytes, and where in them the array starts.
    buffers: Vec<(Vec<u8>, usize)>,
    pub launch: PlainLaunch,
}

impl<'a> Memory<'a> {
    pub fn new(program: &'a Program) -> Self {
        let mut launch = PlainLaunch { grid: program.grid, ..PlainLaunch::default() };
        let mut buffers = Vec::new();
        for argument in &program.arguments {
            let (bits, allocation, buffer) = match argument {
                Argument::Scalar(bits) => (*bits, None, Default::default()),
                Argument::Array(array) => {
                    let width = array.elem.bytes() as usize;
                    let length = array.elements.len() * width;
                    let mut bytes = vec![UNTOUCHED; length + 4 * MARGIN];
                    let start = bytes.as_ptr().align_offset(MARGIN) + MARGIN + array.misalignment as usize * width;
                    for (slot, element) in bytes[start..].chunks_exact_mut(width).zip(&array.elements) {
                        slot.copy_from_slice(&element.to_le_bytes()[..width]);
                    }
                    let address = bytes.as_mut_ptr() as u64 + start as u64;
                    (address, Some(address..address + length as u64), (bytes, start))
                }
            };
            launch.arguments.push(bits);
            launch.allocations.push(allocation);
            buffers.push(buffer);
        }
        Self { program, buffers, launch }
    }

    /// Describes the first array that differs from the reference's. The sign of a zero does not count, since it
    /// depends on the order of a sum.
    pub fn compare(&self, reference: &Self) -> Result<(), String> {
        for (index, argument) in self.program.arguments.iter().enumerate() {
            let Argument::Array(array) = argument else { continue };
            let (name, width) = (&self.program.func.params[index].name, array.elem.bytes() as usize);
            let [[before, found, after], [_, expected, _]] = [self, reference].map(|memory| {
                let (bytes, start) = &memory.buffers[index];
                let end = start + array.elements.len() * width;
                [&bytes[..*start], &bytes[*start..end], &bytes[end..]]
            });
            if before.iter().chain(after).any(|&byte| byte != UNTOUCHED) {
                return Err(format!("it wrote outside {name}"));
            }
            let value =
                |bytes: &[u8]| array.elem.to_f64(bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte)));
            let agree = |a, b| a == b || array.elem.is_float() && (value(a) - value(b)).abs() <= array.tolerance;
            let mut wrong =
                found.chunks(width).zip(expected.chunks(width)).enumerate().filter(|(_, (a, b))| !agree(*a, *b));
            if let Some((at, (found, expected))) = wrong.next() {
                let (found, expected, more) = (value(found), value(expected), wrong.count());
                return Err(format!("{name}[{at}] is {found}, not {expected}, and {more} more elements differ"));
            }
        }
        Ok(())
    }
}
