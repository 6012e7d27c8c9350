//! Inside `crates/lowbit`, imports point one way.

use std::fs;
use std::path::{Path, PathBuf};

/// A module may import itself and those before it. The first three operations are what the users'
/// facade is built on, and every other one is written on that facade.
const ORDER: [&str; 13] = [
    "error",
    "memory",
    "gpu",
    "backend",
    "tensor",
    "cpu",
    "runtime",
    "ops::cast",
    "ops::quantize",
    "ops::matmul",
    "kernel",
    "ops",
    "discover",
];
/// Exported macros have no path but the root's.
const MACROS: [&str; 2] = ["launch", "launch_unchecked"];

fn layer(path: &str) -> Option<usize> {
    ORDER.iter().position(|name| format!("{path}::").starts_with(&format!("{name}::")))
}

pub fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

#[test]
fn each_module_imports_only_the_layers_below_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/lowbit/src");
    let (mut imports, mut faults) = (0, Vec::new());
    for file in sources(&root).iter().filter(|file| !file.ends_with("lib.rs")) {
        let module = file.strip_prefix(&root).unwrap().with_extension("");
        let module = module.to_str().unwrap().replace(['/', '\\'], "::");
        let own = layer(&module).unwrap_or_else(|| panic!("{module} is in no layer"));
        let text = fs::read_to_string(file).unwrap();
        for line in text.lines().filter(|line| !line.trim_start().starts_with("//")) {
            for (at, prefix) in line.match_indices("crate::") {
                let is_path = |c: char| c.is_alphanumeric() || "_:".contains(c);
                let path = line[at + prefix.len()..].split(|c| !is_path(c)).next().unwrap();
                let exempt = line[..at].ends_with('$') || MACROS.contains(&path);
                imports += 1;
                if !exempt && layer(path).is_none_or(|imported| imported > own) {
                    faults.push(format!("{module}: {}", line.trim()));
                }
            }
        }
    }
    assert!(imports > 100, "only {imports} imports were found");
    assert!(faults.is_empty(), "these point up, or go through the root:\n{}", faults.join("\n"));
}
