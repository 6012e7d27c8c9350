//! The Llama architecture for one sequence, with a key-value cache.

use crate::Result;
use crate::config::Config;
use crate::weights::{Precision, Projection, Weights};
use burn::module::Param;
use burn::nn::Linear;
use burn::prelude::*;
use burn::tensor::activation::{silu, softmax};

struct Layer {
    norms: [Tensor<1>; 2],
    /// The query, key, value and output of attention, then the gate, up and down of the MLP.
    projections: [Projection; 7],
}

pub struct Llama {
    pub config: Config,
    frequencies: Vec<f32>,
    embedding: Tensor<2>,
    layers: Vec<Layer>,
    norm: Tensor<1>,
    head: Projection,
}

/// Each layer's keys and values so far, as `[head, token, value]`.
#[derive(Default)]
pub struct Cache {
    layers: Vec<[Tensor<3>; 2]>,
    len: usize,
}

/// What every layer needs to know of where the new tokens lie.
struct Positions {
    cos: Tensor<3>,
    sin: Tensor<3>,
    /// Added to scores, to hide later tokens. One token has none.
    mask: Option<Tensor<3>>,
}

impl Positions {
    /// Turns each value of a head's first half with its partner in the second.
    fn rotate(&self, x: Tensor<3>) -> Tensor<3> {
        let [heads, tokens, size] = x.dims();
        let halves = x.clone().reshape([heads * tokens, 2, size / 2]);
        x * self.cos.clone() + halves.flip([1]).reshape([heads, tokens, size]) * self.sin.clone()
    }
}

impl Llama {
    pub fn load(config: Config, weights: &Weights, precision: Precision) -> Result<Self> {
        let embedding: Tensor<2> = weights.tensor("model.embed_tokens.weight")?;
        let (width, size) = (embedding.dims()[1], config.head_size());
        let (queries, keys) = (config.num_attention_heads * size, config.key_heads() * size);
        let layer = |index| -> Result<Layer> {
            let name = |part| format!("model.layers.{index}.{part}");
            let load = |part| weights.projection(&name(part), precision);
            let projections = [
                load("self_attn.q_proj")?,
                load("self_attn.k_proj")?,
                load("self_attn.v_proj")?,
                load("self_attn.o_proj")?,
                load("mlp.gate_proj")?,
                load("mlp.up_proj")?,
                load("mlp.down_proj")?,
            ];
            let found = [0, 1, 2, 3].map(|part| projections[part].dims());
            if found != [[width, queries], [width, keys], [width, keys], [queries, width]] {
                return Err(format!("layer {index} has {found:?}, unlike its config").into());
            }
            let first = weights.tensor(&name("input_layernorm.weight"))?;
            let second = weights.tensor(&name("post_attention_layernorm.weight"))?;
            Ok(Layer { norms: [first, second], projections })
        };
        // Like `lowbit quantize`, this leaves the head alone: it is the most sensitive layer.
        let head = if weights.has("lm_head.weight") {
            weights.projection("lm_head", Precision::Stored)?
        } else {
            let weight = Param::from_tensor(embedding.clone().transpose());
            Projection::Plain(Linear { weight, bias: None })
        };
        Ok(Self {
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: weights.tensor("model.norm.weight")?,
            frequencies: config.frequencies()?,
            config,
            embedding,
            head,
        })
    }

    /// The bytes that the layers' weights take.
    pub fn size_bytes(&self) -> usize {
        self.layers.iter().flat_map(|layer| &layer.projections).map(Projection::size_bytes).sum()
    }

    fn normalize(&self, x: Tensor<2>, weight: &Tensor<1>) -> Tensor<2> {
        let size = (x.clone().square().mean_dim(1) + self.config.rms_norm_eps).sqrt();
        x / size * weight.clone().unsqueeze()
    }

    fn positions(&self, first: usize, tokens: usize) -> Positions {
        let table = |values: Vec<f32>, rows: usize| {
            let cols = values.len() / rows;
            Tensor::from_data(TensorData::new(values, [1, rows, cols]), &self.embedding.device())
        };
        let turns = |of: fn(f32) -> f32| {
            let row = |position: usize| {
                let angles = self.frequencies.iter().map(move |it| it * position as f32);
                angles.clone().map(move |angle| of(-angle)).chain(angles.map(of))
            };
            table((first..first + tokens).flat_map(row).collect(), tokens)
        };
        let mask = || {
            let rows = tokens * self.config.num_attention_heads / self.config.key_heads();
            let hide = |row, col| if col > first + row % tokens { f32::MIN } else { 0.0 };
            let row = |row| (0..first + tokens).map(move |col| hide(row, col));
            table((0..rows).flat_map(row).collect(), rows)
        };
        Positions { cos: turns(f32::cos), sin: turns(f32::sin), mask: (tokens > 1).then(mask) }
    }

    /// Reads more tokens, and gives the state after each.
    pub fn read(&self, tokens: &[u32], cache: &mut Cache) -> Result<Tensor<2>> {
        let (count, context, [vocabulary, _]) =
            (tokens.len(), self.config.context(), self.embedding.dims());
        if count == 0 || cache.len + count > context {
            let total = cache.len + count;
            return Err(format!("the model reads 1 to {context} tokens, not {total}").into());
        } else if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(format!("token {token} is past the model's {vocabulary}").into());
        }
        let ids = Tensor::<1, Int>::from_data(tokens, &self.embedding.device());
        let mut x = self.embedding.clone().select(0, ids);
        let (at, size) = (self.positions(cache.len, count), self.config.head_size());
        let (heads, key_heads) = (self.config.num_attention_heads, self.config.key_heads());
        let split = |x: Tensor<2>, heads: usize| x.reshape([count, heads, size]).swap_dims(0, 1);
        let mut past = std::mem::take(&mut cache.layers).into_iter();
        for Layer { norms, projections: [query, key, value, output, gate, up, down] } in
            &self.layers
        {
            let normal = self.normalize(x.clone(), &norms[0]);
            let queries = at.rotate(split(query.forward(normal.clone()), heads));
            let mut keys = at.rotate(split(key.forward(normal.clone()), key_heads));
            let mut values = split(value.forward(normal), key_heads);
            if let Some([old_keys, old_values]) = past.next() {
                keys = Tensor::cat(vec![old_keys, keys], 1);
                values = Tensor::cat(vec![old_values, values], 1);
            }
            // The heads that share keys are stacked, so that keys are not repeated.
            let queries = queries.reshape([key_heads, heads / key_heads * count, size]);
            let scores = queries.matmul(keys.clone().swap_dims(1, 2)) / (size as f32).sqrt();
            let scores = at.mask.iter().fold(scores, |scores, mask| scores + mask.clone());
            let mixed = softmax(scores, 2).matmul(values.clone()).reshape([heads, count, size]);
            cache.layers.push([keys, values]);
            x = x + output.forward(mixed.swap_dims(0, 1).reshape([count, heads * size]));

            let normal = self.normalize(x.clone(), &norms[1]);
            x = x + down.forward(silu(gate.forward(normal.clone())) * up.forward(normal));
        }
        cache.len += count;
        Ok(x)
    }

    /// The logits of the token after each state.
    pub fn logits(&self, states: Tensor<2>) -> Tensor<2> {
        self.head.forward(self.normalize(states, &self.norm))
    }
}
