//! A model that is split over GGUF files named `NAME-00001-of-00003.gguf` and so on.

use super::find;
use crate::container::Shard;
use crate::{Error, Result};

pub(crate) const COUNT: &str = "split.count";
/// A part's place, counted from zero. Names count from one.
pub(crate) const NUMBER: &str = "split.no";
/// The tensors of all the parts.
pub(crate) const TENSORS: &str = "split.tensors.count";

fn integer(shard: &Shard, key: &str) -> Option<u64> {
    find(shard.gguf.as_ref()?, key)?.as_u64()
}

/// Every part of the model that `given` belongs to, in order. A whole file is its own only part.
pub(crate) fn all_parts(given: Shard) -> Result<Vec<Shard>> {
    let Some(count @ 2..) = integer(&given, COUNT) else { return Ok(vec![given]) };
    let refuse = |problem: String| {
        let problem = format!("is one of the {count} parts of a model, {problem}");
        Error::unsupported(&given.path, problem)
    };
    let ending = |number: u64| format!("-{:05}-of-{count:05}.gguf", number + 1);
    let own = integer(&given, NUMBER).filter(|&number| number < count);
    let own = ending(own.ok_or_else(|| refuse(format!("but has no valid {NUMBER}")))?);
    let stem = given.path.file_name().and_then(|name| name.to_str()?.strip_suffix(&own));
    let stem = stem.ok_or_else(|| {
        refuse(format!("and its name must end in {own:?} for the others to be found"))
    })?;

    let mut parts = Vec::new();
    for number in 0..count {
        let path = given.path.with_file_name(format!("{stem}{}", ending(number)));
        if !path.exists() {
            return Err(refuse(format!("and {path:?} is missing")));
        }
        let part = Shard::open(path)?;
        let agrees = |key| integer(&part, key) == integer(&given, key);
        if integer(&part, NUMBER) != Some(number) || !agrees(COUNT) || !agrees(TENSORS) {
            return Err(refuse(format!("and {:?} is not its part {}", part.path, number + 1)));
        }
        parts.push(part);
    }
    let found = parts.iter().flat_map(Shard::entries).count() as u64;
    match integer(&given, TENSORS) {
        Some(total) if total != found => {
            Err(refuse(format!("which should hold {total} tensors, and hold {found}")))
        }
        _ => Ok(parts),
    }
}
