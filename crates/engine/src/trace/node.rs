//! A node's inputs and attributes, as an operator asks for them.

use std::cell::RefCell;

use super::value::Value;
use crate::onnx::{Attribute, Node};
use crate::{Array, Error, Result};

pub struct Call<'a> {
    node: &'a Node,
    pub opset: i64,
    inputs: Vec<Option<Value>>,
    /// An attribute that its operator did not ask for might change the result, so it is refused.
    is_read: RefCell<Vec<bool>>,
}

impl<'a> Call<'a> {
    pub fn new(node: &'a Node, opset: i64, inputs: Vec<Option<Value>>) -> Self {
        Self { node, opset, inputs, is_read: vec![false; node.attributes.len()].into() }
    }

    pub fn operator(&self) -> &'a str {
        &self.node.operator
    }

    pub fn outputs(&self) -> usize {
        self.node.outputs.len()
    }

    pub fn optional(&self, position: usize) -> Option<&Value> {
        self.inputs.get(position)?.as_ref()
    }

    pub fn input(&self, position: usize) -> Result<&Value> {
        self.optional(position).ok_or_else(|| Error::Model(format!("its input {position} is missing")))
    }

    /// One at least.
    pub fn inputs(&self) -> Result<Vec<&Value>> {
        (0..self.inputs.len().max(1)).map(|position| self.input(position)).collect()
    }

    fn attribute<T>(&self, name: &str, read: impl Fn(&'a Attribute) -> Option<T>) -> Result<Option<T>> {
        let Some(position) = self.node.attributes.iter().position(|(given, _)| given == name) else { return Ok(None) };
        self.is_read.borrow_mut()[position] = true;
        read(&self.node.attributes[position].1)
            .map(Some)
            .ok_or_else(|| Error::Model(format!("its attribute {name} has the wrong type")))
    }

    /// For an attribute that changes nothing here.
    pub fn ignore(&self, names: &[&str]) {
        names.iter().for_each(|name| drop(self.attribute(name, Some)));
    }

    pub fn optional_int(&self, name: &str) -> Result<Option<i64>> {
        self.attribute(name, |it| if let Attribute::Int(value) = it { Some(*value) } else { None })
    }

    pub fn int(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.optional_int(name)?.unwrap_or(default))
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name, default.into())? != 0)
    }

    pub fn optional_float(&self, name: &str) -> Result<Option<f64>> {
        self.attribute(name, |it| if let Attribute::Float(value) = it { Some(*value) } else { None })
    }

    pub fn float(&self, name: &str, default: f32) -> Result<f64> {
        Ok(self.optional_float(name)?.unwrap_or(default.into()))
    }

    /// One of `allowed`, of which the first is the default.
    pub fn choice(&self, name: &str, allowed: &[&'static str]) -> Result<&'static str> {
        let given =
            self.attribute(name, |it| if let Attribute::Text(text) = it { Some(text.as_str()) } else { None })?;
        let known = allowed.iter().copied().find(|&known| given.is_none_or(|given| given == known));
        known.ok_or_else(|| Error::Model(format!("{name}={:?} is not supported", given.unwrap_or_default())))
    }

    pub fn ints(&self, name: &str) -> Result<Option<Vec<i64>>> {
        self.attribute(name, |it| if let Attribute::Ints(values) = it { Some(values.clone()) } else { None })
    }

    pub fn floats(&self, name: &str) -> Result<Option<&'a [f64]>> {
        self.attribute(name, |it| if let Attribute::Floats(values) = it { Some(&values[..]) } else { None })
    }

    pub fn tensor(&self, name: &str) -> Result<Option<&'a Array>> {
        self.attribute(name, |it| if let Attribute::Tensor(array) = it { Some(array) } else { None })
    }

    pub fn expect_all_read(&self) -> Result<()> {
        let unread = self.is_read.borrow().iter().position(|is_read| !is_read);
        unread.map_or(Ok(()), |position| {
            Err(Error::Model(format!("its attribute {:?} is not supported", self.node.attributes[position].0)))
        })
    }
}

/// An axis that may count from the end.
pub fn axis_of(axis: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    ensure!((-rank..rank).contains(&axis), "there is no axis {axis} among {rank}");
    Ok(axis.rem_euclid(rank) as usize)
}

/// Whether each axis is listed. None may be so twice.
pub fn axes_of(axes: &[i64], rank: usize) -> Result<Vec<bool>> {
    let mut is_listed = vec![false; rank];
    for &axis in axes {
        ensure!(!std::mem::replace(&mut is_listed[axis_of(axis, rank)?], true), "the axis {axis} is given twice");
    }
    Ok(is_listed)
}

pub fn sizes_of(numbers: &[i64]) -> Result<Vec<u64>> {
    ensure!(numbers.iter().all(|size| (0..1 << 30).contains(size)), "{numbers:?} must be from 0 to below 2**30");
    Ok(numbers.iter().map(|&size| size as u64).collect())
}
