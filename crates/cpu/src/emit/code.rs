//! C text under construction: a stack of open braces, each with the elements that have a name inside it.

use std::fmt::Display;

use rustc_hash::FxHashMap;
use smalti_ir::Value;

use crate::index::Index;

pub struct Code {
    scopes: Vec<Scope>,
    names: u32,
    /// How many lines have been written.
    pub lines: u64,
}

#[derive(Default)]
pub struct Scope {
    header: String,
    text: String,
    elements: FxHashMap<(Value, Index), String>,
}

impl Code {
    pub fn new() -> Self {
        Self { scopes: vec![Scope::default()], names: 0, lines: 0 }
    }

    pub fn finish(mut self) -> String {
        std::mem::take(&mut self.top().text)
    }

    pub fn depth(&self) -> usize {
        self.scopes.len()
    }

    pub fn line(&mut self, line: impl Display) {
        let line = format!("{}{line}\n", self.indent());
        self.top().text.push_str(&line);
        self.lines += 1;
    }

    pub fn open(&mut self, header: impl Display) {
        self.scopes.push(Scope { header: header.to_string(), ..Scope::default() });
    }

    /// Changes what stands before the innermost open brace.
    pub fn reopen(&mut self, header: String) {
        self.top().header = header;
    }

    pub fn close(&mut self) {
        let Scope { header, text, .. } = self.scopes.pop().expect("a scope is open");
        let (indent, space) = (self.indent(), if header.is_empty() { "" } else { " " });
        self.top().text += &format!("{indent}{header}{space}{{\n{text}{indent}}}\n");
    }

    /// Sets the inner scopes aside, so that what is written next comes before them.
    pub fn suspend(&mut self, depth: usize) -> Vec<Scope> {
        self.scopes.split_off(depth)
    }

    pub fn resume(&mut self, inner: Vec<Scope>) {
        self.scopes.extend(inner);
    }

    pub fn fresh_name(&mut self) -> String {
        self.names += 1;
        format!("v{}", self.names)
    }

    pub fn declare(&mut self, ty: impl Display) -> String {
        let name = self.fresh_name();
        self.line(format_args!("{ty} {name};"));
        name
    }

    pub fn define(&mut self, ty: impl Display, value: &str) -> String {
        let name = self.fresh_name();
        self.line(format_args!("{ty} {name} = {value};"));
        name
    }

    /// A variable that lasts for the whole function.
    pub fn define_for_program(&mut self, ty: impl Display, value: &str) -> String {
        let name = self.fresh_name();
        self.scopes[1].text.insert_str(0, &format!("  {ty} {name} = {value};\n"));
        name
    }

    pub fn recall(&self, element: &(Value, Index)) -> Option<&String> {
        self.scopes.iter().rev().find_map(|scope| scope.elements.get(element))
    }

    pub fn remember(&mut self, element: (Value, Index), name: String) {
        self.top().elements.insert(element, name);
    }

    /// Forgets the innermost scope's elements, before anything can overwrite what they were read from.
    pub fn forget(&mut self) {
        self.top().elements.clear();
    }

    fn top(&mut self) -> &mut Scope {
        self.scopes.last_mut().expect("the outermost scope is never closed")
    }

    fn indent(&self) -> String {
        "  ".repeat(self.scopes.len() - 1)
    }
}
