//! A small causal transformer over bytes.

use burn::nn::{
    Embedding, EmbeddingConfig, Initializer, Linear, LinearConfig, RmsNorm, RmsNormConfig,
};
use burn::prelude::*;
use burn::tensor::activation::{relu, softmax};
use lowbit_burn::{Fp8Linear, Recipe};

pub const CONTEXT: usize = 64;
const WIDTH: usize = 128;
const HEADS: usize = 4;
const LAYERS: usize = 2;

/// The one thing that differs between an f32 run and an FP8 run.
#[derive(Module, Debug)]
enum Dense {
    F32(Linear),
    Fp8(Fp8Linear),
}

impl Dense {
    fn new(inputs: usize, outputs: usize, recipe: Option<Recipe>, device: &Device) -> Self {
        let linear = LinearConfig::new(inputs, outputs).init(device);
        match recipe {
            Some(recipe) => Self::Fp8(Fp8Linear::new(linear, recipe)),
            None => Self::F32(linear),
        }
    }

    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        match self {
            Self::F32(layer) => layer.forward(x),
            Self::Fp8(layer) => layer.forward(x),
        }
    }
}

#[derive(Module, Debug)]
struct Block {
    norms: [RmsNorm; 2],
    /// Queries, keys and values together, the output of attention, and the MLP's two layers.
    layers: [Dense; 4],
}

impl Block {
    fn forward(&self, x: Tensor<3>, mask: &Tensor<4>) -> Tensor<3> {
        let ([batch, tokens, _], size) = (x.dims(), WIDTH / HEADS);
        let [project, output, up, down] = &self.layers;
        let all = project.forward(self.norms[0].forward(x.clone()));
        let [queries, keys, values] = [0, 1, 2].map(|part| {
            let part = all.clone().narrow(2, part * WIDTH, WIDTH);
            part.reshape([batch, tokens, HEADS, size]).swap_dims(1, 2)
        });
        let scores = queries.matmul(keys.transpose()) / (size as f32).sqrt() + mask.clone();
        let mixed = softmax(scores, 3).matmul(values).swap_dims(1, 2);
        let x = x + output.forward(mixed.reshape([batch, tokens, WIDTH]));
        x.clone() + down.forward(relu(up.forward(self.norms[1].forward(x))))
    }
}

#[derive(Module, Debug)]
pub struct Transformer {
    bytes: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: Linear,
}

impl Transformer {
    /// With a recipe, every linear layer but the head runs in FP8.
    pub fn new(recipe: Option<Recipe>, device: &Device) -> Self {
        let norm = || RmsNormConfig::new(WIDTH).init(device);
        let small = Initializer::Normal { mean: 0.0, std: 0.1 };
        let table =
            |rows| EmbeddingConfig::new(rows, WIDTH).with_initializer(small.clone()).init(device);
        let block = |_| Block {
            norms: [norm(), norm()],
            layers: [(1, 3), (1, 1), (1, 4), (4, 1)].map(|(inputs, outputs)| {
                Dense::new(inputs * WIDTH, outputs * WIDTH, recipe, device)
            }),
        };
        Self {
            bytes: table(256),
            positions: table(CONTEXT),
            blocks: (0..LAYERS).map(block).collect(),
            norm: norm(),
            head: LinearConfig::new(WIDTH, 256).init(device),
        }
    }

    /// The logits of the byte after each of `[batch, CONTEXT]`.
    pub fn forward(&self, bytes: Tensor<2, Int>) -> Tensor<3> {
        let mask = Tensor::<2>::full([CONTEXT, CONTEXT], -1e9, &bytes.device()).triu(1).unsqueeze();
        let x = self.bytes.forward(bytes) + self.positions.weight.val().unsqueeze();
        let x = self.blocks.iter().fold(x, |x, block| block.forward(x, &mask));
        self.head.forward(self.norm.forward(x))
    }
}
