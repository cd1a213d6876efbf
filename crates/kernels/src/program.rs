//! Compiles an embedded tile program once for each kind of call, and launches it.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use smalti_front::{Argument, Constant};
use smalti_ir::launch::Launch;
use smalti_runtime::{Error, Kernel, Options, Stream, Target, Variant, catch_panics};

use crate::{DType, Result, Tensor};

static COMPILATIONS: AtomicUsize = AtomicUsize::new(0);

/// How many variants of the library's kernels this process has compiled.
pub fn compilations() -> usize {
    COMPILATIONS.load(Relaxed)
}

/// What the code may know about one argument.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Known {
    Absent,
    Constant(u64),
    Value { dtype: DType, divisor: u32 },
}

type Signature = SmallVec<[Known; 64]>;
type Kernels = FxHashMap<(Signature, Target, Options), Arc<Kernel>>;

pub struct Program {
    name: &'static str,
    source: &'static str,
    kernels: LazyLock<Mutex<Kernels>>,
}

/// The arguments of one launch, added in the order of the program's parameters.
#[derive(Default)]
pub struct Call {
    programs: u32,
    signature: Signature,
    values: SmallVec<[u64; 32]>,
    spans: SmallVec<[(usize, Range<u64>); 8]>,
}

impl Call {
    /// There is a program for each tile, up to `most_programs`.
    pub fn new(tiles: u64, most_programs: u64) -> Result<Self> {
        if tiles >= 1 << 30 {
            return Err(crate::Error::Value(format!("the output must have under 2**30 tiles, not {tiles}")));
        }
        Ok(Self { programs: tiles.min(most_programs) as u32, ..Self::default() })
    }

    pub fn constant(&mut self, value: impl Into<u64>) {
        self.signature.push(Known::Constant(value.into()));
    }

    fn value(&mut self, dtype: DType, value: u64, divisor: u64) {
        let divisor = if value.is_multiple_of(divisor) { divisor as u32 } else { 1 };
        self.signature.push(Known::Value { dtype, divisor });
        self.values.push(value);
    }

    /// A size that is known only at run time, but for whether `divisor` divides it.
    pub fn size(&mut self, value: u64, divisor: u64) {
        self.value(DType::INT32, value, divisor);
    }

    pub fn pointer(&mut self, tensor: Option<&Tensor>) {
        let Some(tensor) = tensor else { return self.signature.push(Known::Absent) };
        self.spans.push((self.values.len(), tensor.span()));
        self.value(tensor.element.pointer_to(), tensor.address, 16);
    }

    /// A pointer and its three strides. Those have 64 bits, and so have all offsets that are made of them.
    pub fn array(&mut self, tensor: Option<&Tensor>) {
        self.pointer(tensor);
        let Some(tensor) = tensor else { return self.signature.extend([Known::Absent; 3]) };
        for stride in tensor.steps() {
            match stride {
                0 | 1 => self.constant(stride),
                _ => self.value(DType::INT64, stride, 16 / tensor.element_bytes()),
            }
        }
    }
}

impl Launch for Call {
    fn grid(&self) -> [u32; 3] {
        [self.programs, 1, 1]
    }

    fn argument(&self, index: usize) -> u64 {
        self.values[index]
    }

    fn allocation(&self, index: usize) -> Option<Range<u64>> {
        self.spans.iter().find(|(at, _)| *at == index).map(|(_, span)| span.clone())
    }
}

impl Program {
    /// `name` is that of the kernel, and of its file.
    pub const fn new(name: &'static str, source: &'static str) -> Self {
        Self { name, source, kernels: LazyLock::new(Mutex::default) }
    }

    pub fn variant(&self, call: &Call, target: Target, options: Options) -> Result<Arc<Variant>> {
        let key = (call.signature.clone(), target, options);
        let known = self.kernels().get(&key).cloned();
        let kernel = match known {
            Some(kernel) => kernel,
            None => {
                let func = catch_panics(|| self.compile(&call.signature))??;
                let kernel = Arc::new(Kernel::new(func, target, key.2.clone())?);
                self.kernels().entry(key).or_insert(kernel).clone()
            }
        };
        if let Some(variant) = kernel.ready_variant(call) {
            return Ok(variant.clone());
        }
        COMPILATIONS.fetch_add(1, Relaxed);
        Ok(kernel.variant(call)?.clone())
    }

    /// # Safety
    /// The call's arrays and the stream are the target's, and the program stays within those arrays.
    pub unsafe fn launch(&self, call: &Call, target: Target, options: Options, stream: Stream) -> Result<()> {
        // SAFETY: the variant was chosen for this call, and the rest is the caller's promise.
        unsafe { self.variant(call, target, options)?.run(call, stream)? };
        Ok(())
    }

    fn kernels(&self) -> MutexGuard<'_, Kernels> {
        self.kernels.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn compile(&self, signature: &[Known]) -> Result<smalti_ir::Func, Error> {
        let argument = |known: &Known| match *known {
            Known::Absent => Argument::Constant(Constant::None),
            Known::Constant(value) => Argument::Constant(Constant::Int(value.into())),
            Known::Value { dtype, divisor } => Argument::Value { dtype, divisor },
        };
        let arguments: Vec<_> = self.parameters().zip(signature.iter().map(argument)).collect();
        smalti_front::compile_module(&format!("{}.py", self.name), self.source, self.name, &arguments)
            .map_err(|diagnostic| Error::Internal(diagnostic.to_string()))
    }

    /// The embedded programs have plain parameters, with no defaults.
    fn parameters(&self) -> impl Iterator<Item = String> {
        let after = self.source.split(&format!("def {}(", self.name)).nth(1).unwrap_or_default();
        let list = after.split(')').next().unwrap_or_default();
        list.split(',').map(|parameter| parameter.trim().trim_end_matches(": tl.constexpr").to_owned())
    }
}
