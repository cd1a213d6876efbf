//! The printer. It numbers values in the order of the text, so that equal functions print equally.

use std::fmt::{self, Display, Write};

use cranelift_entity::SecondaryMap;

use super::names::spell;
use crate::{Block, Func, Inst, Scalar, Type, Value};

impl Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_scalar() {
            write!(f, "{}", self.elem)
        } else {
            write!(f, "{}[{}]", self.elem, join(&self.shape, "x"))
        }
    }
}

impl Display for Func {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let printer = Printer::new(self, f.alternate());
        if printer.locations {
            for file in &self.files {
                writeln!(f, "file {}", quote(file))?;
            }
        }
        let params = self.params.iter().zip(&self[self.body].params).map(|(param, &value)| {
            let name = printer.name(value);
            let alias = if name[1..] == param.name { String::new() } else { format!(" {}", quote(&param.name)) };
            let divisor = if param.divisor == 1 { String::new() } else { format!(" div {}", param.divisor) };
            format!("{name}{alias}: {}{divisor}", self.ty(value))
        });
        let name = if is_identifier(&self.name) { self.name.clone() } else { quote(&self.name) };
        write!(f, "kernel {name}({})", join(params, ", "))?;
        printer.block(f, self.body, 0)?;
        writeln!(f)
    }
}

/// One instruction as the whole function's text shows it, without its regions.
pub(crate) fn describe(func: &Func, inst: Inst) -> String {
    Printer::new(func, false).head(inst)
}

struct Printer<'a> {
    func: &'a Func,
    names: SecondaryMap<Value, Option<String>>,
    numbered: usize,
    locations: bool,
}

impl<'a> Printer<'a> {
    fn new(func: &'a Func, locations: bool) -> Self {
        let mut printer = Self { func, names: SecondaryMap::new(), numbered: 0, locations };
        for (index, (param, &value)) in func.params.iter().zip(&func[func.body].params).enumerate() {
            if is_identifier(&param.name) && func.params[..index].iter().all(|earlier| earlier.name != param.name) {
                printer.names[value] = Some(format!("%{}", param.name));
            }
        }
        printer.number_block(func.body);
        printer
    }

    fn number_block(&mut self, block: Block) {
        let func = self.func;
        self.number(&func[block].params);
        for &inst in &func[block].insts {
            self.number(&func[inst].results);
            func[inst].regions.iter().for_each(|&region| self.number_block(region));
        }
    }

    fn number(&mut self, values: &[Value]) {
        for &value in values {
            if self.names[value].is_none() {
                self.names[value] = Some(format!("%{}", self.numbered));
                self.numbered += 1;
            }
        }
    }

    fn name(&self, value: Value) -> &str {
        self.names[value].as_deref().unwrap_or("%undefined")
    }

    fn list(&self, values: &[Value]) -> String {
        join(values.iter().map(|&value| self.name(value)), ", ")
    }

    fn head(&self, inst: Inst) -> String {
        let data = &self.func[inst];
        let elem = data.results.first().map_or(Scalar::I64, |&result| self.func.ty(result).elem);
        let (name, attributes) = spell(&data.op, elem);
        let part = |before: &str, text: String, after: &str| {
            if text.is_empty() { text } else { [before, &text, after].concat() }
        };
        let types = join(data.results.iter().map(|&result| self.func.ty(result)), ", ");
        [
            part("", self.list(&data.results), " = "),
            name.to_string(),
            part("<", attributes.join(", "), ">"),
            part(" ", self.list(&data.args), ""),
            part(" : ", types, ""),
        ]
        .concat()
    }

    fn block(&self, out: &mut dyn Write, block: Block, indent: usize) -> fmt::Result {
        let (func, inner) = (self.func, indent + 2);
        writeln!(out, " {{")?;
        for &inst in &func[block].insts {
            write!(out, "{:inner$}{}", "", self.head(inst))?;
            let loc = func[inst].loc;
            if self.locations && loc != Default::default() {
                write!(out, " @{}:{}:{}", loc.file, loc.line, loc.column)?;
            }
            for &region in &func[inst].regions {
                if !func[region].params.is_empty() {
                    let params =
                        func[region].params.iter().map(|&param| format!("{}: {}", self.name(param), func.ty(param)));
                    write!(out, " ({})", join(params, ", "))?;
                }
                self.block(out, region, inner)?;
            }
            writeln!(out)?;
        }
        if !func[block].yields.is_empty() {
            writeln!(out, "{:inner$}yield {}", "", self.list(&func[block].yields))?;
        }
        write!(out, "{:indent$}}}", "")
    }
}

fn join(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

fn is_identifier(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_numeric()) && name.chars().all(|c| c.is_alphanumeric() || c == '_')
}

pub(super) fn quote(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}
