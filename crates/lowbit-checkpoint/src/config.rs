//! What a model folder's config says about quantization, and the config that replaces it.

use crate::container::open_file;
use crate::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

pub(crate) const CONFIG: &str = "config.json";
/// Where older ModelOpt exports describe themselves.
pub(crate) const MODELOPT_CONFIG: &str = "hf_quant_config.json";
const KEYS: [&str; 2] = ["quantization_config", "compression_config"];
/// MLX's settings. Older models have them only here, and newer ones under the usual key too.
const MLX_KEY: &str = "quantization";
/// Settings of MLX and DeepSeek V4 that lie outside the others, and are as false of an output.
const STRAY_KEYS: [&str; 2] = ["quantize_activations", "expert_dtype"];
/// Where a model with several towers may keep those keys.
const NESTED: &str = "text_config";
const MAX_JSON_BYTES: u64 = 128 << 20;

/// An object whose values stay as they were written.
type Members = BTreeMap<String, Box<RawValue>>;

/// Python writes these numbers, which JSON lacks. They are carried as strings that start with NUL.
const NON_FINITE: [&str; 3] = ["-Infinity", "Infinity", "NaN"];

fn disguise(word: &str) -> String {
    format!("\"\\u0000{word}\"")
}

/// Disguises each of [`NON_FINITE`] that is outside a string.
fn as_strict_json(mut text: &str) -> String {
    let (mut strict, mut in_string, mut escaped) = (String::new(), false, false);
    while let Some(next) = text.chars().next() {
        if let Some(word) = NON_FINITE.iter().find(|&word| !in_string && text.starts_with(word)) {
            strict += &disguise(word);
            text = &text[word.len()..];
        } else {
            in_string ^= next == '"' && !escaped;
            escaped = next == '\\' && !escaped;
            strict.push(next);
            text = &text[next.len_utf8()..];
        }
    }
    strict
}

/// The text of a JSON file, with the numbers that [`read_json`] disguised put back.
pub(crate) fn json_text(value: &impl serde::Serialize) -> String {
    let text = serde_json::to_string_pretty(value).expect("JSON is serializable") + "\n";
    NON_FINITE.iter().fold(text, |text, word| text.replace(&disguise(word), word))
}

pub(crate) fn read_json<T: DeserializeOwned>(kind: &'static str, path: &Path) -> Result<T> {
    let (mut file, mut bytes) = (open_file(path)?.take(MAX_JSON_BYTES), Vec::new());
    file.read_to_end(&mut bytes).map_err(Error::io("read", path))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    match file.limit() {
        0 => Err(Error::damaged(kind, path, "it is over the limit of 128 MiB")),
        _ if malformed => Err(Error::damaged(kind, path, "it is not UTF-8 text")),
        _ => serde_json::from_str(&as_strict_json(&text))
            .map_err(|error| Error::damaged(kind, path, error)),
    }
}

#[derive(Default)]
pub(crate) struct Config {
    /// `config.json` less what it says about quantization, if there is that file.
    members: Option<Members>,
    /// What is said about quantization, and where.
    quantization: Option<(PathBuf, Value)>,
}

fn take_quantization(members: &mut Members) -> Option<Value> {
    let take = |key: &str| serde_json::from_str::<Value>(members.remove(key)?.get()).ok();
    let says_something =
        |value: &Value| !value.is_null() && value.as_object().is_none_or(|it| !it.is_empty());
    let mut found = KEYS.map(take).into_iter().flatten().find(says_something);
    // Other models use this key for settings of their own.
    let mlx = members.get(MLX_KEY).and_then(|raw| serde_json::from_str::<Value>(raw.get()).ok());
    if let Some(mut mlx) = mlx.filter(|it| it["bits"].is_number() && it["group_size"].is_number()) {
        members.remove(MLX_KEY);
        // MLX names no method.
        mlx["quant_method"] = "mlx".into();
        found = found.filter(|it| it["quant_method"].is_string()).or(Some(mlx));
    }
    found
}

impl Config {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let (path, other) = (folder.join(CONFIG), folder.join(MODELOPT_CONFIG));
        let mut config = Self::default();
        if path.symlink_metadata().is_ok() {
            let members: &mut Members = config.members.insert(read_json("config", &path)?);
            let mut found = take_quantization(members);
            if let Some(raw) = members.get_mut(NESTED)
                && let Ok(mut nested) = serde_json::from_str(raw.get())
                && let Some(inner) = take_quantization(&mut nested)
            {
                *raw = to_raw_value(&nested).expect("JSON is serializable");
                found = found.or(Some(inner));
            }
            if found.is_some() {
                members.retain(|key, _| !STRAY_KEYS.contains(&key.as_str()));
            }
            config.quantization = found.map(|value| (path, value));
        }
        if config.quantization.is_none() && other.symlink_metadata().is_ok() {
            let value: Value = read_json("config", &other)?;
            config.quantization =
                Some((other, value.get("quantization").unwrap_or(&value).clone()));
        }
        Ok(config)
    }

    /// What it says about quantization.
    pub(crate) fn quantization(&self) -> Option<&Value> {
        self.quantization.as_ref().map(|(_, value)| value)
    }

    /// The same, and the file that says it.
    pub(crate) fn quantization_and_path(&self) -> Option<(&Path, &Value)> {
        self.quantization.as_ref().map(|(path, value)| (path.as_path(), value))
    }

    /// A member of `config.json`, or null.
    pub(crate) fn get(&self, key: &str) -> Value {
        let raw = self.members.as_ref().and_then(|members| members.get(key));
        raw.and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
    }

    pub(crate) fn exists(&self) -> bool {
        self.members.is_some()
    }

    /// The text of `config.json` with these members set, if there is that file.
    pub(crate) fn rewritten(&self, settings: &[(&str, Value)]) -> Option<String> {
        let mut members = self.members.clone()?;
        for (key, value) in settings {
            let text = format!("{value:#}").replace('\n', "\n  ");
            members.insert((*key).into(), RawValue::from_string(text).expect("it is JSON"));
        }
        Some(json_text(&members))
    }
}
