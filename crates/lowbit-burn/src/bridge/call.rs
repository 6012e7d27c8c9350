//! A call of [`apply`](crate::apply), as the backends see it.

use super::Kernel;
use burn::backend::DispatchDevice;
use burn::tensor::DType;
use lowbit::Spec;
use std::any::Any;
use std::sync::Arc;

/// An operation whose results are known before it runs.
#[cfg_attr(not(feature = "cube"), expect(dead_code, reason = "Flex only runs the kernel"))]
pub(crate) struct Call {
    /// What Burn's fusion logs call it.
    pub name: &'static str,
    pub kernel: Box<Kernel>,
    pub results: Vec<Declared>,
    pub signature: Signature,
}

/// A tensor that is promised to Burn.
#[derive(Clone, PartialEq)]
pub(crate) struct Declared {
    pub shape: Vec<usize>,
    pub dtype: DType,
}

/// What decides whether a call can run, apart from its inputs' strides.
#[derive(Clone)]
pub(crate) struct Signature {
    pub op: Arc<dyn AnyOp>,
    pub inputs: Vec<Spec>,
    pub device: DispatchDevice,
}

impl PartialEq for Signature {
    fn eq(&self, other: &Self) -> bool {
        self.op.equals(&*other.op) && self.inputs == other.inputs && self.device == other.device
    }
}

/// An operation that can be compared with one of any type.
pub(crate) trait AnyOp: Any + Send + Sync {
    fn equals(&self, other: &dyn AnyOp) -> bool;
}

impl<O: lowbit::Op + PartialEq + Any + Send + Sync> AnyOp for O {
    fn equals(&self, other: &dyn AnyOp) -> bool {
        (other as &dyn Any).downcast_ref() == Some(self)
    }
}
