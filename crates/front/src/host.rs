//! What the front end is given, and what it asks of the program that a kernel lives in.

use crate::DType;

/// Names one of a host's objects. The host chooses the numbers, and gives one object the same number every time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(pub u32);

/// A value known at compile time.
#[derive(Clone, Debug, PartialEq)]
pub enum Constant {
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Str(String),
    DType(DType),
    Tuple(Vec<Constant>),
    /// A named tuple or an aggregate: its [`Class`], and the value of each field.
    Record(Handle, Vec<Constant>),
    /// Part of the language, by its dotted path inside the `language` module: `load`, `extra.libdevice`, or the
    /// empty path for the module itself.
    Language(String),
    /// A `@jit` function.
    Function(Handle),
    /// Anything else: a module, an enum member, a helper to call at compile time.
    Object(Handle),
}

/// What a kernel is specialised on, for one of its parameters.
///
/// Each `Value` becomes one parameter of the compiled function, in the order of the kernel's parameters and, within
/// one, in the order of the fields here.
#[derive(Clone, Debug, PartialEq)]
pub enum Argument {
    /// A run-time number or pointer. `divisor` is a power of two that divides the integer, or the address.
    Value {
        dtype: DType,
        divisor: u32,
    },
    Constant(Constant),
    Tuple(Vec<Argument>),
    /// As [`Constant::Record`].
    Record(Handle, Vec<Argument>),
    /// A tensor descriptor made on the host. `base` is a pointer; `shape` and `strides` are integers, each a `Value`
    /// or a `Constant`, one for each axis of `block_shape`. Strides count elements.
    Descriptor {
        base: Box<Argument>,
        shape: Vec<Argument>,
        strides: Vec<Argument>,
        block_shape: Vec<u32>,
        pads_with_nan: bool,
    },
}

/// The class of a named tuple or of an aggregate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Class {
    pub fields: Vec<String>,
    /// The functions that take the instance as their first argument.
    pub methods: Vec<String>,
    pub is_tuple: bool,
}

/// The text of one function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    /// One unindented `def`.
    pub text: String,
    pub file: String,
    /// The line of `file` that holds the first line of `text`, counting from 1.
    pub first_line: u32,
}

/// The choices that change what a kernel's source means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Options {
    /// Whether `assert` and `device_assert` are checked. `TRITON_DEBUG` turns it on too.
    pub debug: bool,
    /// Whether, under `debug`, it is asserted that `+`, `-` and `*` on integers of up to 32 bits do not overflow.
    pub sanitize_overflow: bool,
    /// What `tl.extra.cuda.num_warps()` gives. Without it, that is refused.
    pub warps: Option<u32>,
}

impl Default for Options {
    fn default() -> Self {
        Self { debug: false, sanitize_overflow: true, warps: None }
    }
}

/// The program around a kernel. It is asked only about names in live code, and its errors are sentences for the user.
pub trait Host {
    fn source(&mut self, function: Handle) -> Result<Source, String>;

    /// What `name` means in the closure or the module of `function`, if anything. Python's builtins do not count.
    fn global(&mut self, function: Handle, name: &str) -> Result<Option<Constant>, String>;

    /// The default value of a parameter that has one.
    fn default(&mut self, function: Handle, parameter: &str) -> Result<Constant, String>;

    fn attribute(&mut self, object: Handle, name: &str) -> Result<Option<Constant>, String>;

    fn call(&mut self, object: Handle, args: &[Constant], keywords: &[(&str, Constant)]) -> Result<Constant, String>;

    /// Applies the function `name` of Python's `operator` module to operands of which one is an `Object`.
    fn operator(&mut self, name: &str, operands: &[Constant]) -> Result<Constant, String>;

    /// What `object` is like, if it is the class of a named tuple or of an aggregate.
    fn class(&mut self, _object: Handle) -> Option<Class> {
        None
    }

    /// Whether `object` is a Python function that may work on run-time values: one marked as a builtin, or a method of
    /// an aggregate. It then has a [`source`](Self::source), which is compiled if calling it does not succeed.
    fn is_compilable(&mut self, _object: Handle) -> bool {
        false
    }

    /// The module `language.target_info`, whose functions only the host can answer.
    fn target_info(&mut self) -> Result<Handle, String> {
        Err("`tl.target_info` cannot be evaluated without Python".into())
    }

    /// One of Triton's environment variables, if it is set and not empty.
    fn setting(&mut self, name: &str) -> Option<String> {
        std::env::var(name).ok().filter(|value| !value.is_empty())
    }

    fn options(&mut self) -> Options {
        Options::default()
    }

    /// Shows a line from `static_print`.
    fn print(&mut self, line: &str);
}
