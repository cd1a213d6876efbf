//! What an expression evaluates to while a kernel is compiled.

use std::fmt;
use std::rc::Rc;

use smalti_ir::{Shape, Value};

use crate::diagnostic::{Result, bail};
use crate::lower::literal_type;
use crate::names::Name;
use crate::{Class, Constant, DType, Diagnostic, Handle, limits};

/// A run-time value: a tile, or a scalar if its shape is empty.
#[derive(Clone, Copy, PartialEq)]
pub struct Tile {
    pub value: Value,
    pub dtype: DType,
}

/// A block pointer or a tensor descriptor: a tile-sized window on a strided tensor. Its integers are I64 scalars.
#[derive(Clone, PartialEq)]
pub struct Window {
    pub base: Tile,
    pub shape: Vec<Tile>,
    pub strides: Vec<Tile>,
    /// Where a block pointer points. A descriptor has none: it is told at each access.
    pub offsets: Vec<Tile>,
    pub block_shape: Shape,
    pub pads_with_nan: bool,
}

impl Window {
    pub fn is_descriptor(&self) -> bool {
        self.offsets.is_empty()
    }
}

#[derive(Clone, PartialEq)]
pub struct Range {
    /// Start, end and step.
    pub bounds: [Val; 3],
    pub unrolled: bool,
}

/// A named tuple, or an instance of an aggregate class.
#[derive(Clone, PartialEq)]
pub struct Record {
    pub class: Handle,
    pub layout: Rc<Class>,
    pub values: Rc<[Val]>,
}

#[derive(Clone, PartialEq)]
pub enum Val {
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Str(Rc<str>),
    DType(DType),
    /// The type of a tile with at least one axis.
    BlockType(DType, Shape),
    /// The `.type` of a constant.
    ConstantType(Rc<Val>),
    Tuple(Rc<[Val]>),
    Record(Rc<Record>),
    Slice([Option<i64>; 3]),
    Range(Rc<Range>),
    Builtin(Name),
    Function(Handle),
    Object(Handle),
    /// A method, with its receiver.
    Method(Rc<Val>, Rc<str>),
    Tile(Tile),
    Window(Rc<Window>),
    /// In place of a variable that cannot be read, with the reason.
    Unbound(&'static str),
}

impl From<Tile> for Val {
    fn from(tile: Tile) -> Self {
        Self::Tile(tile)
    }
}

impl Val {
    pub fn ints(items: &[u32]) -> Self {
        Self::Tuple(items.iter().map(|&item| Self::Int(item.into())).collect())
    }

    pub fn string(text: &str) -> Result<Self> {
        if text.len() > limits::CONSTANT_SIZE {
            return Err(Diagnostic::limit(format!("a string has more than {} bytes", limits::CONSTANT_SIZE)));
        }
        Ok(Self::Str(text.into()))
    }

    /// How many values it holds, itself included, and how deep they nest.
    pub fn size(&self) -> (usize, usize) {
        let parts = match self {
            Self::Tuple(items) => items,
            Self::Record(record) => &record.values,
            Self::Method(inner, _) | Self::ConstantType(inner) => std::slice::from_ref(&**inner),
            _ => return (1, 0),
        };
        parts.iter().map(Self::size).fold((1, 1), |all, part| (all.0 + part.0, all.1.max(part.1 + 1)))
    }

    pub fn is_none(&self) -> bool {
        matches!(self, Self::None)
    }

    pub fn is_number(&self) -> bool {
        matches!(self, Self::Bool(_) | Self::Int(_) | Self::Float(_))
    }

    pub fn as_int(&self) -> Option<i128> {
        match *self {
            Self::Bool(flag) => Some(flag.into()),
            Self::Int(int) => Some(int),
            _ => None,
        }
    }

    pub fn as_float(&self) -> Option<f64> {
        if let Self::Float(float) = *self { Some(float) } else { self.as_int().map(|int| int as f64) }
    }

    /// The items of a tuple, be it named or not.
    pub fn as_tuple(&self) -> Option<&[Val]> {
        match self {
            Self::Tuple(items) => Some(items),
            Self::Record(record) if record.layout.is_tuple => Some(&record.values),
            _ => None,
        }
    }

    /// The items of a tuple; anything else stands for a tuple of one.
    pub fn items(&self) -> &[Val] {
        self.as_tuple().unwrap_or(std::slice::from_ref(self))
    }

    /// The inverse of [`items`](Self::items): the tiles as a tuple if this is one, and otherwise the first.
    pub fn like(&self, tiles: Vec<Tile>) -> Self {
        if self.as_tuple().is_some() {
            Self::Tuple(tiles.into_iter().map(Self::Tile).collect())
        } else {
            tiles[0].into()
        }
    }

    /// The integer that `what` has to be.
    pub fn int(&self, what: &str) -> Result<i128> {
        match (self.as_int(), self) {
            (Some(int), _) => Ok(int),
            (None, Self::Tile(_)) => bail!("{what} must be a compile-time integer, but is a run-time value";
                help "annotate the parameter or variable with `: tl.constexpr`; plain assignment makes a run-time value"),
            _ => bail!("{what} must be an integer, not {}", self.kind()),
        }
    }

    /// The value of an option that is off by default.
    pub fn flag(&self, what: &str) -> Result<bool> {
        Ok(!self.is_none() && self.int(what)? != 0)
    }

    pub fn dtype(&self, what: &str) -> Result<DType> {
        match self {
            Self::DType(dtype) | Self::BlockType(dtype, _) => Ok(*dtype),
            Self::ConstantType(value) if value.is_number() => literal_type(value),
            _ => bail!("{what} must be a type such as tl.float32, not {}", self.kind()),
        }
    }

