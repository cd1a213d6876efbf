//! What a kernel's `def` says of its parameters.

use ruff_python_ast::{Expr, StmtFunctionDef};
use ruff_text_size::Ranged;

use super::{ModuleHost, definition};
use crate::diagnostic::Result;
use crate::lower::parameters;
use crate::{Constant, DType, Diagnostic, Handle, Options};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    pub name: String,
    pub is_constexpr: bool,
    pub annotation: Option<DType>,
    pub has_default: bool,
    /// Whether an integer of 1 is a constant.
    pub specialize: bool,
    /// Whether the code may know that 16 divides it.
    pub specialize_alignment: bool,
}

/// The parameters of the function `kernel` of the module `source`, which diagnostics call `file`.
pub fn parameters_of(file: &str, source: &str, kernel: &str) -> Result<Vec<Parameter>, Diagnostic> {
    let (mut host, handle) = ModuleHost::open(file, source, kernel, Options::default())?;
    let syntax = host.syntax.clone();
    let def = definition(&syntax, handle).map_err(Diagnostic::invalid)?;
    let plain = listed(&mut host, handle, def, "do_not_specialize")?;
    let unaligned = listed(&mut host, handle, def, "do_not_specialize_on_alignment")?;
    let described = parameters(def).zip(0..).map(|(parameter, position)| {
        let name = parameter.name().to_string();
        let is_in =
            |list: &[Constant]| list.contains(&Constant::Int(position)) || list.contains(&Constant::Str(name.clone()));
        let (specialize, is_aligned) = (!is_in(&plain), !is_in(&unaligned));
        let word = parameter.annotation().map(|expr| annotation(&mut host, handle, expr)).unwrap_or_default();
        Parameter {
            is_constexpr: word.contains("constexpr"),
            annotation: DType::from_attribute(&word).or(word.parse().ok()),
            has_default: parameter.default().is_some(),
            specialize,
            specialize_alignment: specialize && is_aligned,
            name,
        }
    });
    Ok(described.collect())
}

/// The name of what an annotation means. As under Python, one that cannot be evaluated counts by its text.
fn annotation(host: &mut ModuleHost, function: Handle, expr: &Expr) -> String {
    let text = match host.evaluate(function.0 as usize, expr) {
        Ok(Constant::DType(dtype)) => return dtype.to_string(),
        Ok(Constant::Language(text) | Constant::Str(text)) => text,
        _ => host.syntax.source.text[expr.range()].to_owned(),
    };
    let name = match text.rsplit('.').next().unwrap_or_default() {
        _ if text.contains("constexpr") => "constexpr",
        "int" => "int32",
        "float" => "float32",
        "bool" => "int1",
        name => name,
    };
    name.to_owned()
}

/// The items of a keyword argument of the function's decorators.
fn listed(host: &mut ModuleHost, function: Handle, def: &StmtFunctionDef, keyword: &str) -> Result<Vec<Constant>> {
    let mut calls = def.decorator_list.iter().filter_map(|decorator| decorator.expression.as_call_expr());
    let Some(given) = calls.find_map(|call| call.arguments.find_keyword(keyword)) else { return Ok(Vec::new()) };
    match host.evaluate(function.0 as usize, &given.value).map_err(Diagnostic::invalid)? {
        Constant::Tuple(items) => Ok(items),
        _ => Ok(Vec::new()),
    }
}
