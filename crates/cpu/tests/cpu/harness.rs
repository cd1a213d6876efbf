//! Builds and runs kernels. Every array ends at a page that cannot be touched.

use std::process::Command;

use smalti_cpu::{Compiled, ENTRY_SYMBOL, Entry, Options, Vectors};
use smalti_ir::launch::PlainLaunch;
use smalti_ir::{Func, Scalar};

/// A multiple of every machine's page size.
const PAGE: usize = 1 << 16;

#[derive(Clone)]
pub enum Argument {
    Scalar(u64),
    Array(Scalar, Vec<u64>),
    /// The address of an earlier array, plus some bytes.
    Inside(usize, u64),
}

pub fn array(elem: Scalar, length: u32, value: impl FnMut(u32) -> f64) -> Argument {
    Argument::Array(elem, (0..length).map(value).map(|value| elem.from_f64(value)).collect())
}

pub fn int(value: impl Into<i64>) -> Argument {
    Argument::Scalar(value.into() as u32 as u64)
}

pub struct Memory {
    pub launch: PlainLaunch,
    arrays: Vec<(Scalar, *mut u8, usize)>,
    mappings: Vec<(*mut libc::c_void, usize)>,
}

impl Memory {
    pub fn new(grid: [u32; 3], arguments: &[Argument]) -> Self {
        let mut memory = Self { launch: PlainLaunch { grid, ..Default::default() }, arrays: vec![], mappings: vec![] };
        for argument in arguments {
            let (bits, allocation) = match *argument {
                Argument::Scalar(bits) => (bits, None),
                Argument::Array(elem, ref values) => {
                    let bytes =
                        values.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(elem.bytes() as usize));
                    let bytes: Vec<_> = bytes.collect();
                    let start = memory.map(&bytes);
                    memory.arrays.push((elem, start, bytes.len()));
                    (start as u64, Some(start as u64..start as u64 + bytes.len() as u64))
                }
                Argument::Inside(of, by) => (memory.launch.arguments[of] + by, memory.launch.allocations[of].clone()),
            };
            memory.launch.arguments.push(bits);
            memory.launch.allocations.push(allocation);
        }
        memory
    }

    fn map(&mut self, bytes: &[u8]) -> *mut u8 {
        let (size, private) = (bytes.len().next_multiple_of(PAGE), libc::MAP_PRIVATE | libc::MAP_ANON);
        // SAFETY: it makes a new mapping, and writes to the part that it has made writable.
        unsafe {
            let mapping = libc::mmap(std::ptr::null_mut(), size + 2 * PAGE, libc::PROT_NONE, private, -1, 0);
            assert_eq!(libc::mprotect(mapping.add(PAGE), size, libc::PROT_READ | libc::PROT_WRITE), 0);
            self.mappings.push((mapping, size + 2 * PAGE));
            let start = mapping.cast::<u8>().add(PAGE + size - bytes.len());
            start.copy_from(bytes.as_ptr(), bytes.len());
            start
        }
    }

    pub fn contents(&self) -> Vec<(Scalar, Vec<u64>)> {
        let read = |&(elem, start, length): &(Scalar, *mut u8, usize)| {
            // SAFETY: `map` made these bytes, and no kernel is running.
            let bytes = unsafe { std::slice::from_raw_parts(start, length) };
            let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
            (elem, bytes.chunks(elem.bytes() as usize).map(number).collect())
        };
        self.arrays.iter().map(read).collect()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        for &(mapping, size) in &self.mappings {
            // SAFETY: the mapping is this value's own.
            unsafe { libc::munmap(mapping, size) };
        }
    }
}

pub struct Built {
    pub compiled: Compiled,
    entry: Entry,
    _library: libloading::Library,
}

impl Built {
    pub fn new(func: &Func, options: &Options, sample: &Memory) -> Self {
        smalti_ir::verify(func).unwrap_or_else(|error| panic!("{error}\n{func}"));
        let compiled = smalti_cpu::compile(func, options, &sample.launch).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let (source, library) = (folder.path().join("kernel.c"), folder.path().join("kernel.so"));
        std::fs::write(&source, &compiled.source).unwrap();
        let mut cc = Command::new(std::env::var("CC").unwrap_or("cc".to_owned()));
        let output = cc.arg(&source).arg("-o").arg(&library).args(options.compiler_flags()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        // SAFETY: the library has no initialisers, and exports an `Entry` under that name.
        unsafe {
            let library = libloading::Library::new(&library).unwrap();
            Self { compiled, entry: *library.get(ENTRY_SYMBOL.as_bytes()).unwrap(), _library: library }
        }
    }

    pub fn run(&self, memory: &Memory) {
        assert!(self.compiled.assumptions.admit(&memory.launch));
        // SAFETY: the tests' kernels stay inside their arrays, and the assumptions hold.
        unsafe { smalti_cpu::run(self.entry, &self.compiled, &memory.launch) }.unwrap();
    }
}

pub fn machines() -> Vec<Options> {
    let all = [Vectors::Avx512, Vectors::Avx2, Vectors::Portable].into_iter();
    all.filter(|vectors| vectors.are_available()).map(|vectors| Options { vectors, fuse_multiply_add: true }).collect()
}

/// Asserts that each machine leaves in memory what the interpreter does, for each list of arguments.
/// Floats may differ by `tolerance` times their size plus one; all NaNs are equal.
pub fn check_on(machines: &[Options], func: &Func, grid: [u32; 3], launches: &[Vec<Argument>], tolerance: f64) {
    let interpreted = |arguments: &Vec<Argument>| {
        let memory = Memory::new(grid, arguments);
        // SAFETY: every pointer comes with its allocation.
        unsafe { smalti_ir::interpret(func, &memory.launch) }.unwrap_or_else(|error| panic!("{error}\n{func}"));
        memory.contents()
    };
    let wanted: Vec<_> = launches.iter().map(interpreted).collect();
    for options in machines {
        let built = Built::new(func, options, &Memory::new(grid, &launches[0]));
        for (launch, (arguments, wanted)) in launches.iter().zip(&wanted).enumerate() {
            let memory = Memory::new(grid, arguments);
            built.run(&memory);
            for (array, ((elem, got), (_, want))) in memory.contents().iter().zip(wanted).enumerate() {
                if let Some(at) = (0..got.len()).find(|&at| !agree(*elem, got[at], want[at], tolerance)) {
                    let (got, want) = (got[at], want[at]);
                    panic!("{func}\n{options:?}, launch {launch}, array {array}[{at}]: {got:#x}, not {want:#x}");
                }
            }
        }
    }
}

pub fn check(func: &Func, grid: [u32; 3], launches: &[Vec<Argument>], tolerance: f64) {
    check_on(&machines(), func, grid, launches, tolerance);
}

fn agree(elem: Scalar, got: u64, want: u64, tolerance: f64) -> bool {
    let (x, y) = (elem.to_f64(got), elem.to_f64(want));
    got == want || elem.is_float() && (x.is_nan() && y.is_nan() || (x - y).abs() < tolerance * (1.0 + y.abs()))
}
