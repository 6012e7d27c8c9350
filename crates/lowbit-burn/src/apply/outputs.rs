//! The results of an operation as Burn's tensors.

use crate::bridge::{Declared, attach, try_burn_type};
use crate::{Error, QuantizedTensor, Result};
use burn::backend::DispatchTensor;
use burn::tensor::{DType, Int, Tensor};
use lowbit::{Packing, Spec, Value};
use std::fmt;
use std::vec::IntoIter;

/// The results of [`apply`](crate::apply): a float tensor, an `Int` tensor or a [`QuantizedTensor`],
/// or a tuple of results. An `Int` tensor is `u32` or `u8`. A result with no axes has the shape `[1]`.
pub trait Outputs: Sized {
    #[doc(hidden)]
    fn append_kinds(kinds: &mut Vec<Kind>);

    #[doc(hidden)]
    fn take(results: &mut Results) -> Result<Self>;
}

/// The Rust type of a result, with its rank.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Float(usize),
    Int(usize),
    Quantized(usize),
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(rank) => write!(f, "Tensor<{rank}>"),
            Self::Int(rank) => write!(f, "Tensor<{rank}, Int>"),
            Self::Quantized(rank) => write!(f, "QuantizedTensor<{rank}>"),
        }
    }
}

/// How Burn holds one result.
#[derive(Clone, PartialEq)]
pub(super) enum Storage {
    Plain(Declared),
    Packed(Packing),
}

/// Burn has no tensor without axes.
fn burn_shape(shape: &[usize]) -> Vec<usize> {
    if shape.is_empty() { vec![1] } else { shape.to_vec() }
}

impl Storage {
    /// The storage of each result, if together they are an `R`.
    pub fn of_all<R: Outputs>(op: &'static str, specs: &[Spec]) -> Result<Vec<Self>> {
        let of = |(output, spec): (usize, &Spec)| match spec.scheme() {
            Some(scheme) => Ok(Self::Packed(Packing::new(scheme, spec.shape())?)),
            None => match try_burn_type(spec.dtype()) {
                Some(dtype) => Ok(Self::Plain(Declared { shape: burn_shape(spec.shape()), dtype })),
                None => Err(Error::NoBurnType { op, output, dtype: spec.dtype() }),
            },
        };
        let all = specs.iter().enumerate().map(of).collect::<Result<Vec<_>>>()?;
        let (found, mut asked): (Vec<_>, _) = (all.iter().map(Self::kind).collect(), Vec::new());
        R::append_kinds(&mut asked);
        if found != asked {
            let list =
                |it: Vec<Kind>| it.iter().map(Kind::to_string).collect::<Vec<_>>().join(", ");
            return Err(Error::Results { op, found: list(found), asked: list(asked) });
        }
        Ok(all)
    }

    fn kind(&self) -> Kind {
        match self {
            Self::Plain(plain) if plain.dtype.is_float() => Kind::Float(plain.shape.len()),
            Self::Plain(plain) => Kind::Int(plain.shape.len()),
            Self::Packed(packing) => Kind::Quantized(packing.shape().len()),
        }
    }

    /// The tensors that hold it.
    pub fn parts(&self) -> Vec<Declared> {
        let words = |words| Declared { shape: vec![words], dtype: DType::U32 };
        match self {
            Self::Plain(plain) => vec![plain.clone()],
            Self::Packed(packing) => packing.words().into_iter().map(words).collect(),
        }
    }

    /// The parts of all the results. Fusion trusts what was declared, so they are held to it.
    pub fn pack_all(all: &[Self], values: Vec<Value>) -> lowbit::Result<Vec<lowbit::Tensor>> {
        let changed = || {
            let why = "the shapes or types of an operation's results depend on its inputs' strides";
            lowbit::Error::Shape(format!("{why}, which Burn does not give in advance"))
        };
        if all.len() != values.len() {
            return Err(changed());
        }
        let mut parts = Vec::new();
        for pair in all.iter().zip(values) {
            match pair {
                (Self::Packed(packing), Value::Quantized(it)) => parts.extend(packing.pack(&it)?),
                (Self::Plain(Declared { shape, dtype }), Value::Tensor(it))
                    if burn_shape(it.shape()) == *shape
                        && try_burn_type(it.dtype()) == Some(*dtype) =>
                {
                    parts.push(it.reshape(shape.clone())?);
                }
                _ => return Err(changed()),
            }
        }
        Ok(parts)
    }
}

/// The results that have not been taken yet. Their kinds have been checked.
pub struct Results {
    pub(super) storage: IntoIter<Storage>,
    pub(super) parts: IntoIter<DispatchTensor>,
    /// An input that has autodiff on, and needs no gradient.
    pub(super) in_autodiff: Option<DispatchTensor>,
}

impl Results {
    fn next_plain(&mut self) -> DispatchTensor {
        self.storage.next().and(self.parts.next()).expect("the results were counted")
    }
}

impl<const D: usize> Outputs for Tensor<D> {
    fn append_kinds(kinds: &mut Vec<Kind>) {
        kinds.push(Kind::Float(D));
    }

    fn take(results: &mut Results) -> Result<Self> {
        let tensor = Tensor::from_dispatch(results.next_plain());
        attach(tensor, [results.in_autodiff.clone()], |_| Ok([None]))
    }
}

impl<const D: usize> Outputs for Tensor<D, Int> {
    fn append_kinds(kinds: &mut Vec<Kind>) {
        kinds.push(Kind::Int(D));
    }

    fn take(results: &mut Results) -> Result<Self> {
        Ok(Tensor::from_dispatch(results.next_plain()))
    }
}

impl<const D: usize> Outputs for QuantizedTensor<D> {
    fn append_kinds(kinds: &mut Vec<Kind>) {
        kinds.push(Kind::Quantized(D));
    }

    fn take(results: &mut Results) -> Result<Self> {
        let Some(Storage::Packed(packing)) = results.storage.next() else {
            unreachable!("the kinds of the results were checked");
        };
        let parts = results.parts.by_ref().take(packing.words().len());
        Ok(Self::from_dispatch(packing, parts))
    }
}

/// Implements [`Outputs`] for a tuple, and for each shorter one.
macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first: Outputs, $($rest: Outputs),*> Outputs for ($first, $($rest),*) {
            fn append_kinds(kinds: &mut Vec<Kind>) {
                $first::append_kinds(kinds);
                $($rest::append_kinds(kinds);)*
            }

            fn take(results: &mut Results) -> Result<Self> {
                Ok(($first::take(results)?, $($rest::take(results)?),*))
            }
        }
        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H);
