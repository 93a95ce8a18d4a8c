//! One layer's view of the paged KV cache, and writing to it.
//!
//! For each head a page holds keys, then values, `WIDTH` tokens at a time. Their keys are one panel whose depth is
//! the head's size. Their values are a panel, `WIDTH` tokens deep, for every `WIDTH` of the head's size.
//! So both matmuls of attention are the micro-kernel of `Linear`. If the arithmetic is
//! `INT16`, the keys' scales and the values' follow.
//!
//! With a *latent*, a page holds no values: they are the last numbers of each key, which attention transposes.

use std::hint::black_box;
use std::ops::Range;
use std::slice;

use super::{CacheKernel, Matrix, norm::NormWeights, rope::prepare_head};
use crate::arithmetic::{ALIGN, Arithmetic, Stored, padded};
use crate::ffi::c_struct;
use crate::int16;
use crate::pool::Worker;

pub const PAGE_TOKENS: usize = 32;

pub fn head_bytes<A: Arithmetic>(head_size: usize, latent: bool) -> usize {
    let (numbers, scales) = (if latent { 1 } else { 2 } * padded(head_size), 2 * usize::from(A::INT16));
    PAGE_TOKENS * (numbers * size_of::<A::Stored>() + scales * size_of::<f32>())
}

c_struct! {
    /// Consecutive tokens of one sequence.
    pub struct Span {
        /// Of the first token, in `qkv`.
        pub row: u32,
        pub tokens: u32,
        pub position: u32,
        /// Where the sequence's page table starts in `tables`.
        pub table: u32,
        /// If not zero, the tokens see all keys before this position, later ones too.
        pub end: u32,
        /// No window hides the keys from this position on.
        pub start: u32,
    }
}

c_struct! {
    /// A task is some heads of a *prefix group*: one span, or several whose sequences may start with the same pages.
    pub struct PagedKV {
        /// `[tokens, (heads + 2 * kv_heads) * head_size]`, less the values if there is a latent.
        pub qkv: Matrix,
        /// From `CosSin`; zero wide without rope.
        pub cos_sin: Matrix,
        spans: *const Span,
        /// `[prefix_group_count + 1]`: where each starts in `spans`.
        prefix_groups: *const u32,
        prefix_group_count: *const usize,
        tables: *const u32,
        /// This layer's `[kv_heads, head_bytes]` in page 0.
        cache: *mut u8,
        page_bytes: usize,
        pub heads: usize,
        pub kv_heads: usize,
        pub head_size: usize,
        /// Zero for none.
        pub latent_size: usize,
    }
}

impl PagedKV {
    /// With the heads cut into so many `parts`.
    pub unsafe fn tasks(&self, parts: usize) -> usize {
        *self.prefix_group_count * parts
    }

    /// Where a value lies among the columns that attention sums: a latent's are whole panels of the key.
    #[inline(always)]
    pub fn value_columns(&self) -> Range<usize> {
        match self.latent_size {
            0 => 0..self.head_size,
            size => (self.head_size - size) % ALIGN..(self.head_size - size) % ALIGN + size,
        }
    }

    /// Its prefix group and its part of the heads. Part by part, so that a worker's consecutive tasks read the same keys.
    pub unsafe fn task(&self, task: usize) -> (&[Span], usize) {
        let [start, end] = self.prefix_groups.add(task % *self.prefix_group_count).cast::<[u32; 2]>().read();
        (slice::from_raw_parts(self.spans.add(start as usize), (end - start) as usize), task / *self.prefix_group_count)
    }

    /// The pages that lie wholly before `span`.
    #[inline(always)]
    pub unsafe fn pages_before(&self, span: &Span) -> &[u32] {
        slice::from_raw_parts(self.tables.add(span.table as usize), span.position as usize / PAGE_TOKENS)
    }

    /// Head number `head` of the queries, keys and values taken together.
    #[inline(always)]
    pub unsafe fn head(&self, row: usize, head: usize) -> &[f32] {
        &self.qkv.row(row)[head * self.head_size..][..self.head_size]
    }

    /// That head, normalized by `norm` unless it is null, and rotated.
    #[inline(always)]
    pub unsafe fn prepare<A: Arithmetic>(&self, row: usize, head: usize, norm: *const NormWeights, out: &mut [f32]) {
        let norm = norm.as_ref().map(|norm| norm.for_row(&self.qkv, row));
        prepare_head::<A::Vector>(self.head(row, head), norm, self.cos_sin.row(row), out);
    }

