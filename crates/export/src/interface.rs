//! The header, and the functions that it declares.

use smalti_front::DType;
use smalti_ir::Scalar;
use smalti_runtime::Kernel;

use crate::text::{in_comment, list, literal};
use crate::{Machine, Request};

pub struct Interface<'a> {
    name: &'a str,
    has_stream: bool,
    parameters: Vec<Parameter<'a>>,
}

struct Parameter<'a> {
    name: &'a str,
    dtype: DType,
    is_written: bool,
}

impl<'a> Interface<'a> {
    pub fn new(request: &'a Request, kernel: &'a Kernel) -> Self {
        let parameter =
            |(index, &dtype)| Parameter { name: kernel.argument_name(index), dtype, is_written: kernel.writes(index) };
        let parameters = request.types.iter().enumerate().map(parameter).collect();
        Self { name: &request.name, has_stream: matches!(request.machine, Machine::Cuda(_)), parameters }
    }

    /// The user's names stand only in comments, where no keyword and no macro can meet them.
    pub fn header(&self) -> String {
        let named = |ty: &str, name: &str| format!("\n    {ty} /* {} */", in_comment(name));
        let mut declared = ["grid_x", "grid_y", "grid_z"].map(|axis| named("uint32_t", axis)).to_vec();
        for parameter in &self.parameters {
            let (ty, name) = (parameter.c_type(), parameter.name);
            let count = parameter.dtype.is_pointer().then(|| format!(", size_t /* {}_count */", in_comment(name)));
            declared.push(named(&ty, name) + &count.unwrap_or_default());
        }
        let (stream, returns) = match self.has_stream {
            true => {
                (named("struct CUstream_st *", "stream") + ",", "once they are in the stream, of the current context")
            }
            false => (String::new(), "when all have finished"),
        };
        include_str!("c/header.h")
            .replace("$RETURNS", returns)
            .replace("$STREAM", &stream)
            .replace("$PARAMETERS", &declared.join(","))
            .replace("$NAME", self.name)
    }

    /// The includes and helpers that every source has.
    pub fn common(&self) -> String {
        let (name, count) = (self.name, self.parameters.len());
        format!("#include \"{name}.h\"\n\n#define SMALTI_ARGUMENTS {count}\n\n{}\n", include_str!("c/common.h"))
    }

    /// They call `smalti_choose`, `smalti_load` and `smalti_run`.
    pub fn definitions(&self) -> String {
        let (mut declared, mut passed) = (vec!["uint32_t x, uint32_t y, uint32_t z".to_owned()], String::new());
        let mut packing = String::new();
        for (index, parameter) in self.parameters.iter().enumerate() {
            declared.push(format!("{} a{index}", parameter.c_type()));
            passed += &format!(", a{index}");
            if let Some(element) = parameter.dtype.pointee() {
                declared.push(format!("size_t n{index}"));
                passed += &format!(", n{index}");
                let (size, name) = (element.bits().div_ceil(8), literal(parameter.name));
                packing += &format!(
                    "  if (smalti_set_array(call, {index}, a{index}, n{index}, {size}, {name})) return SMALTI_BAD_ARGUMENT;\n"
                );
            } else {
                packing += &format!("  smalti_set_number(call, {index}, &a{index}, sizeof a{index});\n");
            }
        }
        let (name, declared) = (self.name, list(declared));
        let (stream, on_stream) = if self.has_stream { ("struct CUstream_st *stream, ", ", stream") } else { ("", "") };
        format!(
            "static int smalti_prepare(smalti_call *call, {declared}) {{
  if (smalti_set_grid(call, x, y, z)) return SMALTI_BAD_GRID;
{packing}  return SMALTI_OK;
}}

int {name}_launch({stream}{declared}) {{
  smalti_call call;
  int status = smalti_prepare(&call, x, y, z{passed});
  if (status || !x || !y || !z) return status;
  int variant = smalti_choose(&call);
  return variant < 0 ? variant : smalti_run(variant, &call{on_stream});
}}

int {name}_variant({declared}) {{
  smalti_call call;
  int status = smalti_prepare(&call, x, y, z{passed});
  return status ? status : smalti_choose(&call);
}}

int {name}_load(void) {{ return smalti_load(); }}

const char *{name}_error(void) {{ return smalti_message; }}
"
        )
    }
}

impl Parameter<'_> {
    /// C has no narrow floats, so such an array is untyped and such a number is its bits.
    fn c_type(&self) -> String {
        let Some(element) = self.dtype.pointee() else { return number_type(self.dtype) };
        let is_untyped = element.is_pointer() || element.is_float() && element.bits() < 32;
        let pointee = if is_untyped { "void".into() } else { number_type(element) };
        format!("{}{pointee} *", if self.is_written { "" } else { "const " })
    }
}

fn number_type(dtype: DType) -> String {
    match dtype.scalar() {
        Some(Scalar::I1) => "bool".into(),
        Some(Scalar::F32) => "float".into(),
        Some(Scalar::F64) => "double".into(),
        _ => format!("{}int{}_t", if dtype.is_signed() { "" } else { "u" }, dtype.bits()),
    }
}
