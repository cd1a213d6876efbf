//! The GEMMs of `smalti.deep_gemm`.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use smalti_kernels::{Error, Gemm, Grouping, Quantize, Settings, Tensor};
use smalti_runtime::{Stage, Stream, Target};

use super::{Object, Reader, detached};

impl Reader {
    /// Values, and their scales if they are FP8.
    fn operand(
        &mut self,
        names: [&'static str; 2],
        object: &Object,
        is_fp8: bool,
    ) -> PyResult<(Tensor, Option<Tensor>)> {
        if !is_fp8 {
            return Ok((self.tensor(names[0], object)?, None));
        }
        let is_sequence = object.is_instance_of::<PyTuple>() || object.is_instance_of::<pyo3::types::PyList>();
        if !is_sequence || object.len()? != 2 {
            let (name, found) = (names[0], object.get_type().name()?);
            return Err(PyTypeError::new_err(format!("{name} must be a pair of values and scales, not this {found}")));
        }
        Ok((self.tensor(names[0], &object.get_item(0)?)?, Some(self.tensor(names[1], &object.get_item(1)?)?)))
    }
}

/// One GEMM with its arguments read. It holds the tensors, so their memory stays.
#[pyclass(frozen, module = "smalti._native")]
pub struct GemmCall {
    a: (Tensor, Option<Tensor>),
    b: (Tensor, Option<Tensor>),
    d: Tensor,
    c: Option<Tensor>,
    layout: Option<Tensor>,
    expected_m: Option<u64>,
    scale_rows: u64,
    settings: Settings,
    target: Target,
    stream: Stream,
    _owners: Py<PyTuple>,
}

impl GemmCall {
    /// `config` is an index into `configs`.
    fn gemm(&self, config: Option<usize>) -> Result<Gemm<'_>, Error> {
        let mut gemm = Gemm::new(&self.a.0, &self.b.0, &self.d);
        gemm.scales = self.a.1.as_ref().zip(self.b.1.as_ref()).map(Into::into);
        (gemm.scale_rows, gemm.c, gemm.settings) = (self.scale_rows, self.c.as_ref(), self.settings);
        gemm.grouping = match (&self.layout, self.expected_m) {
            (None, _) => Grouping::Dense,
            (Some(owners), None) => Grouping::Contiguous(owners),
            (Some(counts), Some(expected)) => Grouping::Masked { counts, expected },
        };
        if let Some(index) = config {
            let config = gemm.configs(self.target)?.get(index).copied();
            gemm.settings.config = Some(config.ok_or_else(|| Error::Value(format!("no configuration {index}")))?);
        }
        Ok(gemm)
    }
}

#[pymethods]
impl GemmCall {
    /// `tensors` are a, b, d and c, and then the layout if the form is grouped. `expected_m` makes it masked.
    /// `scale_rows` is `None` for bf16. `settings` are as in `deep_gemm._settings`.
    #[new]
    fn new(
        tensors: Bound<'_, PyTuple>,
        expected_m: Option<u64>,
        scale_rows: Option<u64>,
        compiled_dims: &str,
        settings: (Option<u32>, bool, u64, bool),
    ) -> PyResult<Self> {
        let (mut reader, is_fp8) = (Reader::default(), scale_rows.is_some());
        let a = reader.operand(["a (lhs)", "the scales of a (lhs)"], &tensors.get_item(0)?, is_fp8)?;
        let b = reader.operand(["b (rhs)", "the scales of b (rhs)"], &tensors.get_item(1)?, is_fp8)?;
        let d = reader.tensor("d (out)", &tensors.get_item(2)?)?;
        let c = reader.optional("c", Some(&tensors.get_item(3)?).filter(|c| !c.is_none()))?;
        let layout_name = if expected_m.is_some() { "masked_m" } else { "grouped_layout (m_indices)" };
        let layout = reader.optional(layout_name, tensors.iter().nth(4).as_ref())?;
        let (target, stream) = reader.destination(tensors.py())?;
        let mut all = Settings::default();
        (all.multiprocessors, all.dependent_launch, all.alignment, all.split_k) = settings;
        (all.constant_n, all.constant_k) = (compiled_dims.contains('n'), compiled_dims.contains('k'));
        let (scale_rows, _owners) = (scale_rows.unwrap_or(1), tensors.unbind());
        Ok(Self { a, b, d, c, layout, expected_m, scale_rows, settings: all, target, stream, _owners })
    }

    #[pyo3(signature = (config = None))]
    fn launch(&self, py: Python<'_>, config: Option<usize>) -> PyResult<()> {
        // SAFETY: the tensors are held, and they and the stream are the target's.
        detached(py, || unsafe { self.gemm(config)?.launch(self.target, self.stream) })
    }

    /// The cost model's pick, and then the other configurations.
    fn configs(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        detached(py, || Ok(self.gemm(None)?.configs(self.target)?.iter().map(ToString::to_string).collect()))
    }

    /// The schedule, the remarks and the PTX or the C, with no launch.
    #[pyo3(signature = (config = None))]
    fn compile(&self, py: Python<'_>, config: Option<usize>) -> PyResult<(String, Vec<String>, String)> {
        let variant = detached(py, || self.gemm(config)?.compile(self.target))?;
        let code = variant.listing(Stage::Ptx).or_else(|| variant.listing(Stage::C));
        Ok((variant.schedule().unwrap_or_default(), variant.remarks(), code.unwrap_or_default()))
    }
}

/// `kind` is per block, SwiGLU and powers of two.
#[pyfunction]
pub fn quantize(
    x: &Object,
    values: &Object,
    scales: &Object,
    counts: Option<&Object>,
    kind: (bool, bool, bool),
) -> PyResult<()> {
    let (py, mut reader) = (x.py(), Reader::default());
    let x = reader.tensor("x", x)?;
    let (values, scales) = (reader.tensor("the values", values)?, reader.tensor("the scales", scales)?);
    let counts = reader.optional("masked_m", counts)?;
    let (target, stream) = reader.destination(py)?;
    let mut quantize = Quantize::new(&x, &values, &scales);
    (quantize.per_block, quantize.swiglu, quantize.power_of_two) = kind;
    quantize.counts = counts.as_ref();
    // SAFETY: the caller holds the tensors, and they and the stream are the target's.
    detached(py, || unsafe { quantize.launch(target, stream) })
}

#[pyfunction]
pub fn library_compilations() -> usize {
    smalti_kernels::compilations()
}
