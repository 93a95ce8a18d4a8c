//! The formats in which a weight matrix is kept. Each knows its layout, and how to multiply by it.
//!
//! A matrix is cut into *N-blocks* of `ALIGN` outputs, and an N-block into *chunks* of about a kilobyte. The chunks
//! go round-robin, in the order of their use, to a few memory *streams* that lie far apart, because a core's
//! prefetchers bring in more bytes a second along several streams than along one.
//!
//! The input rows are packed too: tile by tile, in the order of their use.

pub mod as_bytes;
pub mod dense;
pub mod dot;
#[cfg(target_arch = "x86_64")]
pub mod integer;
pub mod packed_bf16;
pub mod quantized;
pub mod rotated;
#[cfg(target_arch = "aarch64")]
pub mod sdot;
#[cfg(target_arch = "x86_64")]
pub mod vnni;

use std::array::from_fn;
use std::ops::Range;

use crate::arithmetic::{ALIGN, Dtype};
use crate::ffi::{c_enum, c_struct, c_types};
use crate::tile::{Prefetch, Tiling};
use crate::vector::prefetch;

pub const STREAMS: usize = 4;
/// How far ahead of itself a single tile reads, in each stream.
const PREFETCH_BYTES: usize = 4096;
/// The same where most is left to the hardware's prefetchers.
const NEAR_PREFETCH_BYTES: usize = 256;
/// How much of each stream is fetched before a matmul starts. More would hold up the task that asks for it.
const HEAD_START_BYTES: usize = 2048;
/// And how much while a worker waits. All streams together take half of a small L2 cache.
const MOST_UPCOMING_BYTES: usize = 64 << 10;

pub trait Format: Sync {
    /// The most rows of a tile.
    fn tile_rows(&self) -> usize;
    /// How many chunks an N-block has, and the bytes of each.
    fn chunks(&self, weight: &Weight) -> (usize, usize);
    /// The four-byte words that a row of `columns` takes when it is packed.
    fn row_words(&self, columns: usize) -> usize;

    /// Copies `source`'s `outputs`, which lie in one N-block, to zeroed memory.
    unsafe fn pack_weight(&self, weight: &Weight, source: &SourceRows, outputs: Range<usize>);
    /// Writes the columns of one output.
    unsafe fn look_up(&self, weight: &Weight, output: usize, columns: &mut [f32]);
    /// Makes `values` the `row` of a tile of `height` rows.
    unsafe fn pack_input(&self, weight: &Weight, values: &[f32], tile: *mut f32, height: usize, row: usize);
    unsafe fn multiply(&self, matmul: &Matmul);
}

c_enum! {
    /// What a stored number stands for.
    #[derive(Clone, Copy)]
    pub enum WeightType {
        /// Itself, in the engine's dtype.
        Dense,
        /// A `bf16`, in twelve bits.
        PackedBf16,
        /// From here on, `(value(code) - zero) * scale`, group by group.
        Int4,
        Int8,
        Nf4,
        Fp8,
        Fp4,
        /// The same in groups of 16, as NVFP4 has them.
        Fp4Group16,
        Int5,
        /// GGUF's K-quants, in which each block of a group has a scale of its own: see `quantized`.
        Q4K,
        Q5K,
        Q6K,
        /// These two are rounded by the kernels: see `rotated`.
        RotatedInt8,
        RotatedInt12,
    }
}

c_struct! {
    /// A matrix of `[outputs, columns]`.
    pub struct Weight {
        /// These four are set by `shardline_lay_out`.
        pub format: Option<&'static dyn Format>,
        pub chunks: usize,
        pub chunk_bytes: usize,
        pub row_words: usize,
        pub streams: [*mut u8; STREAMS],
        /// For each N-block, if it is packed bfloat16.
        pub codebooks: *const packed_bf16::Codebook,
        /// If it is rotated: a `bf16` for each group of each output, padded to whole N-blocks.
        pub group_scales: *mut u16,
        pub outputs: usize,
        pub columns: usize,
        /// `[columns]`: the input that each multiplies, or -1 for none. Null if they are the inputs in order.
        pub order: *const i32,
        /// Columns that share a scale: a multiple of `ALIGN`, but for `Fp4Group16`.
        pub group: usize,
        pub weight_type: WeightType,
        pub scales: Dtype,
        /// Of all groups; negative if each has its own.
        pub zero: i32,
        /// Of all scales, if the codes are FP4.
        pub factor: f32,
    }
}

c_types! {
    Option<&'static dyn Format> => "ctypes.c_void_p * 2" as "Any",
}

