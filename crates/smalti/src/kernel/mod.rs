//! A kernel's source, and the code made of it so far.

pub(crate) mod bind;
pub(crate) mod memo;
pub(crate) mod token;

use std::io::{self, Write};
use std::path::Path;
use std::sync::{Arc, Once};
use std::{fmt, fs};

use smalti_front::{Argument as Declared, Parameter};
use smalti_runtime::{Stage, Target, Variant, catch_panics};

use self::bind::Bound;
use self::memo::Memo;
use self::token::{Token, next_argument};
use crate::{Argument, Config, Device, Error, ErrorKind, Grid, Result};

/// A `@jit` function, which is compiled for each device and each kind of arguments when it first meets them.
///
/// The module's text is read, not run. The kernel sees its imports, its other `@jit` functions and its constants.
/// The decorators `autotune` and `heuristics` have no effect. Any number of threads may launch one kernel.
///
/// ```
/// use smalti::{Config, Device, Kernel, args};
///
/// let source = "
/// import triton
/// import triton.language as tl
///
/// @triton.jit
/// def count(out, n, BLOCK: tl.constexpr):
///     i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
///     tl.store(out + i, i + 1, mask=i < n)
/// ";
/// let kernel = Kernel::from_source(source, "count")?
///     .with_signature("out=*u8, n=i32, BLOCK=4")?
///     .with_config(&Config::new().num_warps(1))?;
/// let mut out = [0u8; 6];
/// // SAFETY: the kernel writes the first five bytes of six.
/// unsafe { kernel.launch(Device::cpu(), 2, args![&mut out[..], 5])? };
/// assert_eq!(out, [1, 2, 3, 4, 5, 0]);
/// # Ok::<(), smalti::Error>(())
/// ```
pub struct Kernel {
    source: Arc<Source>,
    signature: Vec<(String, Declared)>,
    config: Config,
    /// The parameters that a launch gives, each with what the signature says of it.
    pub(crate) open: Vec<(Parameter, Option<Declared>)>,
    specializations: Memo<smalti_runtime::Kernel>,
}

#[derive(Debug)]
struct Source {
    file: String,
    text: String,
    name: String,
    parameters: Vec<Parameter>,
}

impl Kernel {
    /// The function `name` of a Python module's text.
    pub fn from_source(source: &str, name: &str) -> Result<Self> {
        Self::parse("<source>".into(), source.into(), name)
    }

    /// The function `name` of a Python file.
    pub fn from_file(path: impl AsRef<Path>, name: &str) -> Result<Self> {
        let file = path.as_ref().to_string_lossy().into_owned();
        let unread = |error| Error::new(ErrorKind::Compilation, format!("cannot read {file}: {error}"));
        let text = fs::read_to_string(path).map_err(unread)?;
        Self::parse(file, text, name)
    }

    fn parse(file: String, text: String, name: &str) -> Result<Self> {
        let parameters = catch_panics(|| smalti_front::parameters_of(&file, &text, name))??;
        Self::new(Arc::new(Source { file, text, name: name.into(), parameters }), Vec::new(), Config::new())
    }

    /// The same kernel with types or constants for some parameters: `x=*bf16:16, n=i32, eps=fp64, BLOCK=1024`.
    ///
    /// Launches leave the constants out. They check the other arguments against their types, and are not specialised
    /// on them. `:16` says that an integer or an address is a multiple of 16, which is checked too.
    pub fn with_signature(&self, signature: &str) -> Result<Self> {
        let added = smalti_front::parse_signature(signature).map_err(Error::argument)?;
        Self::new(self.source.clone(), [self.signature.clone(), added].concat(), self.config.clone())
    }

    /// The same kernel with these constants and options, and its own where `config` sets none.
    pub fn with_config(&self, config: &Config) -> Result<Self> {
        Self::new(self.source.clone(), self.signature.clone(), self.config.clone().overlaid_with(config))
    }

    fn new(source: Arc<Source>, signature: Vec<(String, Declared)>, config: Config) -> Result<Self> {
        let names: Vec<_> = signature.iter().map(|(name, _)| name).chain(config.constants.keys()).collect();
        for (position, &name) in names.iter().enumerate() {
            if !source.parameters.iter().any(|parameter| parameter.name == *name) {
                return Err(Error::argument(format!("`{}` has no parameter `{name}`", source.name)));
            } else if names[..position].contains(&name) {
                return Err(Error::argument(format!("`{name}` is given twice")));
            }
        }
        let open = source.parameters.iter().filter_map(|parameter| {
            let declared = signature.iter().find(|(name, _)| *name == parameter.name).map(|(_, declared)| declared);
            let is_fixed = matches!(declared, Some(Declared::Constant(_))) || config.get(&parameter.name).is_some();
            (!is_fixed).then(|| (parameter.clone(), declared.cloned()))
        });
        Ok(Self { open: open.collect(), source, signature, config, specializations: Memo::new() })
    }

    /// The function's name.
    pub fn name(&self) -> &str {
        &self.source.name
    }

