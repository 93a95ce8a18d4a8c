//! Attention over the paged KV cache and over images, the same for prefill and decode.

use std::slice;

use super::key_split::KeySplit;
use super::kv_cache::{PAGE_TOKENS, Span};
use super::online_softmax::{AttentionArgs, BLOCK_KEYS, Keys, OnlineSoftmax};
use super::{CacheKernel, Rows};
use crate::arithmetic::Arithmetic;
use crate::ffi::c_struct;
use crate::pool::Worker;

c_struct! {
    pub struct Attention {
        pub args: AttentionArgs,
        /// `[logit_rows.count]`, in order: the only tokens that need a result. Both are null if all do.
        logit_tokens: *const u32,
        logit_rows: *const Rows,
        /// This operation's own. A `FoldAttention` must follow.
        pub split: *mut KeySplit,
    }
}

impl Attention {
    #[inline(always)]
    pub unsafe fn needs_output(&self, span: &Span) -> bool {
        self.logit_rows.as_ref().is_none_or(|rows| {
            let logit_tokens = slice::from_raw_parts(self.logit_tokens, rows.count);
            let next = logit_tokens.get(logit_tokens.partition_point(|&row| row < span.row));
            next.is_some_and(|&row| row < span.row + span.tokens)
        })
    }

    /// The position before which all that `prefix_group` sees lies in the same pages, in whole blocks.
    #[inline(always)]
    unsafe fn shared_prefix(&self, prefix_group: &[Span]) -> usize {
        let [first, others @ ..] = prefix_group else { return 0 };
        let start = prefix_group.iter().map(|span| self.args.visible(span, 0).start / PAGE_TOKENS).min().unwrap_or(0);
        let common = others.iter().map(|span| {
            let pairs = self.args.paged.pages_before(first).iter().zip(self.args.paged.pages_before(span));
            start + pairs.skip(start).take_while(|(one, other)| one == other).count()
        });
        common.min().unwrap_or(0) * PAGE_TOKENS / BLOCK_KEYS * BLOCK_KEYS
    }

    /// Those that `span` sees from `start` on.
    #[inline(always)]
    pub unsafe fn keys(&self, span: &Span, kv_head: usize, start: usize) -> Keys {
        let (first, last) = (self.args.visible(span, 0), self.args.visible(span, span.tokens as usize - 1));
        Keys { pages: self.args.paged.pages_of(span, kv_head), positions: start.max(first.start)..last.end }
    }
}

impl CacheKernel for Attention {
    unsafe fn tasks(&self) -> usize {
        (*self.split).plan(self);
        (*self.split).tasks(&self.args)
    }

    /// As in cascade attention, the group's shared prefix is read once, by tiles of all its queries.
    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker) {
        let split = &*self.split;
        let (whole, block) = split.locate(task);
        let (prefix_group, heads, kv_head) = self.args.task(whole);
        if !prefix_group.iter().any(|span| self.needs_output(span)) {
            return;
        }
        let (mut queries, shared_prefix) =
            (OnlineSoftmax::new::<A>(&self.args, prefix_group, heads, worker), self.shared_prefix(prefix_group));
        let mut parts = Vec::with_capacity(prefix_group.len() + 1);
        if shared_prefix > 0 {
            parts.push((
                0..queries.count(),
                Keys { positions: 0..shared_prefix, ..self.keys(&prefix_group[0], kv_head, 0) },
            ));
        }
        let mut first = 0;
        for span in prefix_group {
            let count = span.tokens as usize * self.args.heads_per_task;
            parts.push((first..first + count, self.keys(span, kv_head, shared_prefix).of_block(block)));
            first += count;
        }
        let last = split.tasks(&self.args) - 1;
        let (next_whole, next_block) = split.locate(last.min(task + 1));
        let (next_group, _, next_head) = self.args.task(next_whole);
        let next_task = self.keys(&next_group[0], next_head, 0).of_block(next_block);
        for (index, (subset, keys)) in parts.iter().enumerate() {
            queries.attend::<A>(subset.clone(), keys, parts.get(index + 1).map_or(&next_task, |(_, keys)| keys));
        }
        match block {
            Some(_) => split.keep::<A::Vector>(&self.args, task, &prefix_group[0], queries),
            None => queries.finish::<A>(),
        }
    }
}

c_struct! {
    /// The leading `keys` keys and values of an image, in pages that lie in order.
    struct ImageKV {
        pages: *mut u8,
        keys: usize,
    }
}

c_struct! {
    /// Attention to images rather than to the cache. A span's `table..end` are the `images` that it sees, and `qkv`
    /// holds only queries. Each prefix group is one span. Rows in no span get no result.
    pub struct CrossAttention {
        args: AttentionArgs,
        images: *const ImageKV,
        /// Of this layer in a page, in bytes.
        offset: usize,
    }
}

impl CacheKernel for CrossAttention {
    unsafe fn tasks(&self) -> usize {
        self.args.tasks()
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker) {
        let (prefix_group, heads, kv_head) = self.args.task(task);
        let mut queries = OnlineSoftmax::new::<A>(&self.args, prefix_group, heads, worker);
        for image in prefix_group[0].table..prefix_group[0].end {
            let image = &*self.images.add(image as usize);
            let pages = self.args.paged.pages_at(image.pages.add(self.offset), kv_head);
            let keys = Keys { pages, positions: 0..image.keys };
            queries.set_visible(&keys.positions);
            queries.attend::<A>(0..queries.count(), &keys, &keys);
        }
        queries.finish::<A>();
    }
}
