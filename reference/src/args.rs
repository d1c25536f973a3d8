//! The nested values that pass between modules.

use std::{any::Any, rc::Rc};

use tch::{Device, Tensor};

use crate::{ErrorKind, Result};

/// An argument or a result: tensors, in any nesting of containers.
#[derive(Debug)]
pub enum Arg {
    /// A tensor.
    Tensor(Tensor),
    /// A tuple.
    Tuple(Vec<Arg>),
    /// A list.
    List(Vec<Arg>),
    /// A dictionary, in insertion order.
    Dict(Vec<(String, Arg)>),
    /// The name of a record type, and its fields.
    Named(String, Vec<(String, Arg)>),
    /// Anything else. It is passed on untouched.
    Opaque(Rc<dyn Any>),
}

/// The arguments of one call.
#[derive(Debug, Default)]
pub struct Args {
    /// Those given by position.
    pub positional: Vec<Arg>,
    /// Those given by name.
    pub keyword: Vec<(String, Arg)>,
}

type Visitor<'a> = &'a dyn Fn(&Tensor) -> Result<Tensor>;

fn map_items(items: &[Arg], f: Visitor) -> Result<Vec<Arg>> {
    items.iter().map(|item| item.map(f)).collect()
}

fn map_fields(fields: &[(String, Arg)], f: Visitor) -> Result<Vec<(String, Arg)>> {
    fields.iter().map(|(name, item)| Ok((name.clone(), item.map(f)?))).collect()
}

fn first(tensors: Vec<&Tensor>) -> Result<&Tensor> {
    Ok(tensors.first().ok_or(ErrorKind::Usage("expected a tensor, but there is none"))?)
}

impl Arg {
    /// Every tensor, depth first.
    pub fn tensors(&self) -> Vec<&Tensor> {
        match self {
            Self::Tensor(tensor) => vec![tensor],
            Self::Tuple(items) | Self::List(items) => items.iter().flat_map(Self::tensors).collect(),
            Self::Dict(fields) | Self::Named(_, fields) => {
                fields.iter().flat_map(|(_, item)| item.tensors()).collect()
            }
            Self::Opaque(_) => Vec::new(),
        }
    }

    /// The first tensor.
    pub fn tensor(&self) -> Result<&Tensor> {
        first(self.tensors())
    }

    fn map(&self, f: Visitor) -> Result<Self> {
        Ok(match self {
            Self::Tensor(tensor) => Self::Tensor(f(tensor)?),
            Self::Tuple(items) => Self::Tuple(map_items(items, f)?),
            Self::List(items) => Self::List(map_items(items, f)?),
            Self::Dict(fields) => Self::Dict(map_fields(fields, f)?),
            Self::Named(class, fields) => Self::Named(class.clone(), map_fields(fields, f)?),
            Self::Opaque(value) => Self::Opaque(value.clone()),
        })
    }
}

impl Args {
    /// Every argument, the positional ones first.
    pub fn iter(&self) -> impl Iterator<Item = &Arg> {
        self.positional.iter().chain(self.keyword.iter().map(|(_, arg)| arg))
    }

    /// Every tensor, depth first.
    pub fn tensors(&self) -> Vec<&Tensor> {
        self.iter().flat_map(Arg::tensors).collect()
    }

    /// The first tensor.
    pub fn tensor(&self) -> Result<&Tensor> {
        first(self.tensors())
    }

    /// The same containers, with `f` of each tensor in them.
    pub fn map(&self, f: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self { positional: map_items(&self.positional, &f)?, keyword: map_fields(&self.keyword, &f)? })
    }

    pub(crate) fn moved_to(self, device: Device) -> Result<Self> {
        self.map(|tensor| Ok(tensor.f_to_device(device)?))
    }
}

impl From<Tensor> for Arg {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl<T: Into<Arg>> From<T> for Args {
    fn from(arg: T) -> Self {
        Self { positional: vec![arg.into()], keyword: Vec::new() }
    }
}
