//! The parser. It checks syntax and that names are defined; types and scopes are the verifier's.

use std::collections::HashMap;
use std::str::FromStr;

use super::names::{read, scalar_named};
use crate::{Block, Func, Loc, Param, Scalar, Shape, Type, Value};

const MAX_NESTING: usize = 200;

/// Why a text is not tile IR.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {message}")]
#[non_exhaustive]
pub struct ParseError {
    pub line: usize,
    pub message: String,
}

type Result<T> = std::result::Result<T, ParseError>;

/// Reads what `Display for Func` prints. Values may have any names.
pub fn parse(text: &str) -> Result<Func> {
    let mut parser = Parser { text, rest: text, func: Func::new(""), values: HashMap::new() };
    parser.kernel()?;
    Ok(parser.func)
}

struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
    func: Func,
    values: HashMap<&'a str, Value>,
}

impl<'a> Parser<'a> {
    fn kernel(&mut self) -> Result<()> {
        while self.eat("file") {
            let file = self.string()?;
            self.func.files.push(file);
        }
        self.expect("kernel")?;
        self.func.name = self.word_or_string()?;
        self.expect("(")?;
        if !self.sees(")") {
            self.list(Self::param)?;
        }
        self.expect(")")?;
        self.block(self.func.body, 0)?;
        self.skip_blanks();
        if self.rest.is_empty() { Ok(()) } else { self.expected("the end of the text") }
    }

    fn param(&mut self) -> Result<()> {
        let label = self.label()?;
        let name = if self.sees("\"") { self.string()? } else { label.into() };
        self.expect(":")?;
        let ty = self.ty()?;
        let divisor = if self.eat("div") { self.number()? } else { 1 };
        let value = self.func.add_param(Param { name, divisor }, ty);
        self.values.insert(label, value);
        Ok(())
    }

    fn block(&mut self, block: Block, depth: usize) -> Result<()> {
        if depth > MAX_NESTING {
            return self.fail(format!("regions nest more than {MAX_NESTING} deep"));
        }
        self.expect("{")?;
        while !self.sees("}") {
            if self.eat("yield") {
                self.func[block].yields = self.operands()?.into();
                break;
            }
            self.inst(block, depth)?;
        }
        self.expect("}")
    }

    fn inst(&mut self, block: Block, depth: usize) -> Result<()> {
        let mut labels = Vec::new();
        if self.sees("%") {
            labels = self.list(Self::label)?;
            self.expect("=")?;
        }
        let name = self.word()?;
        let mut attributes = Vec::new();
        if self.eat_on_line("<") {
            attributes = self.list(Self::word_or_string)?;
            self.expect(">")?;
        }
        let attributes: Vec<&str> = attributes.iter().map(String::as_str).collect();
        let args = self.operands()?;
        let types = if self.eat_on_line(":") { self.list(Self::ty)? } else { Vec::new() };
        if types.len() != labels.len() {
            return self.fail(format!("{} results have {} types", labels.len(), types.len()));
        }
        let Some(op) = read(name, &attributes, types.first().map_or(Scalar::I64, |ty| ty.elem)) else {
            return self
                .fail(format!("there is no operation `{name}` with the attributes <{}>", attributes.join(", ")));
        };
        let loc = if self.eat_on_line("@") { self.loc()? } else { Loc::default() };
        let mut regions = Vec::new();
        while self.sees_on_line("(") || self.sees_on_line("{") {
            regions.push(self.region(depth + 1)?);
        }
        let inst = self.func.add_inst(op, &args, &regions, loc);
        self.func[block].insts.push(inst);
        for (label, ty) in labels.into_iter().zip(types) {
            self.values.insert(label, self.func.add_result(inst, ty));
        }
        Ok(())
    }

