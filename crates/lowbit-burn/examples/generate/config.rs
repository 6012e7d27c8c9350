//! A model's `config.json`.

use crate::Result;
use serde::Deserialize;
use std::f32::consts::TAU;
use std::path::Path;

#[derive(Deserialize)]
#[serde(untagged)]
enum Tokens {
    One(u32),
    Many(Vec<u32>),
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Rope {
    #[serde(alias = "type")]
    rope_type: Option<String>,
    rope_theta: Option<f32>,
    factor: f32,
    low_freq_factor: f32,
    high_freq_factor: f32,
    original_max_position_embeddings: f32,
}

#[derive(Deserialize)]
pub struct Config {
    model_type: String,
    hidden_act: String,
    hidden_size: usize,
    head_dim: Option<usize>,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    max_position_embeddings: usize,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    pub rms_norm_eps: f32,
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
    eos_token_id: Option<Tokens>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let refuse = |why: &dyn std::fmt::Display| format!("{}: {why}", path.display());
        let text = crate::common::read_text(path)?;
        let config: Self = serde_json::from_str(&text).map_err(|error| refuse(&error))?;
        let (kind, heads) = (config.model_type.as_str(), config.num_attention_heads);
        if !["llama", "mistral", "qwen2"].contains(&kind) || config.hidden_act != "silu" {
            return Err(
                refuse(&format!("{kind:?} is not llama, mistral or qwen2 with silu")).into()
            );
        } else if heads == 0 || !heads.is_multiple_of(config.key_heads()) {
            return Err(refuse(&"its heads are not a multiple of its key-value heads").into());
        }
        Ok(config)
    }

    pub fn key_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// The most tokens that attend to each other in full.
    pub fn context(&self) -> usize {
        let window = self.sliding_window.filter(|_| self.use_sliding_window != Some(false));
        window.unwrap_or(usize::MAX).min(self.max_position_embeddings)
    }

    pub fn ends_text(&self, token: u32) -> bool {
        match &self.eos_token_id {
            Some(Tokens::One(end)) => *end == token,
            Some(Tokens::Many(ends)) => ends.contains(&token),
            None => false,
        }
    }

    /// The radians that each pair of a head's values turns by at each position.
    pub fn frequencies(&self) -> Result<Vec<f32>> {
        let rope = self.rope_parameters.clone().or(self.rope_scaling.clone()).unwrap_or_default();
        let (theta, size) = (rope.rope_theta.or(self.rope_theta).unwrap_or(1e4), self.head_size());
        let plain = (0..size / 2).map(|pair| theta.powf(2.0 * pair as f32 / size as f32).recip());
        let scale = |frequency: f32| match rope.rope_type.as_deref() {
            None | Some("default") => Ok(frequency),
            Some("linear") => Ok(frequency / rope.factor),
            Some("llama3") => {
                // Slow turns are stretched, fast ones are kept, and those between are blended.
                let turns = rope.original_max_position_embeddings * frequency / TAU;
                let band = rope.high_freq_factor - rope.low_freq_factor;
                let kept = ((turns - rope.low_freq_factor) / band).clamp(0.0, 1.0);
                Ok(frequency * (kept + (1.0 - kept) / rope.factor))
            }
            Some(other) => Err(format!("rope scaling of type {other:?} is not supported").into()),
        };
        plain.map(scale).collect()
    }
}
