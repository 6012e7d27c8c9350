//! What a model folder's config says about quantization, and the config that replaces it.

use crate::blocks::Tile;
use crate::checkpoint::open_file;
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

/// What a config tells a reader that the tensors cannot.
#[derive(Default)]
pub(crate) struct Declared {
    /// Whether the model is said to be quantized.
    pub quantized: bool,
    /// The rows and columns of its blocks.
    pub tiles: Vec<Tile>,
}

fn take_quantization(members: &mut Members) -> Option<Value> {
    let found = KEYS.map(|key| serde_json::from_str(members.remove(key)?.get()).ok());
    found
        .into_iter()
        .flatten()
        .find(|value: &Value| !value.is_null() && value.as_object().is_none_or(|it| !it.is_empty()))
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

    /// Whether lowbit wrote it. Other writers of these two layouts give a version, or name the modules
    /// that they leave in another way.
    pub(crate) fn is_lowbits(&self) -> bool {
        self.quantization().is_some_and(|it| match it["quant_method"].as_str() {
            Some("compressed-tensors") => {
                it["version"].is_null() && it["config_groups"]["group_0"]["format"].is_string()
            }
            Some("fp8") => {
                it["fmt"].is_string()
                    && it["modules_to_not_convert"].is_array()
                    && it.as_object().is_some_and(|it| it.len() == 5)
            }
            _ => false,
        })
    }

    /// A member of `config.json`, or null.
    pub(crate) fn get(&self, key: &str) -> Value {
        let raw = self.members.as_ref().and_then(|members| members.get(key));
        raw.and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
    }

    pub(crate) fn exists(&self) -> bool {
        self.members.is_some()
    }

    /// Refuses methods that are not floating point, whose tensors could pass for ours.
    pub(crate) fn declared(&self) -> Result<Declared> {
        let Some((path, config)) = &self.quantization else { return Ok(Declared::default()) };
        let refuse = |what: String| {
            Err(Error::unsupported(path, format!("names {what}, which lowbit does not read")))
        };
        // Editors and scripts write 128 as 128.0 and as "128" too.
        let size = |value: &Value| {
            let size = value.as_f64().or_else(|| value.as_str()?.parse().ok())?;
            (size >= 1.0 && size.fract() == 0.0).then_some(size as usize)
        };
        let tile = |value: &Value| size(&value[0]).zip(size(&value[1]));
        let method = config["quant_method"].as_str().map(str::to_lowercase);
        let algorithm = config["quant_algo"].as_str();
        let mut tiles = Vec::from_iter(tile(&config["weight_block_size"]));
        match method.as_deref().or(algorithm.map(|_| "modelopt")) {
            Some("fp8" | "fbgemm_fp8" | "mxfp4" | "lowbit") => {}
            Some("modelopt" | "modelopt_fp4") => {
                // AWQ and SmoothQuant fold a scale of the activations into the weights.
                let foreign = |name: &&str| name.contains("INT") || name.contains("AWQ");
                if let Some(name) = algorithm.filter(foreign) {
                    return refuse(format!("the algorithm {name:?}"));
                }
            }
            Some("compressed-tensors" | "compressed_tensors") => {
                let groups = config["config_groups"].as_object().into_iter().flatten();
                for weights in groups.map(|(_, group)| &group["weights"]) {
                    if weights["type"] == "int" || weights["symmetric"] == false {
                        return refuse("integer or asymmetric weights".into());
                    }
                    tiles.extend(tile(&weights["block_structure"]));
                    tiles.extend(size(&weights["group_size"]).map(|cols| (1, cols)));
                }
                if config["transform_config"].as_object().is_some_and(|all| !all.is_empty()) {
                    return refuse("transforms of the weights".into());
                }
            }
            _ => return refuse(format!("the quantization method {}", config["quant_method"])),
        }
        Ok(Declared { quantized: true, tiles })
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
