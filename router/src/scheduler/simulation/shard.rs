//! A mock shard, whose "keys" and "states" are hashes of everything before them. A page or a state that is shared,
//! reused or released wrongly shows as a wrong hash where some token reads it.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::scheduler::SchedulerConfig;
use crate::types::proto::{Output, Row, Step, Token};

pub const PAGE: usize = 4;
pub const VOCABULARY: u32 = 6;
pub const EOS: u32 = 0;

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The key of each position, given the rope regime.
pub fn keys(tokens: &[u32], rope_length: u32) -> Vec<u64> {
    let chain = |before: &mut u64, token| {
        *before = hash((*before, token));
        Some(*before)
    };
    tokens.iter().scan(rope_length.into(), chain).collect()
}

pub fn next_token(last_key: u64) -> u32 {
    // Seldom the end, so that sequences grow long.
    if last_key.is_multiple_of(40) { EOS } else { 1 + (last_key % u64::from(VOCABULARY - 1)) as u32 }
}

#[derive(Default)]
pub struct ShardSequence {
    tables: Vec<Vec<u32>>,
    rope_length: u32,
    last_token: u32,
}

pub struct Shard {
    config: SchedulerConfig,
    /// For each place in each page: the group, the key before it, and the key.
    cache: Vec<(usize, u64, u64)>,
    /// For each slot in use: the length of its sequence, and its last key.
    states: HashMap<u32, (usize, u64)>,
    pub sequences: HashMap<u64, ShardSequence>,
    pub computed_tokens: usize,
    pub accepted_drafts: usize,
    pub own_drafts: usize,
}

impl Shard {
    pub fn new(config: SchedulerConfig) -> Self {
        let (cache, (states, sequences)) = (vec![Default::default(); config.pages * PAGE], Default::default());
        Self { config, cache, states, sequences, computed_tokens: 0, accepted_drafts: 0, own_drafts: 0 }
    }

    pub fn crash(&mut self) {
        self.sequences.clear();
        self.states.clear();
        self.cache.fill(Default::default());
    }

    pub fn run(&mut self, mut step: Step) -> Vec<Output> {
        for id in step.finished {
            self.sequences.remove(&id).expect("only known sequences finish");
        }
        let sizes = step.rows.iter().map(|row| row.tokens.len().max(1));
        assert!(step.rows.len() <= self.config.max_rows);
        assert!(sizes.filter(|&size| size > 1).sum::<usize>() <= self.config.prefill_tokens);
        let logits =
            step.rows.iter().map(|row| row.prompt_logprob_ids.len() + row.draft.len() + usize::from(row.sample));
        assert!(logits.sum::<usize>() <= self.config.max_rows + self.config.extra_logits);
        self.states.retain(|slot, _| !step.freed_states.contains(slot));
        self.check_slots(&step.rows);
        step.rows.iter_mut().filter(|row| row.leaves_draft).for_each(|row| self.draft(row));
        // As on the real shard, all rows write before any reads.
        let written: Vec<Vec<u64>> = step.rows.iter().map(|row| self.write(row)).collect();
        let state_tokens = self.states.values().map(|state| state.0).sum::<usize>();
        assert!(self.config.states.and_then(|states| states.tokens).is_none_or(|all| state_tokens <= all));
        step.rows.iter().zip(written).filter_map(|(row, keys)| self.read(row, &keys)).collect()
    }

    /// What the back ends rely on to run a step's rows in any order.
    fn check_slots(&self, rows: &[Row]) {
        let mut written = HashSet::new();
        for row in rows {
            assert_eq!(row.state_saves.is_empty(), self.config.states.is_none());
            assert!(row.state_saves.is_sorted_by(|a, b| a.tokens < b.tokens));
            for save in &row.state_saves {
                assert!(written.insert(save.slot) && (save.slot as usize) < self.config.states.unwrap().slots);
                assert!(rows.iter().all(|other| other == row || other.state_source != Some(save.slot)));
            }
        }
    }

