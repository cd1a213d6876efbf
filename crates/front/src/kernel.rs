//! A kernel's entry: its arguments become the parameters of the IR's function.

use std::rc::Rc;

use smalti_ir::{Func, Param, Type};

use crate::builtins::make_window;
use crate::diagnostic::{Result, bail};
use crate::lower::{Args, Lowering, parameters, scalar_of};
use crate::syntax::Syntax;
use crate::value::{Tile, Val};
use crate::{Argument, Diagnostic, Handle, Host};

/// Compiles `kernel`, given one argument for each of its parameters, in order.
pub fn compile(host: &mut dyn Host, kernel: Handle, arguments: &[Argument]) -> Result<Func, Diagnostic> {
    let syntax = Rc::new(Syntax::parse(host.source(kernel).map_err(Diagnostic::invalid)?)?);
    let def = syntax.function()?;
    let mut cx = Lowering::new(host, kernel, syntax.clone(), &def.name);
    let mut lower = || {
        if parameters(def).count() != arguments.len() {
            bail!("`{}` has {} parameters, but got {} arguments", def.name, parameters(def).count(), arguments.len());
        }
        let mut args = Args::default();
        for (parameter, argument) in parameters(def).zip(arguments) {
            args.keywords.push((parameter.name().id.clone(), declare(&mut cx, parameter.name(), argument)?));
        }
        cx.run_function(args)
    };
    lower().map_err(|error| error.in_frame(|| syntax.site(def.name.range)))?;
    Ok(cx.func)
}

fn declare(cx: &mut Lowering, name: &str, argument: &Argument) -> Result<Val> {
    match argument {
        Argument::Constant(constant) => cx.import(constant),
        Argument::Value { dtype, divisor } => {
            if !divisor.is_power_of_two() {
                bail!("the divisor of `{name}` must be a power of two, not {divisor}");
            }
            let param = Param { name: name.to_owned(), divisor: *divisor };
            Ok(Tile { value: cx.func.add_param(param, Type::scalar(scalar_of(*dtype)?)), dtype: *dtype }.into())
        }
        Argument::Tuple(items) => declare_all(cx, name, items),
        Argument::Record(class, fields) => {
            let fields = declare_all(cx, name, fields)?;
            cx.record(*class, fields.items().to_vec())
        }
        Argument::Descriptor { base, shape, strides, block_shape, pads_with_nan } => {
            let base = declare(cx, name, base)?;
            let shape = declare_all(cx, &format!("{name}_shape"), shape)?;
            let strides = declare_all(cx, &format!("{name}_stride"), strides)?;
            let window = make_window(cx, [&base, &shape, &strides, &Val::ints(block_shape)], *pads_with_nan)?;
            Ok(Val::Window(Rc::new(window)))
        }
    }
}

fn declare_all(cx: &mut Lowering, name: &str, items: &[Argument]) -> Result<Val> {
    let items = items.iter().enumerate().map(|(index, item)| declare(cx, &format!("{name}_{index}"), item));
    let items = items.collect::<Result<_>>()?;
    cx.tuple(items)
}
