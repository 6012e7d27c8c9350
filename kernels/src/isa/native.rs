//! An IR op that carries C++ text, which is how kernels reach instructions that CubeCL lacks.
//! In the text, `@0@`, `@1@` and so on stand for the operands.

use cubecl::ir::{
    AddressSpace, Scope,
    interfaces::side_effects::{MemoryEffect, MemoryEffectsOp},
    prelude::*,
    types::PointerType,
};
use cubecl::{intrinsic, prelude::*};
use cubecl_cpp::{
    shared::{CppValue, OpToCPP},
    target::Shared as AnyCpp,
};
use pliron::{
    builtin::attributes::{StringAttr, UnitAttr},
    opts::dce::SideEffects,
};

/// A pure expression, unless it is marked as ordered. An ordered one keeps its place, and may touch
/// shared memory and whatever its operands point to, but only reads global memory.
#[pliron_op(
    name = "lowbit.native",
    format,
    attributes = (lowbit_native_text: StringAttr, lowbit_native_ordered: UnitAttr),
    verifier = "succ"
)]
struct NativeOp;

#[op_interface_impl]
impl SideEffects for NativeOp {
    fn has_side_effects(&self, ctx: &Context) -> bool {
        self.get_attr_lowbit_native_ordered(ctx).is_some()
    }
}

/// When a launch fails, CubeCL spoils each buffer that it may have written. So these effects must
/// never claim a write to an input.
#[op_interface_impl]
impl MemoryEffectsOp for NativeOp {
    fn memory_effects(&self, ctx: &Context) -> Vec<MemoryEffect> {
        use MemoryEffect::*;
        if !self.has_side_effects(ctx) {
            return vec![];
        }
        let mut effects =
            vec![ReadAllInSpace(AddressSpace::Shared), WriteAllInSpace(AddressSpace::Shared)];
        for operand in self.get_operation().deref(ctx).operands() {
            match operand
                .get_type(ctx)
                .deref(ctx)
                .downcast_ref::<PointerType>()
                .map(|it| it.address_space)
            {
                Some(AddressSpace::Global(_)) => effects.push(Read(operand)),
                Some(_) => effects.extend([Read(operand), Write(operand)]),
                None => {}
            }
        }
        effects
    }
}

#[op_interface_impl]
impl OpToCPP<AnyCpp> for NativeOp {
    fn to_cpp(&self, ctx: &Context) -> String {
        let op = self.get_operation().deref(ctx);
        let template = self.get_attr_lowbit_native_text(ctx).expect("`new_op` sets the text");
        let text =
            op.operands().enumerate().fold(template.as_str().to_owned(), |text, (i, operand)| {
                text.replace(&format!("@{i}@"), operand.name(ctx).as_ref())
            });
        match op.results().next() {
            Some(result) => format!("{} = {text};\n", result.fmt_left(ctx)),
            None => format!("{text}\n"),
        }
    }
}

fn new_op(scope: &Scope, text: String, results: Vec<TypeHandle>, operands: Vec<Value>) -> NativeOp {
    let ctx = scope.ctx_mut();
    let op = NativeOp {
        op: Operation::new(ctx, NativeOp::get_concrete_op_info(), results, operands, vec![], 0),
    };
    op.set_attr_lowbit_native_text(ctx, text.into());
    op
}

fn ordered(scope: &Scope, op: NativeOp) -> NativeOp {
    op.set_attr_lowbit_native_ordered(scope.ctx_mut(), UnitAttr::new());
    op
}

/// Places text above the kernel's signature.
pub(super) fn prologue(scope: &Scope, text: String) {
    ordered(scope, new_op(scope, text, vec![], vec![]))
        .get_operation()
        .insert_before(scope.ctx(), scope.state().entry_func.get_operation());
}

/// Appends a pure expression of type `T`.
pub(super) fn expression<T: CubePrimitive>(
    scope: &Scope,
    text: String,
    operands: Vec<Value>,
) -> NativeExpand<T> {
    let op = new_op(scope, text, vec![T::__expand_as_type(scope)], operands);
    scope.register(&op);
    op.get_operation().deref(scope.ctx()).get_result(0).into()
}

/// Appends a statement.
pub(super) fn statement(scope: &Scope, text: String, operands: Vec<Value>) {
    scope.register(&ordered(scope, new_op(scope, text, vec![], operands)));
}

/// The value of `text`, which may differ each time that it runs.
#[cube]
pub(super) fn poll(#[comptime] text: String, operands: &Sequence<u32>) -> u32 {
    intrinsic!(|scope| {
        let operands = operands.iter_cloned().map(|operand| operand.read_value(scope)).collect();
        let op = ordered(scope, new_op(scope, text, vec![u32::__expand_as_type(scope)], operands));
        scope.register(&op);
        op.get_operation().deref(scope.ctx()).get_result(0).into()
    })
}

/// The value of `text` on these operands.
#[cube]
pub(super) fn apply<In: CubePrimitive, Out: CubePrimitive>(
    #[comptime] text: String,
    operands: &Sequence<In>,
) -> Out {
    intrinsic!(|scope| {
        let operands = operands.iter_cloned().map(|operand| operand.read_value(scope)).collect();
        expression(scope, text, operands)
    })
}

/// The value of `text` on one operand.
#[cube]
pub(super) fn unary<In: CubePrimitive, Out: CubePrimitive>(#[comptime] text: String, a: In) -> Out {
    intrinsic!(|scope| expression(scope, text, vec![a.read_value(scope)]))
}

/// The value of `text` on two operands.
#[cube]
pub(super) fn binary<In: CubePrimitive, Out: CubePrimitive>(
    #[comptime] text: String,
    a: In,
    b: In,
) -> Out {
    intrinsic!(|scope| expression(scope, text, vec![a.read_value(scope), b.read_value(scope)]))
}

/// Runs `text`, which has no operands.
#[cube]
pub(super) fn run(#[comptime] text: String) {
    intrinsic!(|scope| statement(scope, text, vec![]))
}

/// Runs `text` on two operands.
#[cube]
pub(super) fn run_on(#[comptime] text: String, a: u32, b: u32) {
    intrinsic!(|scope| statement(scope, text, vec![a.read_value(scope), b.read_value(scope)]))
}
