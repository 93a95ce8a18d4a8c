//! Attention over the paged cache and over images, the same for prefill and decode.

use std::slice;

use super::cache::{PAGE_TOKENS, Paged, Span};
use super::queries::{BLOCK_KEYS, Keys, Queries};
use super::{Kernel, Matrix, Rows, norm::NormWeights};
use crate::arithmetic::Arithmetic;
use crate::pool::Worker;

#[repr(C)]
pub struct Attend {
    pub paged: Paged,
    /// Or null.
    pub query_norm: *const NormWeights,
    /// Keys that a query sees, its own included.
    pub window: usize,
    pub scale: f32,
    /// Zero for none.
    pub soft_cap: f32,
    /// `[tokens, heads * head_size]`
    pub out: Matrix,
    /// `[wanted_rows.count]`, in order: the only tokens that need a result. Both are null if all do.
    wanted: *const u32,
    wanted_rows: *const Rows,
}

impl Attend {
    #[inline(always)]
    unsafe fn wants(&self, span: &Span) -> bool {
        self.wanted_rows.as_ref().is_none_or(|rows| {
            let wanted = slice::from_raw_parts(self.wanted, rows.count);
            let next = wanted.get(wanted.partition_point(|&row| row < span.row));
            next.is_some_and(|&row| row < span.row + span.tokens)
        })
    }

    #[inline(always)]
    fn first_key(&self, span: &Span) -> usize {
        (span.position as usize + 1).saturating_sub(self.window)
    }

    /// The position before which all that `team` sees lies in the same pages, in whole blocks.
    #[inline(always)]
    unsafe fn shared(&self, team: &[Span]) -> usize {
        let [leader, others @ ..] = team else { return 0 };
        let start = team.iter().map(|span| self.first_key(span) / PAGE_TOKENS).min().unwrap_or(0);
        let common = others.iter().map(|span| {
            let pairs = self.paged.pages_before(leader).iter().zip(self.paged.pages_before(span));
            start + pairs.skip(start).take_while(|(one, other)| one == other).count()
        });
        common.min().unwrap_or(0) * PAGE_TOKENS / BLOCK_KEYS * BLOCK_KEYS
    }

    /// Those that `span` sees from `start` on.
    #[inline(always)]
    unsafe fn keys(&self, span: &Span, kv_head: usize, start: usize) -> Keys {
        let end = span.end.max(span.position + span.tokens) as usize;
        Keys { pages: self.paged.pages_of(span, kv_head), positions: start.max(self.first_key(span))..end }
    }
}

impl Kernel for Attend {
    unsafe fn tasks(&self) -> usize {
        self.paged.tasks()
    }

    /// A prefix that the team shares is read once, by tiles of all its queries.
    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker) {
        let (team, kv_head) = self.paged.task(task);
        if !team.iter().any(|span| self.wants(span)) {
            return;
        }
        let (mut queries, shared) = (Queries::new::<A>(self, team, kv_head, worker), self.shared(team));
        let mut parts = Vec::with_capacity(team.len() + 1);
        if shared > 0 {
            parts.push((0..queries.count(), Keys { positions: 0..shared, ..self.keys(&team[0], kv_head, 0) }));
        }
        let mut first = 0;
        for span in team {
            let count = span.tokens as usize * self.paged.heads / self.paged.kv_heads;
            parts.push((first..first + count, self.keys(span, kv_head, shared)));
            first += count;
        }
        let (next_team, next_head) = self.paged.task((task + 1).min(self.tasks() - 1));
        let next_task = self.keys(&next_team[0], next_head, 0);
        for (index, (members, keys)) in parts.iter().enumerate() {
            queries.attend::<A>(members.clone(), keys, parts.get(index + 1).map_or(&next_task, |(_, keys)| keys));
        }
        queries.finish::<A>();
    }
}

/// The leading `keys` keys and values of an image, in pages that lie in order.
#[repr(C)]
struct View {
    pages: *mut u8,
    keys: usize,
}

/// Attention to images rather than to the cache. A span's `table..end` are the `views` that it sees, and `qkv`
/// holds only queries. Each team is one span. Rows in no span get no result.
#[repr(C)]
pub struct CrossAttend {
    attend: Attend,
    views: *const View,
    /// Of this layer in a page, in bytes.
    offset: usize,
}

impl Kernel for CrossAttend {
    unsafe fn tasks(&self) -> usize {
        self.attend.paged.tasks()
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker) {
        let (team, kv_head) = self.attend.paged.task(task);
        let mut queries = Queries::new::<A>(&self.attend, team, kv_head, worker);
        for view in team[0].table..team[0].end {
            let view = &*self.views.add(view as usize);
            let pages = self.attend.paged.pages_at(view.pages.add(self.offset), kv_head);
            let keys = Keys { pages, positions: 0..view.keys };
            queries.see(&keys.positions);
            queries.attend::<A>(0..queries.count(), &keys, &keys);
        }
        queries.finish::<A>();
    }
}