    /// Looks an option's string up. `None` and the empty string choose nothing.
    pub fn choice<T: Copy>(&self, what: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let text = match self {
            Self::None => "",
            Self::Str(text) => text,
            _ => bail!("`{what}` must be a string, not {}", self.kind()),
        };
        let choice = choices.iter().find(|(name, _)| *name == text).map(|&(_, choice)| choice);
        if choice.is_none() && !text.is_empty() {
            let names: Vec<_> = choices.iter().map(|(name, _)| format!("{name:?}")).collect();
            bail!("{text:?} is not a valid `{what}`"; help "use one of {}", names.join(", "));
        }
        Ok(choice)
    }

    /// What sort of thing it is, for a message.
    pub fn kind(&self) -> String {
        match self {
            Self::None => "None".into(),
            Self::Bool(_) | Self::Int(_) | Self::Float(_) => format!("the constant {self}"),
            Self::Str(_) => "a string".into(),
            Self::DType(_) | Self::BlockType(..) => format!("the type {self}"),
            Self::Tuple(items) => format!("a tuple of {}", items.len()),
            Self::ConstantType(_) => "the type of a constant".into(),
            Self::Record(record) if record.layout.is_tuple => format!("a named tuple of {}", record.values.len()),
            Self::Record(_) => "an aggregate".into(),
            Self::Slice(_) => "a slice".into(),
            Self::Range(_) => "a range".into(),
            Self::Builtin(name) => format!("`{name}`"),
            Self::Function(_) => "a jit function".into(),
            Self::Object(_) => "a Python object".into(),
            Self::Method(_, name) => format!("the method `{name}`"),
            Self::Tile(tile) => format!("a run-time {} value", tile.dtype),
            Self::Window(window) if window.is_descriptor() => "a tensor descriptor".into(),
            Self::Window(_) => "a block pointer".into(),
            Self::Unbound(_) => "nothing".into(),
        }
    }

    pub fn to_constant(&self) -> Option<Constant> {
        Some(match self {
            Self::None => Constant::None,
            Self::Bool(flag) => Constant::Bool(*flag),
            Self::Int(int) => Constant::Int(*int),
            Self::Float(float) => Constant::Float(*float),
            Self::Str(text) => Constant::Str(text.to_string()),
            Self::DType(dtype) => Constant::DType(*dtype),
            Self::Tuple(items) => Constant::Tuple(items.iter().map(Self::to_constant).collect::<Option<_>>()?),
            Self::Record(record) => {
                Constant::Record(record.class, record.values.iter().map(Self::to_constant).collect::<Option<_>>()?)
            }
            Self::Builtin(name) => Constant::Language(name.path()?),
            Self::Function(handle) => Constant::Function(*handle),
            Self::Object(handle) => Constant::Object(*handle),
            _ => return None,
        })
    }

    /// A copy with each run-time part replaced, in a fixed order.
    pub fn map_tiles(&self, replace: &mut dyn FnMut(Tile) -> Tile) -> Self {
        match self {
            Self::Tile(tile) => Self::Tile(replace(*tile)),
            Self::Tuple(items) => Self::Tuple(items.iter().map(|item| item.map_tiles(replace)).collect()),
            Self::Record(record) => {
                let values = record.values.iter().map(|value| value.map_tiles(replace)).collect();
                Self::Record(Rc::new(Record { values, ..Record::clone(record) }))
            }
            Self::Method(receiver, name) => Self::Method(Rc::new(receiver.map_tiles(replace)), name.clone()),
            Self::Range(range) => {
                let bounds = range.bounds.each_ref().map(|bound| bound.map_tiles(replace));
                Self::Range(Rc::new(Range { bounds, unrolled: range.unrolled }))
            }
            Self::Window(window) => {
                let mut window = Window::clone(window);
                let integers = window.shape.iter_mut().chain(&mut window.strides).chain(&mut window.offsets);
                std::iter::once(&mut window.base).chain(integers).for_each(|tile| *tile = replace(*tile));
                Self::Window(Rc::new(window))
            }
            constant => constant.clone(),
        }
    }

    pub fn tiles(&self) -> Vec<Tile> {
        let mut tiles = Vec::new();
        self.map_tiles(&mut |tile| {
            tiles.push(tile);
            tile
        });
        tiles
    }

    /// Like `==`, but a NaN is itself, and the two zeros differ.
    pub fn is_same(&self, other: &Self) -> bool {
        let all_same = |a: &[Val], b: &[Val]| a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.is_same(b));
        match (self, other) {
            (Self::Float(a), Self::Float(b)) => a.to_bits() == b.to_bits(),
            (Self::Tuple(a), Self::Tuple(b)) => all_same(a, b),
            (Self::Record(a), Self::Record(b)) => a.class == b.class && all_same(&a.values, &b.values),
            _ => self == other,
        }
    }
}

/// As Python's `str` shows it.
impl fmt::Display for Val {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(flag) => f.write_str(if *flag { "True" } else { "False" }),
            Self::Int(int) => write!(f, "{int}"),
            Self::Float(float) => write!(f, "{float:?}"),
            Self::Str(text) => f.write_str(text),
            Self::DType(dtype) => write!(f, "{dtype}"),
            Self::BlockType(dtype, shape) => write!(f, "{dtype}{shape:?}"),
            _ if let Some(items) = self.as_tuple() => {
                // Long items are cut, or a tuple of long strings could fill memory.
                let items: Vec<_> = items.iter().map(|item| format!("{:.200}", item.to_string())).collect();
                write!(f, "({}{})", items.join(", "), if items.len() == 1 { "," } else { "" })
            }
            _ => f.write_str(&self.kind()),
        }
    }
}
