//! The responses that a later request can continue, within a budget of bytes.
//!
//! A response holds only its own input and output, and the id of the one before, so a conversation is stored once.
//! Whenever a response is used, those before it are marked as used after it. Conversations therefore lose their last
//! turns first, and a stored response never lacks its history.

use std::sync::{Arc, Mutex};

use lru::LruCache;

use crate::chat::{Message, Part, ToolCall};
use crate::types::{ValidationError, lock};

/// For a turn's ids, its place in the cache, and the allocator's headers.
const TURN_OVERHEAD: usize = 512;

/// One response. Each of its items is one message.
pub struct Turn {
    id: String,
    previous: Option<String>,
    input: Vec<Message>,
    output: Vec<Message>,
    bytes: usize,
}

impl Turn {
    pub fn items(&self) -> impl Iterator<Item = &Message> {
        self.input.iter().chain(&self.output)
    }
}

pub fn message_bytes(message: &Message) -> usize {
    let part = |part: &Part| {
        let (Part::Text(text) | Part::Image(text) | Part::Video(text)) = part;
        size_of::<Part>() + text.len()
    };
    let call = |call: &ToolCall| size_of::<ToolCall>() + call.id.len() + call.name.len() + call.arguments.len();
    size_of::<Message>()
        + message.content.iter().map(part).sum::<usize>()
        + message.tool_calls.iter().map(call).sum::<usize>()
        + message.reasoning.iter().chain(&message.tool_call_id).map(String::len).sum::<usize>()
}

/// It holds the response's id and the item's place, so that the store needs no index of items.
pub fn item_id(prefix: &str, response_id: &str, index: usize) -> String {
    format!("{prefix}_{}_{index}", response_id.trim_start_matches("resp_"))
}

fn locate_item(id: &str) -> Option<(String, usize)> {
    let (response, index) = id.split_once('_')?.1.split_once('_')?;
    Some((format!("resp_{response}"), index.parse().ok()?))
}

pub fn is_item_id(id: &str) -> bool {
    locate_item(id).is_some()
}

pub struct ResponseStore {
    max_bytes: usize,
    state: Mutex<State>,
}

struct State {
    turns: LruCache<String, Arc<Turn>>,
    bytes: usize,
}

impl State {
    /// The response and those before it, last first.
    fn history(&mut self, id: &str) -> Vec<Arc<Turn>> {
        let last = self.turns.get(id).cloned();
        std::iter::successors(last, |turn| self.turns.get(turn.previous.as_ref()?).cloned()).collect()
    }
}

impl ResponseStore {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, state: Mutex::new(State { turns: LruCache::unbounded(), bytes: 0 }) }
    }

    pub fn is_enabled(&self) -> bool {
        self.max_bytes > 0
    }

    /// The responses up to and with `id`, in their order.
    pub fn conversation(&self, id: &str) -> Result<Vec<Arc<Turn>>, ValidationError> {
        let mut turns = lock(&self.state).history(id);
        turns.reverse();
        match turns.is_empty() {
            true => Err(not_stored("previous_response_not_found", "`previous_response_id` names the response", id)),
            false => Ok(turns),
        }
    }

    /// One item of a response's output.
    pub fn item(&self, id: &str) -> Result<Message, ValidationError> {
        let found = locate_item(id).and_then(|(response, index)| {
            let turn = lock(&self.state).turns.peek(&response).cloned()?;
            turn.output.get(index).cloned()
        });
        found.ok_or_else(|| not_stored("item_not_found", "`input` refers to the item", id))
    }

    /// Stores a response after `earlier`, which may have been dropped since they were read. Returns false, and drops
    /// nothing, if the conversation is larger than the whole store.
    pub fn insert(&self, id: String, earlier: Vec<Arc<Turn>>, mut input: Vec<Message>, output: Vec<Message>) -> bool {
        input.shrink_to_fit();
        let bytes = TURN_OVERHEAD + input.iter().chain(&output).map(message_bytes).sum::<usize>();
        if bytes + earlier.iter().map(|turn| turn.bytes).sum::<usize>() > self.max_bytes {
            return false;
        }
        let turn = Arc::new(Turn { id, previous: earlier.last().map(|turn| turn.id.clone()), input, output, bytes });
        let mut state = lock(&self.state);
        for turn in earlier.into_iter().chain([turn]).rev() {
            let bytes = turn.bytes;
            if state.turns.put(turn.id.clone(), turn).is_none() {
                state.bytes += bytes;
            }
        }
        while state.bytes > self.max_bytes {
            let Some((_, dropped)) = state.turns.pop_lru() else { break };
            state.bytes -= dropped.bytes;
        }
        true
    }
}

fn not_stored(code: &'static str, subject: &str, id: &str) -> ValidationError {
    let message = format!(
        "{subject} {:?}, which was not found: it was never stored, the server has restarted, or it was dropped to make \
         room (--max-response-memory). Send the whole conversation as `input`",
        format!("{id:.100}")
    );
    ValidationError::NotFound { code, message }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    fn text(bytes: usize) -> Vec<Message> {
        vec![Message { content: vec![Part::Text("x".repeat(bytes))], ..Message::default() }]
    }

    #[test]
    fn the_store_keeps_to_its_budget_and_gives_a_conversation_whole_or_not_at_all() {
        let (store, mut random) = (ResponseStore::new(40_000), StdRng::seed_from_u64(0));
        let (mut histories, mut open) = (HashMap::<String, Vec<String>>::new(), Vec::new());
        let (mut hits, mut misses) = (0, 0);
        for number in 0..3000usize {
            let previous = format!("resp_{}", number.saturating_sub(random.random_range(1..40)));
            let earlier = store.conversation(&previous).unwrap_or_default();
            let ids: Vec<_> = earlier.iter().map(|turn| turn.id.clone()).collect();
            if ids.is_empty() {
                misses += 1;
            } else {
                assert_eq!(ids, histories[&previous]);
                hits += 1;
            }
            let id = format!("resp_{number}");
            histories.insert(id.clone(), ids.into_iter().chain([id.clone()]).collect());
            // Requests overlap, so a response's history may be dropped while it is generated.
            open.push((id, earlier));
            if open.len() > 5 {
                let (id, earlier) = open.swap_remove(random.random_range(0..open.len()));
                let stored = store.insert(id.clone(), earlier, text(random.random_range(0..3000)), text(10));
                assert_eq!(store.conversation(&id).is_ok(), stored);
            }
            let state = lock(&store.state);
            assert_eq!(state.bytes, state.turns.iter().map(|(_, turn)| turn.bytes).sum::<usize>());
            assert!(state.bytes <= store.max_bytes);
        }
        assert!(hits > 300 && misses > 300, "{hits} hits and {misses} misses");
    }

    #[test]
    fn a_response_larger_than_the_store_drops_no_other() {
        let store = ResponseStore::new(10_000);
        assert!(store.insert("resp_a".into(), Vec::new(), text(10), text(20)));
        assert!(!store.insert("resp_b".into(), Vec::new(), text(10_000), text(10)));
        assert_eq!(store.item(&item_id("msg", "resp_a", 0)).unwrap().content, text(20)[0].content);
        assert!(store.item(&item_id("msg", "resp_a", 1)).is_err());
    }
}
