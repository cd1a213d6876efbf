//! Lowering: runs a kernel's source at compile time, and emits IR for whatever depends on run-time values.

mod arithmetic;
mod attribute;
mod branch;
mod call;
mod constant;
mod convert;
mod expr;
mod loops;
mod record;
mod stmt;

use std::collections::BTreeMap;
use std::rc::Rc;

pub use arithmetic::{Operator, by_class};
pub use call::{Args, parameters};
pub use convert::{check_shape, literal_type, scalar_of};
use ruff_python_ast::name::Name as Identifier;
use ruff_text_size::TextRange;
use rustc_hash::FxHashMap;
use smalti_ir::{Block, Builder, Func, Loc, Op, Shape, Type, Value};

use crate::diagnostic::Result;
use crate::names::{self, Name};
use crate::syntax::Syntax;
use crate::value::{Tile, Val};
use crate::{Constant, DType, Diagnostic, Handle, Host, Options, limits};

/// Ordered, so that the IR does not depend on a hash.
type Locals = BTreeMap<Identifier, Val>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Callee {
    User(Handle),
    Prelude(Name),
}

/// One inlined call.
struct Frame {
    callee: Callee,
    syntax: Rc<Syntax>,
    /// An index into `Func::files`.
    file: u32,
    locals: Locals,
    exit: Exit,
    in_loop: bool,
    /// The function is not a jit function, so its variables keep constants, and its loops and assertions run now.
    is_python: bool,
}

impl Frame {
    fn new(callee: Callee, syntax: Rc<Syntax>, file: u32) -> Self {
        Self { callee, syntax, file, locals: Locals::new(), exit: Exit::No, in_loop: false, is_python: false }
    }
}

/// Whether the function has returned by this point.
#[derive(Clone)]
enum Exit {
    No,
    Yes(Val),
    /// It has if this I1 scalar holds.
    If(Value, Val),
}

pub struct Lowering<'a> {
    pub host: &'a mut dyn Host,
    pub func: Func,
    pub options: Options,
    block: Block,
    loc: Loc,
    frame: Frame,
    parsed: FxHashMap<Callee, Rc<Syntax>>,
    call_depth: usize,
    region_depth: usize,
    steps: usize,
    /// Inside the combining function of a reduction, where both sides of a branch run and a select picks one.
    speculating: bool,
    /// Values that a statement has made a promise about, each with the value that carries it. Outer regions come first.
    promises: Vec<(Value, Value)>,
}

impl<'a> Lowering<'a> {
    pub fn new(host: &'a mut dyn Host, kernel: Handle, syntax: Rc<Syntax>, name: &str) -> Self {
        let mut func = Func::new(name);
        func.files.push(syntax.source.file.clone());

        let mut options = host.options();
        let debug = host.setting("TRITON_DEBUG").unwrap_or_default().to_lowercase();
        options.debug |= matches!(debug.as_str(), "1" | "true" | "on" | "yes" | "y");
        Self {
            host,
            options,
            block: func.body,
            func,
            loc: Loc::default(),
            frame: Frame::new(Callee::User(kernel), syntax, 0),
            parsed: FxHashMap::default(),
            call_depth: 0,
            region_depth: 0,
            steps: 0,
            speculating: false,
            promises: Vec::new(),
        }
    }