    #[inline(always)]
    pub unsafe fn pages_of(&self, span: &Span, kv_head: usize) -> HeadPages {
        HeadPages { table: self.tables.add(span.table as usize), ..self.pages_at(self.cache, kv_head) }
    }

    /// Pages that lie in order from `start`.
    #[inline(always)]
    pub fn pages_at(&self, start: *mut u8, kv_head: usize) -> HeadPages {
        let (depth, latent) = (padded(self.head_size), self.latent_size > 0);
        HeadPages { start, table: std::ptr::null(), page_bytes: self.page_bytes, kv_head, depth, latent }
    }
}

/// One head's keys and values for one sequence or image.
#[derive(Clone, Copy)]
pub struct HeadPages {
    start: *mut u8,
    /// Null if the pages lie in order.
    table: *const u32,
    page_bytes: usize,
    kv_head: usize,
    depth: usize,
    latent: bool,
}

impl HeadPages {
    /// This head's part of the page that holds `position`.
    #[inline(always)]
    unsafe fn page<A: Arithmetic>(&self, position: usize) -> *mut A::Stored {
        let index = position / PAGE_TOKENS;
        let page = if self.table.is_null() { index } else { *self.table.add(index) as usize };
        self.start.wrapping_add(page * self.page_bytes + self.kv_head * head_bytes::<A>(self.depth, self.latent)).cast()
    }

    /// The panel of keys that holds `position`.
    #[inline(always)]
    pub unsafe fn keys<A: Arithmetic>(&self, position: usize) -> *mut A::Stored {
        self.page::<A>(position).add(position % PAGE_TOKENS / A::WIDTH * A::WIDTH * self.depth)
    }

    /// The scales of the keys from `position` to the end of its page, and those of the values.
    #[inline(always)]
    pub unsafe fn scales<A: Arithmetic>(&self, position: usize) -> [*mut f32; 2] {
        let after = self.page::<A>(position).add(PAGE_TOKENS * self.depth + self.values_offset());
        let keys = after.cast::<f32>().add(position % PAGE_TOKENS);
        [keys, keys.add(PAGE_TOKENS)]
    }

    #[inline(always)]
    pub unsafe fn values<A: Arithmetic>(&self, position: usize) -> *mut A::Stored {
        self.keys::<A>(position).add(self.values_offset())
    }

    #[inline(always)]
    fn values_offset(&self) -> usize {
        if self.latent { 0 } else { PAGE_TOKENS * self.depth }
    }

    /// Writes the last `depth` numbers of the keys at `positions` to `to`, as values. Returns the pages that they make.
    #[inline(always)]
    pub unsafe fn transpose<A: Arithmetic>(&self, positions: Range<usize>, depth: usize, to: *mut f32) -> Self {
        let (first_page, page_bytes) = (positions.start / PAGE_TOKENS, PAGE_TOKENS * depth * size_of::<A::Stored>());
        let start = to.cast::<u8>().wrapping_sub(first_page * page_bytes);
        let pages = Self { start, table: std::ptr::null(), page_bytes, kv_head: 0, depth, latent: true };
        for position in (first_page * PAGE_TOKENS..positions.end.next_multiple_of(PAGE_TOKENS)).step_by(A::WIDTH) {
            let keys = self.keys::<A>(position).add((self.depth - depth) * A::WIDTH);
            for at in (0..depth * A::WIDTH).step_by(A::WIDTH * A::WIDTH) {
                let (from, to) = (keys.add(at), pages.values::<A>(position).add(at));
                let count = A::WIDTH * A::WIDTH;
                transpose_square::<A>(slice::from_raw_parts(from, count), slice::from_raw_parts_mut(to, count));
            }
        }
        pages
    }
}

/// Swaps the columns and the depth of a panel that is `WIDTH` deep.
#[inline(always)]
unsafe fn transpose_square<A: Arithmetic>(from: &[A::Stored], to: &mut [A::Stored]) {
    // In squares of `DEPTH`, which lie together on both sides.
    for token in (0..A::WIDTH).step_by(A::DEPTH) {
        for column in (0..A::WIDTH).step_by(A::DEPTH) {
            let (source, target) = (A::panel_index(0, token, column), A::panel_index(0, column, token));
            for at in 0..A::DEPTH * A::DEPTH {
                *to.get_unchecked_mut(target + at) =
                    *from.get_unchecked(source + at % A::DEPTH * A::DEPTH + at / A::DEPTH);
            }
        }
    }
}

