//! Where prompts part from earlier ones. A checkpoint there serves every later prompt with the same start.

use std::collections::HashMap;

use crate::types::Digest;

/// Between this many pages and twice as many are remembered.
const GENERATION_PAGES: usize = 1 << 16;

/// The page hashes of recent prompts, each with whether a prompt branches off after that page.
#[derive(Default)]
pub struct BranchPoints {
    newer: HashMap<Digest, bool>,
    older: HashMap<Digest, bool>,
}

impl BranchPoints {
    pub fn add_prompt(&mut self, page_hashes: &[Digest]) {
        if self.newer.len() >= GENERATION_PAGES {
            self.older = std::mem::take(&mut self.newer);
        }
        let last_shared = page_hashes.iter().rposition(|hash| self.get(hash).is_some());
        for (index, hash) in page_hashes.iter().enumerate() {
            self.newer.insert(*hash, last_shared == Some(index) || self.contains(hash));
        }
    }

    pub fn contains(&self, hash: &Digest) -> bool {
        self.get(hash) == Some(true)
    }

    fn get(&self, hash: &Digest) -> Option<bool> {
        self.newer.get(hash).or_else(|| self.older.get(hash)).copied()
    }
}
