//! Gives each block of keys a task of its own, as in Flash-Decoding, where whole heads would leave threads idle.
//!
//! A second stage then folds the blocks' *partial* results in order. That is the arithmetic of a task that has all the
//! blocks, so the choice changes no bit, and may depend on the batch and the number of threads.

use std::ops::Range;
use std::slice;

use super::CacheKernel;
use super::attention::Attention;
use super::kv_cache::Span;
use super::online_softmax::{AttentionArgs, BLOCK_KEYS, Fold, OnlineSoftmax};
use crate::arithmetic::{ALIGN, Arithmetic, padded};
use crate::ffi::c_struct;
use crate::pool::Worker;
use crate::vector::Vector;

/// A step with more has tasks enough.
const MOST_SPANS: usize = 64;

c_struct! {
    pub struct KeySplit {
        threads: usize,
        /// `[partial_words]`, as `[blocks][tokens][heads]` partials. A step that needs more is not split.
        partials: *mut f32,
        partial_words: usize,
        /// The others are set by `plan`. This is zero if the step is not split.
        spans: usize,
        /// Of the longest span.
        tokens: usize,
        /// For each span, the blocks of all before it.
        starts: [u32; MOST_SPANS + 1],
    }
}

/// A partial is a query's weighted values, its weights' sum lane by lane, and at the end its largest score.
#[inline(always)]
fn partial_words(args: &AttentionArgs) -> usize {
    padded(args.paged.value_columns().end) + ALIGN
}

impl KeySplit {
    /// Splits the step if that shortens it by more than preparing the queries anew for each block costs.
    pub unsafe fn plan(&mut self, attention: &Attention) {
        let (args, groups) = (&attention.args, attention.args.paged.tasks(1));
        (self.spans, self.tokens) = (0, 0);
        if groups > MOST_SPANS {
            return;
        }
        let (parts, mut busy, mut longest) = (args.paged.heads / args.heads_per_task, 0, 0);
        for group in 0..groups {
            // Several spans would no longer read their prefix together.
            let ([span], _) = args.paged.task(group) else { return };
            let mut blocks = 0;
            if attention.needs_output(span) {
                let keys = attention.keys(span, 0, 0).positions;
                blocks = keys.end.div_ceil(BLOCK_KEYS) - keys.start / BLOCK_KEYS;
                (busy, longest, self.tokens) =
                    (busy + parts, longest.max(blocks), self.tokens.max(span.tokens as usize));
            }
            self.starts[group + 1] = self.starts[group] + blocks as u32;
        }
        // Both times are in blocks.
        let blocks = self.starts[groups] as usize;
        let whole = longest.max(blocks * parts * busy.div_ceil(self.threads) / busy.max(1));
        let split = (blocks * parts).div_ceil(self.threads);
        if 5 * split < 4 * whole && blocks * self.tokens * args.paged.heads * partial_words(args) <= self.partial_words
        {
            self.spans = groups;
        }
    }

    #[inline(always)]
    fn blocks(&self) -> usize {
        self.starts[self.spans] as usize
    }

    #[inline(always)]
    pub unsafe fn tasks(&self, args: &AttentionArgs) -> usize {
        if self.spans == 0 { args.tasks() } else { self.blocks() * args.paged.heads / args.heads_per_task }
    }

    /// The unsplit task that `task` belongs to, and which of its blocks it has, unless it has all.
    #[inline(always)]
    pub fn locate(&self, task: usize) -> (usize, Option<usize>) {
        if self.spans == 0 {
            return (task, None);
        }
        let (part, block) = (task / self.blocks(), task % self.blocks());
        let span = self.starts[1..self.spans].partition_point(|&start| start as usize <= block);
        (part * self.spans + span, Some(block - self.starts[span] as usize))
    }

    /// Stores the partials of a `task` that has one block of `span`.
    #[inline(always)]
    pub unsafe fn keep<V: Vector>(&self, args: &AttentionArgs, task: usize, span: &Span, queries: OnlineSoftmax) {
        let block = task % self.blocks();
        queries.hand_over(
            #[inline(always)]
            |row, head, max_score, totals: V, sums| {
                let to = self.partial(args, block, row - span.row as usize, head);
                to.copy_from_nonoverlapping(sums.as_ptr(), sums.len());
                totals.store(to.add(sums.len()));
                *to.add(partial_words(args) - 1) = max_score;
            },
        );
    }

    #[inline(always)]
    unsafe fn partial(&self, args: &AttentionArgs, block: usize, token: usize, head: usize) -> *mut f32 {
        self.partials.add(((block * self.tokens + token) * args.paged.heads + head) * partial_words(args))
    }

    #[inline(always)]
    fn blocks_of(&self, span: usize) -> Range<usize> {
        self.starts[span] as usize..self.starts[span + 1] as usize
    }
}

c_struct! {
    /// Completes an `Attention` whose keys were split. A task is one head of one span.
    pub struct FoldAttention {
        attention: *const Attention,
    }
}

impl CacheKernel for FoldAttention {
    unsafe fn tasks(&self) -> usize {
        let attention = &*self.attention;
        (*attention.split).spans * attention.args.paged.heads
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker) {
        let (args, split, load) = (&(*self.attention).args, &*(*self.attention).split, A::Vector::load);
        let ((spans, head), blocks) = (args.paged.task(task), split.blocks_of(task % split.spans));
        if blocks.is_empty() {
            return;
        }
        let (words, depth) = (partial_words(args), padded(args.paged.value_columns().end));
        let [state] = worker.scratch([depth + A::Vector::LANES]);
        for token in 0..spans[0].tokens as usize {
            let mut max_score = f32::MIN;
            state.fill(0.0);
            for block in blocks.clone() {
                let partial = slice::from_raw_parts(split.partial(args, block, token, head), words);
                let fold = Fold::new::<A::Vector>(&mut max_score, partial[words - 1]);
                for (own, other) in state.chunks_exact_mut(A::Vector::LANES).zip(partial.chunks_exact(A::Vector::LANES))
                {
                    fold.apply(load(own.as_ptr()), load(other.as_ptr())).store(own.as_mut_ptr());
                }
            }
            args.write_output(spans[0].row as usize + token, head, max_score, load(state[depth..].as_ptr()), state);
        }
    }
}
