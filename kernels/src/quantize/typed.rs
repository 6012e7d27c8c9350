//! A quantized output whose element is a type, for users' kernels.

use super::{Quantizer, QuantizerExpand, QuantizerLaunch};
use cubecl::prelude::*;
use lowbit_formats::Element;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

/// A [`Quantizer`] of element `E`. The element's format is a comptime value inside it, so the
/// methods are compiled once for all elements.
pub struct BlockOutput<E>(Quantizer, PhantomData<E>);

/// [`BlockOutput`], as a launch argument.
pub struct BlockOutputArg<E>(QuantizerLaunch, PhantomData<E>);

impl<E> BlockOutputArg<E> {
    /// Wraps a quantizer whose scheme has element `E`.
    pub fn new(quantizer: QuantizerLaunch) -> Self {
        Self(quantizer, PhantomData)
    }
}

impl<E> CubeType for BlockOutput<E> {
    type ExpandType = QuantizerExpand;
}

impl<E: Element> LaunchArg for BlockOutput<E> {
    type RuntimeArg = BlockOutputArg<E>;
    type CompilationArg = <Quantizer as LaunchArg>::CompilationArg;

    fn register(arg: BlockOutputArg<E>, launcher: &mut KernelLauncher) -> Self::CompilationArg {
        Quantizer::register(arg.0, launcher)
    }

    fn expand(arg: &Self::CompilationArg, builder: &mut KernelBuilder) -> QuantizerExpand {
        Quantizer::expand(arg, builder)
    }
}

impl<E> Deref for BlockOutput<E> {
    type Target = Quantizer;

    fn deref(&self) -> &Quantizer {
        &self.0
    }
}

impl<E> DerefMut for BlockOutput<E> {
    fn deref_mut(&mut self) -> &mut Quantizer {
        &mut self.0
    }
}
