//! A model on a device, and its plans for the shapes that it has met.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rustc_hash::FxHashMap;
use smalti_runtime::{Target, catch_panics};

use crate::constants::Constants;
use crate::file::{self, Contents};
use crate::onnx::{self, Dimension, Graph, Port};
use crate::plan::{Plan, Progress, Summary};
use crate::{Array, DType, Error, Result, passes, trace};

/// The plan that has gone unused longest makes room, and its memory is freed.
const MOST_PLANS: usize = 16;

/// The type in which float32 tensors are stored between kernels, and multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    Fp32,
    Fp16,
    Bf16,
}

impl Precision {
    pub fn name(self) -> &'static str {
        ["fp32", "fp16", "bf16"][self as usize]
    }

    fn dtype(self) -> DType {
        [DType::FP32, DType::FP16, DType::BF16][self as usize]
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = [Self::Fp32, Self::Fp16, Self::Bf16].into_iter().find(|known| known.name() == name);
        known.ok_or_else(|| Error::Input(format!("the precision {name:?} is not supported: use fp32, fp16 or bf16")))
    }
}

/// A plan, and the inputs that it serves.
struct Planned {
    shapes: Vec<Vec<u64>>,
    /// The inputs whose very values decided a shape.
    values: Vec<(usize, Array)>,
    plan: Arc<Plan>,
}

/// Any number of threads may run it at once.
pub struct Engine {
    contents: Contents,
    /// The model's files, which `save` must not replace.
    sources: Vec<PathBuf>,
    graph: Graph,
    precision: Precision,
    target: Target,
    constants: Constants,
    /// The most recently used is last.
    plans: Mutex<Vec<Planned>>,
}

impl Engine {
    /// From an ONNX file. Nothing is compiled until shapes are known.
    pub fn build(path: &Path, target: Target, precision: Precision) -> Result<Self> {
        let model = fs::read(path).map_err(Error::io(path))?;
        let folder = file::folder_of(path);
        let engine =
            Self::from_onnx(model, Some(folder), target, precision).map_err(|error| error.about(path.display()))?;
        let data = onnx::locations(&engine.contents.externals).map(|location| folder.join(location));
        let sources = data.chain([path.into()]).filter_map(|source| source.canonicalize().ok()).collect();
        Ok(Self { sources, ..engine })
    }

    /// `folder` is where its external data is.
    pub fn from_onnx(model: Vec<u8>, folder: Option<&Path>, target: Target, precision: Precision) -> Result<Self> {
        ensure!(!file::is_engine(&model), "it is an engine already, and no ONNX model");
        Self::new(
            Contents { model: model.into(), externals: Default::default(), precision: precision.name().into() },
            folder,
            target,
        )
    }

    pub fn load(path: &Path, target: Target) -> Result<Self> {
        let bytes = fs::read(path).map_err(Error::io(path))?;
        file::parse(bytes.into())
            .and_then(|contents| Self::new(contents, None, target))
            .map_err(|error| error.about(path.display()))
    }

    fn new(mut contents: Contents, folder: Option<&Path>, target: Target) -> Result<Self> {
        target.chip()?;
        let graph = catch_panics(|| onnx::import(contents.model.clone(), folder, &mut contents.externals))??;
        let precision = contents.precision.parse()?;
        let (sources, constants, plans) = Default::default();
        Ok(Self { contents, sources, graph, precision, target, constants, plans })
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        if path.canonicalize().is_ok_and(|path| self.sources.contains(&path)) {
            return Err(Error::Input(format!("{} is part of the model, and would be overwritten", path.display())));
        }
        file::write(path, &self.contents)
    }

    pub fn inputs(&self) -> &[Port] {
        &self.graph.inputs
    }

    pub fn outputs(&self) -> &[Port] {
        &self.graph.outputs
    }

    pub fn precision(&self) -> Precision {
        self.precision
    }

    pub fn target(&self) -> Target {
        self.target
    }

    /// What a run on such inputs would do. It allocates nothing on the device.
    pub fn summary(&self, inputs: &[(&str, Array)]) -> Result<Summary> {
        self.with_plan(inputs, |plan, _| Ok(plan.summary()))
    }

    /// Does now what the first run on such inputs would.
    pub fn prepare(&self, inputs: &[(&str, Array)], progress: Progress) -> Result<()> {
        self.with_plan(inputs, |plan, _| plan.prepare(self.target, &self.constants, progress))
    }