c_struct! {
    /// Normalizes and rotates the keys, and stores them with the values. What pads a head is finite.
    pub struct WriteKV {
        paged: PagedKV,
        /// Either may be null.
        key_norm: *const NormWeights,
        value_norm: *const NormWeights,
    }
}

impl CacheKernel for WriteKV {
    unsafe fn tasks(&self) -> usize {
        self.paged.tasks(self.paged.kv_heads)
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker) {
        let paged = &self.paged;
        let (prefix_group, kv_head) = paged.task(task);
        let [keys, values] = worker.scratch([padded(paged.head_size); 2]);
        keys.fill(0.0);
        values.fill(0.0);
        for span in prefix_group {
            let pages = paged.pages_of(span, kv_head);
            for token in 0..span.tokens as usize {
                let (row, position) = (span.row as usize + token, span.position as usize + token);
                let (key, value) = (&mut keys[..paged.head_size], &mut values[..paged.head_size]);
                paged.prepare::<A>(row, paged.heads + kv_head, self.key_norm, key);
                if paged.latent_size > 0 {
                    scale_latent::<A>(&pages, position, key);
                    write_key::<A>(&pages, position, keys);
                    continue;
                }
                let given = paged.head(row, paged.heads + paged.kv_heads + kv_head);
                match self.value_norm.as_ref() {
                    Some(norm) => norm.for_row(&paged.qkv, row).apply::<A::Vector>(given, value),
                    None => value.copy_from_slice(given),
                }
                if A::INT16 {
                    let [key_scale, value_scale] = pages.scales::<A>(position);
                    (*key_scale, *value_scale) =
                        (int16::scale_by_norm::<A::Vector>(key), int16::scale_by_absmax(value));
                }
                write_key::<A>(&pages, position, keys);
                write_value::<A>(&pages, position, values);
            }
        }
    }
}

#[inline(always)]
unsafe fn scale_latent<A: Arithmetic>(pages: &HeadPages, position: usize, key: &mut [f32]) {
    if A::INT16 {
        let ([key_scale, value_scale], scale) = (pages.scales::<A>(position), int16::scale_latent::<A::Vector>(key));
        // A value's scale is finite: see `scale_by_absmax`.
        (*key_scale, *value_scale) = (scale, scale.min(f32::MAX));
    }
}

/// Both take a padded head, and narrow `ALIGN` numbers at a time before they scatter them.
#[inline(always)]
unsafe fn write_key<A: Arithmetic>(pages: &HeadPages, position: usize, key: &[f32]) {
    let start = pages.keys::<A>(position).add(A::panel_index(0, position % A::WIDTH, 0));
    for (index, run) in key.as_chunks().0.iter().enumerate() {
        let (to, run) = (start.add(index * ALIGN * A::WIDTH), narrow::<A::Stored>(run));
        for at in (0..ALIGN).step_by(A::DEPTH) {
            to.add(A::panel_index(0, 0, at)).copy_from_nonoverlapping(run.as_ptr().add(at), A::DEPTH);
        }
    }
}

#[inline(always)]
unsafe fn write_value<A: Arithmetic>(pages: &HeadPages, position: usize, value: &[f32]) {
    let start = pages.values::<A>(position).add(A::panel_index(0, 0, position % A::WIDTH));
    for (index, run) in value.as_chunks().0.iter().enumerate() {
        let (to, run) = (start.add(index * ALIGN * A::WIDTH), narrow::<A::Stored>(run));
        for (at, &number) in run.iter().enumerate() {
            *to.add(A::panel_index(A::WIDTH, at, 0)) = number;
        }
    }
}

#[inline(always)]
fn narrow<S: Stored>(run: &[f32; ALIGN]) -> [S; ALIGN] {
    let mut narrowed = [S::narrow(0.0); ALIGN];
    for (to, &number) in narrowed.iter_mut().zip(run) {
        *to = S::narrow(number);
    }
    // Without this, the compiler would narrow them one by one as it scatters.
    black_box(narrowed)
}
