//! Named tuples and aggregate classes.

use std::rc::Rc;

use super::{Args, Lowering};
use crate::diagnostic::{Result, bail};
use crate::value::{Record, Val};
use crate::{Class, Constant, Diagnostic, Handle};

const UNSET: Val = Val::Unbound("`__init__` has not set it");

impl Lowering<'_> {
    pub fn record(&mut self, class: Handle, values: Vec<Val>) -> Result<Val> {
        let Some(layout) = self.host.class(class).filter(|layout| layout.fields.len() == values.len()) else {
            bail!("these {} values are not those of a named tuple or an aggregate", values.len());
        };
        let values = self.tuple(values)?.items().into();
        Ok(Val::Record(Rc::new(Record { class, layout: Rc::new(layout), values })))
    }

    /// Calls the class.
    pub(super) fn construct(&mut self, class: Handle, layout: &Class, mut args: Args) -> Result<Val> {
        let initializer = self.attribute(&Val::Object(class), "__init__")?;
        let initializer = match initializer {
            _ if layout.is_tuple => return self.arrange_fields(class, args),
            Val::Function(function) => function,
            Val::Object(function) if self.host.is_compilable(function) => function,
            _ => {
                let names: Vec<_> = layout.fields.iter().map(String::as_str).collect();
                let values = args.arrange(&names, names.len())?.into_iter().map(|value| value.unwrap_or(UNSET));
                return self.record(class, values.collect()).and_then(complete);
            }
        };
        args.positional.insert(0, self.record(class, vec![UNSET; layout.fields.len()])?);
        self.initialize(initializer, args).and_then(complete)
    }

    /// Lets Python match a named tuple's arguments to its fields and supply the defaults, given a label for each.
    fn arrange_fields(&mut self, class: Handle, args: Args) -> Result<Val> {
        let values: Vec<_> = args.positional.iter().chain(args.keywords.iter().map(|(_, value)| value)).collect();
        let labels: Vec<_> = (0..values.len()).map(|position| Constant::Str(format!("\0{position}"))).collect();
        let (positional, named) = labels.split_at(args.positional.len());
        let keywords: Vec<_> = args.keywords.iter().map(|(name, _)| name.as_str()).zip(named.iter().cloned()).collect();
        let Constant::Record(class, fields) =
            self.host.call(class, positional, &keywords).map_err(Diagnostic::invalid)?
        else {
            bail!("the class of a named tuple must make a named tuple");
        };
        let fields = fields.iter().map(|field| match labels.iter().position(|label| label == field) {
            Some(position) => Ok(values[position].clone()),
            None => self.import(field),
        });
        let fields = fields.collect::<Result<_>>()?;
        self.record(class, fields)
    }

    pub(super) fn record_attribute(&mut self, record: &Rc<Record>, name: &str) -> Result<Option<Val>> {
        if let Some(position) = record.position(name) {
            return match &record.values[position] {
                Val::Unbound(reason) => bail!("`{name}` has no value here: {reason}"),
                value => Ok(Some(value.clone())),
            };
        }
        let member = self.host.attribute(record.class, name).map_err(Diagnostic::invalid)?;
        match member {
            Some(_) if record.layout.methods.iter().any(|method| method == name) => {
                Ok(Some(Val::Method(Rc::new(Val::Record(record.clone())), name.into())))
            }
            _ => member.map(|member| self.import(&member)).transpose(),
        }
    }
}

impl Record {
    fn position(&self, field: &str) -> Option<usize> {
        self.layout.fields.iter().position(|name| name == field)
    }

    pub(super) fn with_field(&self, field: &str, value: Val) -> Result<Vec<Val>> {
        let Some(position) = self.position(field) else {
            bail!("there is no field `{field}`"; help "declare it in the class, with an annotation");
        };
        let mut values = self.values.to_vec();
        values[position] = value;
        Ok(values)
    }
}

fn complete(value: Val) -> Result<Val> {
    if let Val::Record(record) = &value
        && let Some(position) = record.values.iter().position(|field| matches!(field, Val::Unbound(_)))
    {
        bail!("the field `{}` is given no value", record.layout.fields[position]);
    }
    Ok(value)
}