    /// The outputs are in the order of [`Engine::outputs`].
    pub fn run(&self, inputs: &[(&str, Array)]) -> Result<Vec<Array>> {
        self.with_plan(inputs, |plan, inputs| plan.run(self.target, &self.constants, inputs, None))
    }

    /// Runs once, and gives the time of each layer of the summary.
    pub fn profile(&self, inputs: &[(&str, Array)]) -> Result<Vec<Duration>> {
        let mut times = Vec::new();
        self.with_plan(inputs, |plan, inputs| plan.run(self.target, &self.constants, inputs, Some(&mut times)))?;
        Ok(times)
    }

    fn with_plan<T>(&self, given: &[(&str, Array)], work: impl FnOnce(&Plan, &[Array]) -> Result<T>) -> Result<T> {
        let inputs = self.in_order(given)?;
        catch_panics(|| work(&*self.plan(&inputs)?, &inputs))?
    }

    fn plan(&self, inputs: &[Array]) -> Result<Arc<Plan>> {
        let plans = || self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        let serves = |planned: &Planned| {
            planned.shapes.iter().eq(inputs.iter().map(|input| &input.shape))
                && planned.values.iter().all(|(index, value)| inputs[*index] == *value)
        };
        {
            let mut plans = plans();
            if let Some(position) = plans.iter().position(serves) {
                plans[position..].rotate_left(1);
                return Ok(plans[plans.len() - 1].plan.clone());
            }
        }
        let (mut net, read) = trace::trace(&self.graph, inputs, self.precision.dtype(), self.target.chip()?.is_none())?;
        passes::improve(&mut net);
        let (plan, shapes) = (Arc::new(Plan::new(net)), inputs.iter().map(|input| input.shape.clone()).collect());
        let (mut plans, values) = (plans(), read.into_iter().map(|index| (index, inputs[index].clone())).collect());
        if plans.len() >= MOST_PLANS {
            plans.remove(0);
        }
        plans.push(Planned { shapes, values, plan: plan.clone() });
        Ok(plan)
    }

    /// Checks the inputs against what the model declares.
    fn in_order(&self, given: &[(&str, Array)]) -> Result<Vec<Array>> {
        let refuse = |message: String| Err(Error::Input(message));
        let names = || self.inputs().iter().map(|port| format!("{:?}", port.name)).collect::<Vec<_>>().join(", ");
        if let Some((name, _)) = given.iter().find(|(name, _)| self.inputs().iter().all(|port| port.name != *name)) {
            return refuse(format!("the model has no input {name:?}: its inputs are {}", names()));
        }
        let (mut inputs, mut symbols) = (Vec::new(), FxHashMap::default());
        for port @ Port { name, .. } in self.inputs() {
            let Some((_, array)) = given.iter().rfind(|(given, _)| given == name) else {
                return refuse(format!("the input {name:?} is missing: the inputs are {}", names()));
            };
            if array.dtype != port.dtype {
                return refuse(format!("the input {name:?} must be {}, not {}", port.dtype_name(), array.dtype_name()));
            }
            let declared = port.shape.as_deref().unwrap_or_default();
            let mut differs = |(dimension, &size): (&Dimension, &u64)| match dimension {
                Dimension::Fixed(fixed) => *fixed != size,
                Dimension::Symbolic(symbol) => {
                    !symbol.is_empty() && *symbols.entry(symbol.clone()).or_insert(size) != size
                }
            };
            if port.shape.is_some()
                && (declared.len() != array.shape.len() || declared.iter().zip(&array.shape).any(&mut differs))
            {
                let spell = |dimension: &Dimension| match dimension {
                    Dimension::Fixed(size) => size.to_string(),
                    Dimension::Symbolic(symbol) if let Some(size) = symbols.get(symbol) => format!("{symbol}={size}"),
                    Dimension::Symbolic(symbol) => {
                        if symbol.is_empty() {
                            "any".into()
                        } else {
                            symbol.clone()
                        }
                    }
                };
                let wanted = declared.iter().map(spell).collect::<Vec<_>>().join(", ");
                return refuse(format!("the input {name:?} must have the shape [{wanted}], not {:?}", array.shape));
            }
            inputs.push(array.clone());
        }
        Ok(inputs)
    }
}