impl Weight {
    #[inline(always)]
    pub unsafe fn format(&self) -> &'static dyn Format {
        self.format.unwrap_unchecked()
    }

    /// The chunks of `n_block`, from `first` on.
    #[inline(always)]
    fn chunks(&self, n_block: usize, first: usize) -> Chunks {
        let at = |chunk: usize| self.streams[chunk % STREAMS].wrapping_add(chunk / STREAMS * self.chunk_bytes);
        Chunks { next: from_fn(|ahead| at(n_block * self.chunks + first + ahead)), bytes: self.chunk_bytes }
    }

    pub fn upcoming(&self, n_blocks: Range<usize>) -> Upcoming {
        let end = MOST_UPCOMING_BYTES.min(n_blocks.len() * self.chunks * self.chunk_bytes / STREAMS);
        Upcoming { streams: self.chunks(n_blocks.start, 0).next.map(<*mut u8>::addr), at: 0, end }
    }
}

/// The weights that a worker will read next. Without it, memory would be idle between matmuls.
#[derive(Default)]
pub struct Upcoming {
    streams: [usize; STREAMS],
    at: usize,
    end: usize,
}

impl Upcoming {
    pub fn fetch_start(&mut self) {
        while self.at < HEAD_START_BYTES && self.fetch() {}
    }

    /// Prefetches a line of each stream, unless none is left.
    pub fn fetch(&mut self) -> bool {
        let is_left = self.at < self.end;
        if is_left {
            self.streams.iter().for_each(|start| prefetch(std::ptr::without_provenance(start + self.at)));
            self.at += 64;
        }
        is_left
    }
}

/// Goes through chunks in order.
#[derive(Clone, Copy)]
struct Chunks {
    next: [*mut u8; STREAMS],
    bytes: usize,
}

impl Chunks {
    /// Chunks of `bytes` each that lie one after another.
    #[inline(always)]
    fn in_order(start: *mut u8, bytes: usize) -> Self {
        Self { next: from_fn(|chunk| start.wrapping_add(chunk * bytes)), bytes: STREAMS * bytes }
    }

    #[inline(always)]
    fn take(&mut self) -> *mut u8 {
        let [first, second, third, fourth] = self.next;
        self.next = [second, third, fourth, first.wrapping_add(self.bytes)];
        first
    }
}

c_struct! {
    /// The outputs from `first` on, before they are packed.
    pub struct SourceRows {
        /// `[rows, columns]`, in the engine's dtype or one code a byte; `f32` if they are to be rotated.
        pub values: *const u8,
        /// `[rows, groups]` each, where the weight has them. A zero is a byte.
        pub scales: *const u8,
        pub zeros: *const u8,
        pub minimum_scales: *const u16,
        /// `[rows, blocks]` each, of `i8`, where a K-quant has them.
        pub block_scales: *const u8,
        pub minimums: *const u8,
        pub first: usize,
        pub rows: usize,
    }
}

/// Some tiles of packed rows times one N-block.
pub struct Matmul<'a> {
    pub weight: &'a Weight,
    pub n_block: usize,
    /// From the first of all tiles on, as is `out`.
    pub packed_input: *const f32,
    pub tiling: Tiling,
    pub tiles: Range<usize>,
    /// `[ALIGN]`
    pub bias: *const f32,
    /// `ALIGN` values in each row, and the rows `stride` apart.
    pub out: *mut f32,
    pub stride: usize,
    /// `dense::K_BLOCK_BYTES`
    pub scratch: *mut f32,
}

impl Matmul<'_> {
    /// Prefetches the outputs of some rows, whose stores would otherwise wait for memory at the end of a tile.
    #[inline(always)]
    fn fetch_outputs(&self, rows: Range<usize>) {
        for out in rows.map(|row| self.out.wrapping_add(row * self.stride)) {
            (0..ALIGN).step_by(16).for_each(|at| prefetch(out.wrapping_add(at).cast()));
        }
    }
}

/// What a tile prefetches while it reads a chunk.
#[derive(Clone, Copy)]
struct PrefetchPlan {
    /// In bytes: from the chunk, from one reader's part to the next, and from one prefetch to the next.
    lead: usize,
    part: usize,
    step: usize,
}

impl PrefetchPlan {
    /// A lone reader is bound by memory, and fetches just ahead of itself.
    #[inline(always)]
    fn streaming(weight: &Weight) -> Self {
        Self { lead: PREFETCH_BYTES.max(weight.chunk_bytes), part: 0, step: 64 }
    }

    /// For any number of readers. The hardware's prefetchers follow it, and do the reading from memory.
    const NEAR: Self = Self { lead: NEAR_PREFETCH_BYTES, part: 0, step: 64 };

    /// `readers` go through the same `length` chunks in turn. Each fetches its part of the next ones meanwhile, in
    /// `fetches` prefetches a chunk.
    #[inline(always)]
    fn shared(weight: &Weight, length: usize, readers: usize, fetches: usize) -> Self {
        let bytes = weight.chunk_bytes;
        Self { lead: length.div_ceil(STREAMS) * bytes, part: bytes / readers, step: bytes.div_ceil(readers * fetches) }
    }

    #[inline(always)]
    fn of(self, reader: usize) -> Self {
        Self { lead: self.lead + reader * self.part, ..self }
    }

    #[inline(always)]
    fn during(self, chunk: *const u8) -> Prefetch {
        Prefetch::new(chunk.wrapping_add(self.lead), self.step)
    }
}
