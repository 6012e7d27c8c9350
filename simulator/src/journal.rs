//! What the driver tells the simulation. It goes through files, since it comes from other processes,
//! and a program must not be able to hide a fault by ignoring an error.

use serde::{Deserialize, Serialize};
use std::io::Write;
use std::path::PathBuf;

/// A folder with a file for each topic, and a line for each entry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Journal(pub PathBuf);

#[derive(Clone, Copy, Debug)]
pub enum Topic {
    Finding,
    Launch,
    /// An entry is the text that a planted fault has replaced.
    Planted,
}

impl Journal {
    fn file(&self, topic: Topic) -> PathBuf {
        self.0.join(format!("{topic:?}"))
    }

    pub fn add(&self, topic: Topic, entry: &str) -> std::io::Result<()> {
        let mut file = std::fs::File::options().append(true).create(true).open(self.file(topic))?;
        file.write_all(format!("{entry}\n").as_bytes())
    }

    pub fn entries(&self, topic: Topic) -> Vec<String> {
        // A topic's file does not exist until it has an entry.
        let text = std::fs::read_to_string(self.file(topic)).unwrap_or_default();
        text.lines().map(str::to_owned).collect()
    }
}