    pub fn builder(&mut self) -> Builder<'_> {
        self.steps += 1;
        Builder::new(&mut self.func, self.block, self.loc)
    }

    /// Emits an instruction with one result.
    pub fn emit(&mut self, op: Op, args: &[Tile], dtype: DType, shape: &[u32]) -> Result<Tile> {
        let args: smalti_ir::Values = args.iter().map(|arg| arg.value).collect();
        let ty = Type::tile(scalar_of(dtype)?, shape);
        Ok(Tile { value: self.builder().value(op, &args, ty), dtype })
    }

    /// Emits an instruction whose result has the shape of its first operand.
    pub fn elementwise(&mut self, op: Op, args: &[Tile], dtype: DType) -> Result<Tile> {
        self.emit(op, args, dtype, &self.shape(args[0]))
    }

    /// Emits an instruction with no result.
    pub fn effect(&mut self, op: Op, args: &[Tile]) {
        let args: smalti_ir::Values = args.iter().map(|arg| arg.value).collect();
        self.builder().inst(op, &args, &[], &[]);
    }

    /// Whether the code being lowered is the user's, and not the prelude's.
    fn in_user_code(&self) -> bool {
        matches!(self.frame.callee, Callee::User(_))
    }

    pub fn in_python(&self) -> bool {
        self.frame.is_python
    }

    pub fn shape(&self, tile: Tile) -> Shape {
        self.func.ty(tile.value).shape.clone()
    }

    /// The value with its full type, for a message.
    pub fn describe(&self, value: &Val) -> String {
        match value {
            Val::Tile(tile) if self.shape(*tile).is_empty() => tile.dtype.to_string(),
            Val::Tile(tile) => format!("{}{:?}", tile.dtype, self.shape(*tile)),
            Val::Tuple(items) if items.len() <= 8 => {
                format!("({})", items.iter().map(|item| self.describe(item)).collect::<Vec<_>>().join(", "))
            }
            _ => value.kind(),
        }
    }

    pub fn tuple(&mut self, items: Vec<Val>) -> Result<Val> {
        let (mut size, mut depth) = (0, 0);
        for (more, deep) in items.iter().map(Val::size) {
            (size, depth) = (size + more, depth.max(deep));
            if size > limits::CONSTANT_SIZE || depth >= limits::TUPLE_NESTING {
                return Err(tuple_too_large());
            }
        }
        self.spend(size)?;
        Ok(Val::Tuple(items.into()))
    }

    pub fn import(&mut self, constant: &Constant) -> Result<Val> {
        Ok(match constant {
            Constant::None => Val::None,
            Constant::Bool(flag) => Val::Bool(*flag),
            Constant::Int(int) => Val::Int(*int),
            Constant::Float(float) => Val::Float(*float),
            Constant::Str(text) => Val::string(text)?,
            Constant::DType(dtype) => Val::DType(*dtype),
            Constant::Tuple(items) => {
                let items = items.iter().map(|item| self.import(item)).collect::<Result<_>>()?;
                self.tuple(items)?
            }
            Constant::Record(class, fields) => {
                let fields = fields.iter().map(|field| self.import(field)).collect::<Result<_>>()?;
                self.record(*class, fields)?
            }
            Constant::Language(path) if path == "target_info" => {
                Val::Object(self.host.target_info().map_err(Diagnostic::invalid)?)
            }
            Constant::Language(path) => names::resolve(path)?,
            Constant::Function(handle) => Val::Function(*handle),
            Constant::Object(handle) => Val::Object(*handle),
        })
    }

    fn spend(&mut self, steps: usize) -> Result<()> {
        self.steps += steps;
        if self.steps > limits::STEPS {
            let cause = format!("the kernel unrolls to more than {} operations", limits::STEPS);
            return Err(Diagnostic::limit(cause).help("use `range` in place of a long `tl.static_range`"));
        }
        Ok(())
    }

    /// Runs `lower` on behalf of a stretch of source, which its instructions and errors then point to. Work inside the
    /// prelude is put down to the user's call.
    fn at<T>(&mut self, range: TextRange, lower: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let (outer, in_user_code) = (self.loc, self.in_user_code());
        if in_user_code {
            let (line, start) = self.frame.syntax.line_of(range);
            self.loc = Loc { file: self.frame.file, line, column: (range.start().to_usize() - start + 1) as u32 };
        }
        let result = self.spend(1).and_then(|()| stacker::maybe_grow(256 << 10, 4 << 20, || lower(self)));
        self.loc = outer;
        result.map_err(|error| if in_user_code { error.in_frame(|| self.frame.syntax.site(range)) } else { error })
    }

    /// Runs `lower` with new instructions going to `block`.
    pub fn within<T>(&mut self, block: Block, lower: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.region_depth == limits::REGION_NESTING {
            let cause = format!("run-time branches and loops nest more than {} deep", limits::REGION_NESTING);
            return Err(Diagnostic::limit(cause));
        }
        let (outer, promises) = (std::mem::replace(&mut self.block, block), self.promises.len());
        self.region_depth += 1;
        let result = lower(self);
        self.promises.truncate(promises);
        self.region_depth -= 1;
        self.block = outer;
        result
    }

    /// Lowers the body of a reduction or a scan into `block`.
    pub fn speculate<T>(&mut self, block: Block, lower: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outer = std::mem::replace(&mut self.speculating, true);
        let result = self.within(block, lower);
        self.speculating = outer;
        result
    }
}

fn tuple_too_large() -> Diagnostic {
    let (size, depth) = (limits::CONSTANT_SIZE, limits::TUPLE_NESTING);
    Diagnostic::limit(format!("a tuple holds more than {size} items or nests more than {depth} deep"))
}
