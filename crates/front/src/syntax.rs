//! Parsed source, and positions in it.

use ruff_python_ast::visitor::{self, Visitor};
use ruff_python_ast::{Expr, Pattern, PySourceType, Stmt, StmtFunctionDef};
use ruff_text_size::TextRange;

use crate::diagnostic::{Result, bail};
use crate::{Diagnostic, Site, Source, limits};

pub struct Syntax {
    pub source: Source,
    pub body: Vec<Stmt>,
    line_starts: Vec<usize>,
}

impl Syntax {
    pub fn parse(source: Source) -> Result<Self> {
        if source.text.len() > limits::SOURCE_BYTES {
            let cause = format!("{} has more than {} bytes of source", source.file, limits::SOURCE_BYTES);
            return Err(Diagnostic::limit(cause));
        }
        let line_starts = std::iter::once(0).chain(source.text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        let mut syntax = Self { source, body: Vec::new(), line_starts };
        // A tree can be as deep as its text is long, and even dropping one that is too deep recurses.
        let stack = (1 << 20) + 256 * syntax.source.text.len();
        syntax.body = stacker::maybe_grow(stack, stack, || syntax.parse_body())?;
        Ok(syntax)
    }

    fn parse_body(&self) -> Result<Vec<Stmt>> {
        let parsed = ruff_python_parser::parse_unchecked_source(&self.source.text, PySourceType::Python);
        if let Some(error) = parsed.errors().first() {
            return Err(Diagnostic::invalid(format!("invalid syntax: {}", error.error)).at(self.site(error.location)));
        }
        let mut nesting = Nesting::default();
        nesting.visit_body(parsed.suite());
        if let Some(range) = nesting.too_deep {
            let error = Diagnostic::limit(format!("the source nests more than {} deep", limits::SOURCE_NESTING));
            return Err(error.help("name some intermediate values").at(self.site(range)));
        }
        Ok(parsed.into_suite().into_iter().collect())
    }

    /// The one definition that a function's source holds.
    pub fn function(&self) -> Result<&StmtFunctionDef> {
        match self.body.as_slice() {
            [Stmt::FunctionDef(def)] if !def.is_async => Ok(def),
            _ => bail!("the source of a jit function in {} must be one plain `def`", self.source.file),
        }
    }

    /// The line in the file, counting from 1, and the byte offset at which that line starts in the text.
    pub fn line_of(&self, range: TextRange) -> (u32, usize) {
        let index = self.line_starts.partition_point(|&start| start <= range.start().to_usize()) - 1;
        (self.source.first_line.saturating_add(index as u32), self.line_starts[index])
    }

    pub fn site(&self, range: TextRange) -> Site {
        let (line, start) = self.line_of(range);
        let text = self.source.text[start..].lines().next().unwrap_or("");
        let within = |offset: usize| text.floor_char_boundary(offset - start);
        let span = within(range.start().to_usize())..within(range.end().to_usize());
        Site { file: self.source.file.clone(), line, text: text.to_owned(), span }
    }
}

#[derive(Default)]
struct Nesting {
    depth: usize,
    too_deep: Option<TextRange>,
}

impl Nesting {
    fn enter(&mut self, node: &impl ruff_text_size::Ranged, walk: impl FnOnce(&mut Self)) {
        if self.depth == limits::SOURCE_NESTING {
            self.too_deep.get_or_insert(node.range());
            return;
        }
        self.depth += 1;
        walk(self);
        self.depth -= 1;
    }
}

impl<'a> Visitor<'a> for Nesting {
    fn visit_stmt(&mut self, stmt: &'a Stmt) {
        self.enter(stmt, |this| visitor::walk_stmt(this, stmt));
    }

    fn visit_expr(&mut self, expr: &'a Expr) {
        self.enter(expr, |this| visitor::walk_expr(this, expr));
    }

    fn visit_pattern(&mut self, pattern: &'a Pattern) {
        self.enter(pattern, |this| visitor::walk_pattern(this, pattern));
    }
}

/// Each name that `body` may bind, in dead branches too, in order of first appearance.
pub fn assigned_names(body: &[Stmt]) -> Vec<&str> {
    #[derive(Default)]
    struct Names<'a>(Vec<&'a str>, rustc_hash::FxHashSet<&'a str>);
    impl<'a> Visitor<'a> for Names<'a> {
        fn visit_expr(&mut self, expr: &'a Expr) {
            match expr {
                Expr::Name(name) if name.ctx.is_store() && self.1.insert(&name.id) => self.0.push(&name.id),
                Expr::Tuple(_) | Expr::List(_) => visitor::walk_expr(self, expr),
                _ => {}
            }
        }
    }
    let mut names = Names::default();
    names.visit_body(body);
    names.0
}