    /// Runs a grid of programs, after compiling them if need be. On a GPU it returns once they are in the stream.
    ///
    /// The arguments are in the order of the parameters, without those that the signature or the configuration made
    /// constants. Those at the end that have defaults may be left out.
    ///
    /// # Safety
    /// With this grid and these arguments, the kernel touches only the buffers and slices that it is given, and memory
    /// whose addresses it finds in them and that is as valid. Until it has run, nothing else uses what it writes or
    /// writes what it reads; a buffer's own methods and later work in the same stream wait by themselves. It leaves
    /// only 0 or 1 in a slice of `bool`. The devices `interp` and `sim:sm_90` check the bounds.
    #[inline]
    pub unsafe fn launch(&self, device: Device, grid: impl Into<Grid>, arguments: &[Argument<'_>]) -> Result<()> {
        let mut bound = Bound::new(device, grid.into().sizes()?);
        let (_, variant) = self.prepare(device.target, arguments, &mut bound)?;
        // SAFETY: the variant is the launch's, whose arguments were checked, and the rest is the caller's promise.
        Ok(unsafe { variant.run(&bound, device.stream) }?)
    }

    /// Compiles what [`Kernel::launch`] would run, and runs nothing.
    pub fn compile(&self, device: Device, grid: impl Into<Grid>, arguments: &[Argument<'_>]) -> Result<Compiled> {
        let mut bound = Bound::new(device, grid.into().sizes()?);
        Ok(Compiled(self.prepare(device.target, arguments, &mut bound)?.1.clone()))
    }

    /// Fills `bound`, which is new, and finds its code.
    pub(crate) fn prepare(
        &self,
        target: Target,
        arguments: &[Argument],
        bound: &mut Bound,
    ) -> Result<(&smalti_runtime::Kernel, &Arc<Variant>)> {
        self.check_count(arguments.len())?;
        for ((parameter, declared), Argument(value)) in self.open.iter().zip(arguments) {
            let outcome = match declared {
                Some(declared) => bound.conform(declared, value),
                None => bound.specialize(parameter, value),
            };
            outcome.map_err(|why| self.wrong_argument(&parameter.name, &why))?;
        }
        let kernel = match self.specializations.get(&bound.tokens) {
            Some(kernel) => kernel,
            None => self.specializations.insert(&bound.tokens, self.specialize(target, &bound.tokens)?),
        };
        if let Some(pointer) = bound.pointers.iter().find(|it| it.is_read_only && kernel.writes(it.index)) {
            let why = "the kernel may write it, and it is a shared slice";
            return Err(self.wrong_argument(kernel.argument_name(pointer.index), why));
        }
        let variant = kernel.variant(bound)?;
        if let Some(reason) = variant.fallback() {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| drop(writeln!(io::stderr(), "smalti: {reason}")));
        }
        Ok((kernel, variant))
    }

    pub(crate) fn check_count(&self, given: usize) -> Result<()> {
        let may_be_left_out =
            |(parameter, declared): &(Parameter, Option<_>)| parameter.has_default && declared.is_none();
        if self.open.get(given..).is_some_and(|rest| rest.iter().all(may_be_left_out)) {
            return Ok(());
        }
        let names: Vec<_> = self.open.iter().map(|(parameter, _)| parameter.name.as_str()).collect();
        let (kernel, count, names) = (self.name(), names.len(), names.join(", "));
        Err(Error::argument(format!("`{kernel}` takes {count} arguments ({names}), and was given {given}")))
    }

    #[cold]
    pub(crate) fn wrong_argument(&self, name: &str, why: &str) -> Error {
        Error::argument(format!("argument `{name}` of `{}`: {why}", self.name()))
    }

    #[cold]
    fn specialize(&self, target: Target, tokens: &[Token]) -> Result<smalti_runtime::Kernel> {
        let (mut arguments, mut tokens) = (self.signature.clone(), tokens.iter());
        let constants = self.config.constants.iter();
        arguments.extend(constants.map(|(name, value)| (name.clone(), Declared::Constant(value.inner()))));
        let inferred = self.open.iter().filter(|(_, declared)| declared.is_none());
        arguments.extend(inferred.map_while(|(it, _)| Some((it.name.clone(), next_argument(&mut tokens)?))));
        let (Source { file, text, name, .. }, (front, back, driver)) = (&*self.source, self.config.options()?);
        let func = catch_panics(|| smalti_front::compile_module_with(file, text, name, &arguments, front))??;
        Ok(smalti_runtime::Kernel::new(func, target, back)?.with_driver_options(driver)?)
    }

    /// Text that differs between any two kernels that may compile differently.
    pub(crate) fn identity(&self) -> String {
        format!("{:?}", (&self.source.text, self.name(), &self.signature, &self.config))
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({} in {})", self.name(), self.source.file)
    }
}

/// What a kernel was compiled to for one kind of launch. Its texts are for people, and their form may change.
#[derive(Clone)]
pub struct Compiled(Arc<Variant>);

impl Compiled {
    /// Its text at a stage that it passed through: `"tile"`, and then `"thread"` and `"ptx"`, or `"c"`.
    pub fn listing(&self, stage: &str) -> Option<String> {
        let stages = [("tile", Stage::Tile), ("thread", Stage::Thread), ("ptx", Stage::Ptx), ("c", Stage::C)];
        self.0.listing(stages.into_iter().find(|(name, _)| *name == stage)?.1)
    }

    /// How the work is laid out on a GPU.
    pub fn schedule(&self) -> Option<String> {
        self.0.schedule()
    }

    /// The fast paths that it missed, with their lines and reasons.
    pub fn remarks(&self) -> Vec<String> {
        self.0.remarks()
    }

    /// The shared memory of one block, on a GPU or its simulator.
    pub fn shared_bytes(&self) -> Option<usize> {
        self.0.shared_bytes().map(|bytes| bytes as usize)
    }
}

impl fmt::Debug for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compiled").finish_non_exhaustive()
    }
}
