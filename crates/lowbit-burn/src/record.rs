//! Quantized tensors as Burn modules. The format is part of each parameter's path, so Burn itself
//! refuses a record of another one, and names both.

use crate::QuantizedTensor;
use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
    Param,
};
use burn::tensor::{Device, Int, Tensor};
use lowbit::Global;

const VERSION: u32 = 1;
const PARTS: [&str; 3] = ["codes", "scales", "global"];
const CONTAINER: &str = "Struct:QuantizedTensor";

type Part = Param<Tensor<1, Int>>;

impl<const D: usize> QuantizedTensor<D> {
    /// All that decides what the words mean, as in `lowbit1_e2m1_1x32_e8m0_64x256`. The rule that
    /// chose the scales does not.
    fn format_tag(&self) -> String {
        let scheme = self.scheme();
        let (block, scale) = (scheme.block(), scheme.scale_dtype());
        let divided = if scheme.global() == Some(Global::Divides) { "divided" } else { "" };
        let shape = self.dims().map(|size| size.to_string()).join("x");
        format!("lowbit{VERSION}_{}_{block}_{scale}{divided}_{shape}", scheme.element())
    }

    fn map_parts(self, change: impl FnMut(Part) -> Part) -> Self {
        Self { parts: self.parts.into_iter().map(change).collect(), ..self }
    }
}

impl<const D: usize> Module for QuantizedTensor<D> {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        let tag = self.format_tag();
        visitor.enter_module(&tag, CONTAINER);
        for (name, part) in PARTS.iter().zip(&self.parts) {
            visitor.enter_module(name, CONTAINER);
            visitor.visit_int(part);
            visitor.exit_module(name, CONTAINER);
        }
        visitor.exit_module(&tag, CONTAINER);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let (tag, mut names) = (self.format_tag(), PARTS.iter());
        mapper.enter_module(&tag, CONTAINER);
        let mapped = self.map_parts(|part| {
            let name = names.next().expect("there are at most three parts");
            mapper.enter_module(name, CONTAINER);
            let part = mapper.map_int(part);
            mapper.exit_module(name, CONTAINER);
            part
        });
        mapper.exit_module(&tag, CONTAINER);
        mapped
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.parts.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        self.map_parts(|part| part.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.map_parts(|part| part.to_device(device))
    }

    fn train(self) -> Self {
        self.map_parts(Module::train)
    }

    fn valid(&self) -> Self {
        self.clone().map_parts(|part| part.valid())
    }

    fn materialize(self) -> Self {
        self
    }
}

impl<const D: usize> ModuleDisplayDefault for QuantizedTensor<D> {
    fn content(&self, content: Content) -> Option<Content> {
        content.add_formatted(&self.packing).optional()
    }
}

impl<const D: usize> ModuleDisplay for QuantizedTensor<D> {}
