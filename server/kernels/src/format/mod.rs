//! The forms in which a weight matrix is kept. Each knows its layout, and how to multiply by it.
//!
//! A matrix lies in *strips* of `ALIGN` outputs, each in the order of its use. The rows that multiply it are
//! *staged* tile by tile, in the order of their use too.

pub mod dense;
pub mod dot;
pub mod grouped;
#[cfg(target_arch = "x86_64")]
pub mod integer;

use std::ops::Range;

use crate::Dtype;
use crate::arithmetic::ALIGN;
use crate::tile::{Prefetch, Tiling};

/// How far ahead of itself a single tile reads.
const STREAM_AHEAD_BYTES: usize = 4096;

pub trait Format: Sync {
    /// The most rows of a tile.
    fn tile_rows(&self) -> usize;
    fn strip_bytes(&self, weight: &Weight) -> usize;
    /// The four-byte cells that a row of `columns` takes when it is staged.
    fn row_cells(&self, columns: usize) -> usize;

    /// Copies `source`'s `outputs`, which lie in one strip, to zeroed memory.
    unsafe fn pack(&self, weight: &Weight, source: &Source, outputs: Range<usize>);
    /// Writes the columns of one output.
    unsafe fn look_up(&self, weight: &Weight, output: usize, columns: &mut [f32]);
    /// Makes `values` the `row` of a tile of `height` rows.
    unsafe fn stage(&self, values: &[f32], tile: *mut f32, height: usize, row: usize);
    unsafe fn multiply(&self, product: &Product);
}

/// What a stored number stands for, in the order of `abi.CODES`.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum Code {
    /// Itself, in the engine's dtype. The others are `(value(code) - zero) * scale`, group by group.
    Dense,
    Int4,
    Int8,
    Nf4,
    Fp8,
}

/// A matrix of `[outputs, columns]`.
#[repr(C)]
pub struct Weight {
    /// Both set by `shardline_lay_out`.
    pub format: Option<&'static dyn Format>,
    pub strip_bytes: usize,
    pub data: *mut u8,
    pub outputs: usize,
    pub columns: usize,
    /// `[columns]`: the input that each multiplies, or -1 for none. Null if they are the inputs in order.
    pub order: *const i32,
    /// Columns that share a scale: a multiple of `ALIGN`.
    pub group: usize,
    pub code: Code,
    pub scales: Dtype,
    /// Of all groups; negative if each has its own.
    pub zero: i32,
}

const _: () = assert!(size_of::<Option<&dyn Format>>() == 2 * size_of::<usize>(), "as in `abi.py`");

impl Weight {
    #[inline(always)]
    pub unsafe fn format(&self) -> &'static dyn Format {
        self.format.unwrap_unchecked()
    }

    /// The strip that holds `output`.
    #[inline(always)]
    pub fn strip(&self, output: usize) -> *mut u8 {
        self.data.wrapping_add(output / ALIGN * self.strip_bytes)
    }
}

/// The outputs from `first` on, before they are packed.
#[repr(C)]
pub struct Source {
    /// `[rows, columns]`, in the engine's dtype or one code a byte.
    pub values: *const u8,
    /// `[rows, groups]` each, where the weight has them. A zero is a byte.
    pub scales: *const u8,
    pub zeros: *const u8,
    pub first: usize,
    pub rows: usize,
}

/// Some tiles of staged rows times one strip.
pub struct Product<'a> {
    pub weight: &'a Weight,
    pub strip: *const u8,
    /// The strip that will most likely follow.
    pub upcoming: *const u8,
    /// From the first of all tiles on, as is `out`.
    pub staged: *const f32,
    pub tiling: Tiling,
    pub tiles: Range<usize>,
    /// `[ALIGN]`
    pub bias: *const f32,
    /// `ALIGN` values in each row, and the rows `stride` apart.
    pub out: *mut f32,
    pub stride: usize,
}

impl Product<'_> {
    /// What `tile` fetches, in `steps` steps, during its `pass` of `passes` through the strip.
    ///
    /// One tile is bound by memory and reads just ahead of itself. Several tiles reuse the strip from the cache,
    /// and each fetches its part of the next one meanwhile.
    #[inline(always)]
    fn ahead(&self, pass: usize, passes: usize, tile: usize, steps: usize) -> Prefetch {
        let tiles = self.tiles.len();
        let start = if tiles == 1 { self.strip.wrapping_add(STREAM_AHEAD_BYTES) } else { self.upcoming };
        let part = self.weight.strip_bytes / (passes * tiles);
        Prefetch::new(start.wrapping_add((pass * tiles + tile - self.tiles.start) * part), part.div_ceil(steps))
    }
}
