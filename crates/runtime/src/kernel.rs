//! A kernel for one target, and the choice of its variant for a launch.

mod huge;

use std::sync::Arc;
use std::time::{Duration, Instant};

use smalti_ir::launch::Launch;
use smalti_ir::{Func, Scalar};

use self::huge::Huge;
use crate::staging::Staged;
use crate::writes::written_arguments;
use crate::{DriverOptions, Error, Options, Result, Stream, Target, Variant, catch_panics};

const MOST_WARPS: u32 = 32;

/// Optimised tile IR, and the machine code made of it so far. Any number of threads may launch it.
pub struct Kernel {
    func: Arc<Func>,
    target: Target,
    options: Options,
    driver: DriverOptions,
    written: Vec<bool>,
    optimizing: Duration,
    variants: Variants,
    huge: Option<Huge>,
}

/// Takes no lock, because asking a launch for its allocations may run anyone's code.
type Variants = boxcar::Vec<Arc<Variant>>;

impl Kernel {
    /// Checks and optimises `func`. Machine code is made for each kind of launch when the first arrives.
    pub fn new(func: Func, target: Target, options: Options) -> Result<Self> {
        Self::prepare(func, target, options, matches!(target, Target::Cuda(_)) && !target.is_amd())
    }

    /// A kernel whose listings on a simulator are those of the card. It keeps its inline PTX, which only a card runs.
    pub fn for_listing(func: Func, target: Target, options: Options) -> Result<Self> {
        Self::prepare(func, target, options, !target.is_amd())
    }

    fn prepare(mut func: Func, target: Target, options: Options, keeps_assembly: bool) -> Result<Self> {
        if !options.warps.is_power_of_two() || options.warps > MOST_WARPS {
            let warps = options.warps;
            return Err(Error::Setting(format!("num_warps must be a power of two up to {MOST_WARPS}, not {warps}")));
        }
        catch_panics(|| {
            let began = Instant::now();
            smalti_ir::verify(&func).map_err(|error| Error::Internal(format!("invalid tile IR: {error}")))?;
            if !keeps_assembly {
                smalti_assembly::expand(&mut func)?;
            }
            let (huge, func) = (Huge::of(&func), optimized(func, target)?);
            let (written, driver, variants) = (written_arguments(&func), DriverOptions::default(), Variants::new());
            Ok(Self { func, target, options, driver, written, optimizing: began.elapsed(), variants, huge })
        })?
    }

    pub fn with_driver_options(self, driver: DriverOptions) -> Result<Self> {
        match driver.max_registers {
            Some(count @ (0 | 256..)) => Err(Error::Setting(format!("maxnreg must be from 1 to 255, not {count}"))),
            _ => Ok(Self { driver, variants: Variants::new(), huge: self.huge.map(Huge::without_variants), ..self }),
        }
    }

    pub fn func(&self) -> &Func {
        &self.func
    }

    pub fn target(&self) -> Target {
        self.target
    }

    /// Whether the kernel may write through this run-time argument.
    pub fn writes(&self, argument: usize) -> bool {
        self.written[argument]
    }

    pub fn argument_name(&self, argument: usize) -> &str {
        &self.func.params[argument].name
    }

    pub(crate) fn argument_count(&self) -> usize {
        self.func.params.len()
    }

    pub(crate) fn pointer_arguments(&self) -> impl Iterator<Item = usize> {
        pointer_arguments(&self.func)
    }

    /// The variant for `launch`, if it has been compiled.
    #[inline]
    pub fn ready_variant(&self, launch: &dyn Launch) -> Option<&Arc<Variant>> {
        let variants = self.huge_for(launch).map_or(&self.variants, |huge| &huge.variants);
        variants.iter().map(|(_, variant)| variant).find(|variant| variant.admits(launch))
    }

    fn huge_for(&self, launch: &dyn Launch) -> Option<&Huge> {
        let may_widen = || crate::observer().is_none_or(|observer| !observer.wants_indices_as_written());
        self.huge.as_ref().filter(|huge| huge.is_needed(launch) && may_widen())
    }

    /// The variant for `launch`, compiled now if need be.
    pub fn variant(&self, launch: &dyn Launch) -> Result<&Arc<Variant>> {
        if let Some(variant) = self.ready_variant(launch) {
            return Ok(variant);
        }
        let (func, variants) = match self.huge_for(launch) {
            Some(huge) => (catch_panics(|| huge.func(self.target))??, &huge.variants),
            None => (&self.func, &self.variants),
        };
        let mut variant = catch_panics(|| Variant::compile(func, self.target, &self.options, self.driver, launch))??;
        variant.times.compiler += self.optimizing;
        Ok(&variants[variants.push(Arc::new(variant))])
    }

    /// Runs the kernel, and returns the variant that ran. A GPU's launch returns once it is in `stream`.
    ///
    /// # Safety
    /// The launch has an argument of the right type and divisor for each parameter, its pointers are the target's, and
    /// the kernel touches only memory that it may. The stream is one of the target's.
    pub unsafe fn launch(&self, launch: &dyn Launch, stream: Stream) -> Result<&Arc<Variant>> {
        let variant = self.variant(launch)?;
        // SAFETY: the variant admits the launch, and the rest is the caller's promise.
        unsafe { variant.run(launch, stream)? };
        Ok(variant)
    }

    /// Copies the launch's allocations from the host to the target, runs the kernel to its end, and copies back what
    /// it may have written.
    ///
    /// # Safety
    /// As for [`Kernel::launch`], but the pointers are the host's.
    pub unsafe fn launch_on_copies(&self, launch: &dyn Launch) -> Result<&Arc<Variant>> {
        // SAFETY: the caller's promise; the staged launch points into the copies, which live until it has finished.
        unsafe {
            let staged = Staged::new(self, launch)?;
            let variant = self.launch(&staged.launch, Stream::default())?;
            self.target.synchronize()?;
            staged.finish()?;
            Ok(variant)
        }
    }
}

/// The interpreter is the reference for the optimiser too, so it runs what it is given.
fn optimized(mut func: Func, target: Target) -> Result<Arc<Func>> {
    if target != Target::Interpreter {
        smalti_opt::optimize(&mut func);
        smalti_ir::verify(&func).map_err(|error| Error::Internal(format!("invalid optimised IR: {error}")))?;
    }
    Ok(Arc::new(func))
}

pub fn pointer_arguments(func: &Func) -> impl Iterator<Item = usize> {
    let params = func[func.body].params.iter().enumerate();
    params.filter(|(_, param)| func.ty(**param).elem == Scalar::Ptr).map(|(index, _)| index)
}
