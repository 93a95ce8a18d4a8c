//! One layer's view of the paged key-value cache, and writing to it.
//!
//! For each head a page holds keys, then values, in *slabs* of `WIDTH` tokens. A slab of keys is one panel
//! whose depth is the head's size. A slab of values is a panel, `WIDTH` tokens deep, for every `WIDTH` of the
//! head's size. So both products of attention are the micro-kernel of `Linear`.

use super::{Kernel, Matrix, norm::NormWeights, rope::prepare_head};
use crate::arithmetic::{Arithmetic, Stored, padded};
use crate::pool::Worker;

pub const PAGE_TOKENS: usize = 32;

/// Consecutive tokens of one sequence.
#[repr(C)]
pub struct Span {
    /// Of the first token, in `qkv`.
    pub row: u32,
    pub tokens: u32,
    pub position: u32,
    /// Where the sequence's page table starts in `tables`.
    pub table: u32,
}

/// A task is one key-value head of one span.
#[repr(C)]
pub struct Paged {
    /// `[tokens, (heads + 2 * kv_heads) * head_size]`
    pub qkv: Matrix,
    /// From `Turns`; zero wide without rope.
    pub turns: Matrix,
    spans: *const Span,
    span_count: *const usize,
    tables: *const u32,
    /// This layer's `[kv_heads, 2, PAGE_TOKENS * padded(head_size)]` in page 0.
    cache: *mut u8,
    page_bytes: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
}

impl Paged {
    pub unsafe fn tasks(&self) -> usize {
        *self.span_count * self.kv_heads
    }

    /// Head by head, so that a worker's consecutive tasks read the same keys.
    pub unsafe fn task(&self, task: usize) -> (&Span, usize) {
        (&*self.spans.add(task % *self.span_count), task / *self.span_count)
    }

    /// Head number `head` of the queries, keys and values taken together.
    #[inline(always)]
    pub unsafe fn head(&self, row: usize, head: usize) -> &[f32] {
        &self.qkv.row(row)[head * self.head_size..][..self.head_size]
    }

    /// The slab of keys that holds `position`.
    #[inline(always)]
    pub unsafe fn keys<A: Arithmetic>(&self, span: &Span, kv_head: usize, position: usize) -> *mut A::Stored {
        let page = *self.tables.add(span.table as usize + position / PAGE_TOKENS) as usize;
        let token = 2 * kv_head * PAGE_TOKENS + position % PAGE_TOKENS / A::WIDTH * A::WIDTH;
        self.cache.add(page * self.page_bytes).cast::<A::Stored>().add(token * padded(self.head_size))
    }

    #[inline(always)]
    pub unsafe fn values<A: Arithmetic>(&self, span: &Span, kv_head: usize, position: usize) -> *mut A::Stored {
        self.keys::<A>(span, kv_head, position).add(PAGE_TOKENS * padded(self.head_size))
    }
}

/// Normalizes and rotates the keys, and stores them with the values. The padding of the cache stays zero.
#[repr(C)]
pub struct CacheWrite {
    paged: Paged,
    /// Or null.
    key_norm: *const NormWeights,
}

impl Kernel for CacheWrite {
    unsafe fn tasks<A: Arithmetic>(&self) -> usize {
        self.paged.tasks()
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker) {
        let paged = &self.paged;
        let (span, kv_head) = paged.task(task);
        let [key] = worker.scratch([paged.head_size]);
        for token in 0..span.tokens as usize {
            let (row, position) = (span.row as usize + token, span.position as usize + token);
            prepare_head::<A::Vector>(paged.head(row, paged.heads + kv_head), self.key_norm, paged.turns.row(row), key);
            let value = paged.head(row, paged.heads + paged.kv_heads + kv_head);
            let (keys, values) = (paged.keys::<A>(span, kv_head, position), paged.values::<A>(span, kv_head, position));
            let slot = position % A::WIDTH;
            for (at, (&key, &value)) in key.iter().zip(value).enumerate() {
                *keys.add(A::panel_index(0, slot, at)) = Stored::narrow(key);
                *values.add(A::panel_index(A::WIDTH, at, slot)) = Stored::narrow(value);
            }
        }
    }
}
