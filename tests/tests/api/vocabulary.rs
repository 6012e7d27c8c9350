//! The built-in kernels use only what users get.
//!
//! The compiler keeps `ops` from the private items of other modules. What is left to check is that no
//! item is visible to the whole crate alone, and that `lowbit::kernel` passes on what `ops` names.

use crate::layers::sources;
use std::fs;
use std::path::{Path, PathBuf};

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn code_of(file: &Path) -> String {
    let text = fs::read_to_string(file).unwrap();
    text.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

/// The first segments of a path, or of each path in a list in braces, at the start of `text`.
fn heads(text: &str) -> Vec<&str> {
    let head = |at: usize| {
        text[at..].trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
    };
    let (mut depth, mut heads) = (0, Vec::new());
    for (at, c) in text.char_indices() {
        depth += i32::from(c == '{') - i32::from(c == '}');
        match (depth, c) {
            (0, _) => break,
            (1, '{' | ',') => heads.push(head(at + 1)),
            _ => {}
        }
    }
    heads.push(head(0));
    heads.retain(|head| !head.is_empty());
    heads
}

#[test]
fn no_item_of_the_kernels_is_for_the_crate_alone() {
    let root = repository().join("kernels/src");
    for file in sources(&root).iter().filter(|file| !file.starts_with(root.join("ops"))) {
        let module = file.strip_prefix(&root).unwrap();
        let below_the_root =
            module.components().count() == 1 + usize::from(file.ends_with("mod.rs"));
        for line in code_of(file).lines() {
            let crate_wide = line.contains("pub(crate)")
                || line.contains("pub(in crate)")
                || below_the_root && line.contains("pub(super)");
            assert!(!crate_wide, "make it public or narrower, in {module:?}: {}", line.trim());
        }
    }
}

#[test]
fn users_can_name_all_that_the_built_in_kernels_name() {
    let exports = code_of(&repository().join("crates/lowbit/src/kernel/mod.rs"));
    let exported = heads(
        exports
            .split_once("pub use lowbit_kernels::{")
            .map(|(before, _)| &exports[before.len() + "pub use lowbit_kernels::".len()..])
            .unwrap(),
    );
    let mut names = 0;
    for file in sources(&repository().join("kernels/src/ops")) {
        let code = code_of(&file);
        assert!(!code.contains("super::super"), "{file:?} should name that from the crate's root");
        for name in code.split("crate::").skip(1).flat_map(heads).filter(|&name| name != "ops") {
            assert!(
                exported.contains(&name),
                "`lowbit::kernel` lacks `{name}`, which {file:?} uses"
            );
            names += 1;
        }
    }
    assert!(names > 40, "only {names} names were found");
}
