//! Views whose element is a type. They have the methods of [`AnyView`] and [`AnyViewMut`], which
//! hold the format as a comptime value, so Rust compiles those methods once for all elements.

use super::{AnyView, AnyViewMut};
use cubecl::prelude::*;
use lowbit_formats::Element;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

/// A kernel's argument whose element type has been checked to be `E`.
pub struct Typed<T, E> {
    argument: T,
    /// What keeps the launch's other arguments from conflicting with this one.
    _hold: Box<dyn Send + Sync>,
    element: PhantomData<E>,
}

impl<T, E> Typed<T, E> {
    /// Wraps an argument whose codes are of type `E`. `hold` is dropped once it joins a launch.
    pub fn new(argument: T, hold: impl Send + Sync + 'static) -> Self {
        Self { argument, _hold: Box::new(hold), element: PhantomData }
    }
}

/// A tensor of element `E`, plain or quantized, that a kernel reads. See [`AnyView`] for its methods.
pub type View<E> = Typed<AnyView, E>;

/// A tensor of element `E`, plain or quantized, that a kernel writes. See [`AnyViewMut`] for its methods.
pub type ViewMut<E> = Typed<AnyViewMut, E>;

impl<T: CubeType, E> CubeType for Typed<T, E> {
    type ExpandType = T::ExpandType;
}

impl<T: LaunchArg, E: Element> LaunchArg for Typed<T, E> {
    type RuntimeArg = Typed<T::RuntimeArg, E>;
    type CompilationArg = T::CompilationArg;

    fn register(arg: Self::RuntimeArg, launcher: &mut KernelLauncher) -> Self::CompilationArg {
        T::register(arg.argument, launcher)
    }

    fn expand(arg: &Self::CompilationArg, builder: &mut KernelBuilder) -> T::ExpandType {
        T::expand(arg, builder)
    }
}

impl<T, E> Deref for Typed<T, E> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.argument
    }
}

impl<T, E> DerefMut for Typed<T, E> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.argument
    }
}