    fn region(&mut self, depth: usize) -> Result<Block> {
        let region = self.func.add_block();
        if self.eat("(") {
            self.list(|parser| {
                let label = parser.label()?;
                parser.expect(":")?;
                let ty = parser.ty()?;
                parser.values.insert(label, parser.func.add_block_param(region, ty));
                Ok(())
            })?;
            self.expect(")")?;
        }
        self.block(region, depth)?;
        Ok(region)
    }

    fn operands(&mut self) -> Result<Vec<Value>> {
        if !self.sees_on_line("%") {
            return Ok(Vec::new());
        }
        self.list(|parser| {
            let label = parser.label()?;
            parser.values.get(label).copied().map_or_else(|| parser.fail(format!("%{label} is not defined")), Ok)
        })
    }

    fn ty(&mut self) -> Result<Type> {
        let name = self.word()?;
        let Some(elem) = scalar_named(name) else { return self.fail(format!("there is no type `{name}`")) };
        if !self.eat_on_line("[") {
            return Ok(Type::scalar(elem));
        }
        let sizes = self.word()?;
        let Some(shape) = sizes.split('x').map(|size| size.parse().ok()).collect::<Option<Shape>>() else {
            return self.fail(format!("`{sizes}` is not a shape"));
        };
        self.expect("]")?;
        Ok(Type { elem, shape })
    }

    fn loc(&mut self) -> Result<Loc> {
        let file = self.number()?;
        self.expect(":")?;
        let line = self.number()?;
        self.expect(":")?;
        Ok(Loc { file, line, column: self.number()? })
    }

    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat_on_line(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn label(&mut self) -> Result<&'a str> {
        self.expect("%")?;
        self.word()
    }

    fn number<T: FromStr>(&mut self) -> Result<T> {
        let word = self.word()?;
        word.parse().or_else(|_| self.fail(format!("expected a number, found `{word}`")))
    }

    fn word(&mut self) -> Result<&'a str> {
        self.skip_blanks();
        let end = self.rest.find(|c: char| !c.is_alphanumeric() && !"_.-".contains(c)).unwrap_or(self.rest.len());
        if end == 0 {
            return self.expected("a name or a number");
        }
        let word;
        (word, self.rest) = self.rest.split_at(end);
        Ok(word)
    }

    fn word_or_string(&mut self) -> Result<String> {
        if self.sees("\"") { self.string() } else { self.word().map(String::from) }
    }

    fn string(&mut self) -> Result<String> {
        self.expect("\"")?;
        let (mut string, mut chars) = (String::new(), self.rest.chars());
        while let Some(c) = chars.next() {
            match c {
                '"' => {
                    self.rest = chars.as_str();
                    return Ok(string);
                }
                '\\' => string.extend(chars.next().map(|escaped| if escaped == 'n' { '\n' } else { escaped })),
                _ => string.push(c),
            }
        }
        self.fail("this string has no end".into())
    }

    fn skip_blanks(&mut self) {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with("//") {
            self.rest = self.rest.trim_start_matches(|c| c != '\n').trim_start();
        }
    }

    fn sees(&mut self, token: &str) -> bool {
        self.skip_blanks();
        self.rest.starts_with(token)
    }

    fn sees_on_line(&self, token: &str) -> bool {
        self.rest.trim_start_matches([' ', '\t']).starts_with(token)
    }

    fn eat(&mut self, token: &str) -> bool {
        let seen = self.sees(token);
        if seen {
            self.rest = &self.rest[token.len()..];
        }
        seen
    }

    fn eat_on_line(&mut self, token: &str) -> bool {
        self.sees_on_line(token) && self.eat(token)
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { self.expected(&format!("`{token}`")) }
    }

    fn expected<T>(&self, what: &str) -> Result<T> {
        self.fail(match self.rest.split_whitespace().next() {
            Some(found) => format!("expected {what}, found `{found:.40}`"),
            None => format!("expected {what}, found the end of the text"),
        })
    }

    fn fail<T>(&self, message: String) -> Result<T> {
        let line = 1 + self.text[..self.text.len() - self.rest.len()].matches('\n').count();
        Err(ParseError { line, message })
    }
}