    /// As a draft model that is mostly right, and that often stops early.
    fn draft(&mut self, row: &mut Row) {
        assert!(row.new_sequence.is_none() && row.tokens.len() == 1 && !row.draft.is_empty());
        // A draft model keeps its state in the last slot meanwhile.
        assert!(row.state_saves.last().is_none_or(|save| Some(save.slot) != row.state_source));
        let mut key = hash((self.key_before(row), row.tokens[0]));
        row.draft.truncate(hash(key) as usize % (row.draft.len() + 2));
        row.state_saves.retain(|save| save.tokens as usize <= 1 + row.draft.len());
        for token in &mut row.draft {
            *token = if hash(key).is_multiple_of(5) { 1 } else { next_token(key) };
            key = hash((key, *token));
        }
        self.own_drafts += 1;
    }

    fn key_before(&self, row: &Row) -> u64 {
        let sequence = &self.sequences[&row.sequence];
        match (row.position as usize, self.config.states) {
            (0, _) => sequence.rope_length.into(),
            (_, Some(_)) => self.states[&row.state_source.unwrap()].1,
            (start, None) => self.cache[place(&sequence.tables[0], start - 1)].2,
        }
    }

    /// Gives the keys of the row's tokens.
    fn write(&mut self, row: &Row) -> Vec<u64> {
        if let Some(start) = &row.new_sequence {
            let tables = vec![Vec::new(); self.config.layout.groups.len()];
            self.sequences
                .insert(row.sequence, ShardSequence { tables, rope_length: start.rope_length, last_token: 0 });
        }
        let sequence = self.sequences.get_mut(&row.sequence).unwrap();
        for (table, pages) in sequence.tables.iter_mut().zip(&row.pages) {
            table.extend(&pages.ids);
        }
        let (sequence, mut key) = (&self.sequences[&row.sequence], self.key_before(row));
        let tokens = if row.tokens.is_empty() { &[sequence.last_token][..] } else { &row.tokens };
        let start = row.position as usize;
        assert!(start > 0 || row.state_source.is_none());
        let mut keys = Vec::new();
        for (position, token) in (start..).zip(tokens.iter().chain(&row.draft)) {
            let before = key;
            key = hash((before, token));
            keys.push(key);
            for (group, table) in sequence.tables.iter().enumerate() {
                self.cache[place(table, position)] = (group, before, key);
            }
        }
        for save in &row.state_saves {
            self.states.insert(save.slot, (start + save.tokens as usize, keys[save.tokens as usize - 1]));
        }
        self.computed_tokens += tokens.len();
        keys
    }

    fn read(&mut self, row: &Row, keys: &[u64]) -> Option<Output> {
        let sequence = self.sequences.get_mut(&row.sequence).unwrap();
        let end = row.position as usize + keys.len() - row.draft.len();
        let key_at = |position: usize| keys[position - row.position as usize];
        for (group, table) in sequence.tables.iter().enumerate() {
            let window = self.config.layout.groups[group].window.unwrap_or(u32::MAX);
            let mut expected = key_at(end - 1);
            for position in ((row.position + 1).saturating_sub(window) as usize..end).rev() {
                let (owner, before, key) = self.cache[place(table, position)];
                assert_eq!((owner, key), (group, expected), "position {position} of {}", row.sequence);
                expected = before;
            }
        }
        // A score stands for the key that it was computed from.
        let score = |(position, &id)| Token { id, logprob: key_at(position) as u16 as f32, ..Token::default() };
        let prompt_logprobs: Vec<Token> = (row.position as usize..).zip(&row.prompt_logprob_ids).map(score).collect();
        let mut tokens: Vec<Token> = Vec::new();
        for ahead in (0..=row.draft.len()).filter(|_| row.sample) {
            tokens.push(Token { id: next_token(key_at(end - 1 + ahead)), ..Token::default() });
            if row.draft.get(ahead) != Some(&tokens[ahead].id) {
                break;
            }
            self.accepted_drafts += 1;
        }
        sequence.last_token = tokens.last().map_or(sequence.last_token, |token| token.id);
        (row.sample || !prompt_logprobs.is_empty()).then_some(Output {
            sequence: row.sequence,
            tokens,
            prompt_logprobs,
            ..Output::default()
        })
    }
}

fn place(table: &[u32], position: usize) -> usize {
    table[position / PAGE] as usize * PAGE + position % PAGE
}
