//! The forms in which a weight matrix is kept. Each knows its layout, and how to multiply by it.
//!
//! A matrix is cut into *strips* of `ALIGN` outputs, and a strip into *units* of about a kilobyte. The units are
//! dealt in the order of their use to a few *streams* that lie far apart, because a core's prefetchers bring in more
//! bytes a second along several streams than along one.
//!
//! The rows that multiply a matrix are *staged* tile by tile, in the order of their use too.

pub mod dense;
pub mod dot;
pub mod grouped;
pub mod integer;
pub mod squeezed;

use std::ops::Range;

use crate::Dtype;
use crate::tile::{Prefetch, Tiling};

const STREAMS: usize = 4;
/// How far ahead of itself a single tile reads, in each stream.
const AHEAD_BYTES: usize = 1024;

pub trait Format: Sync {
    /// The most rows of a tile.
    fn tile_rows(&self) -> usize;
    /// How many a strip has, and the bytes of each.
    fn units(&self, weight: &Weight) -> (usize, usize);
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
    /// Itself, in the engine's dtype.
    Dense,
    /// The same in fewer bits.
    Squeezed,
    /// From here on, `(value(code) - zero) * scale`, group by group.
    Int4,
    Int8,
    Nf4,
    Fp8,
}

/// A matrix of `[outputs, columns]`.
#[repr(C)]
pub struct Weight {
    /// These three are set by `shardline_lay_out`.
    pub format: Option<&'static dyn Format>,
    pub units: usize,
    pub unit_bytes: usize,
    pub streams: [*mut u8; STREAMS],
    /// For each strip, if it is squeezed.
    pub keys: *const squeezed::Key,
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

    #[inline(always)]
    pub fn strip(&self, number: usize) -> Strip<'_> {
        Strip { weight: self, number, first: number * self.units }
    }
}

#[derive(Clone, Copy)]
pub struct Strip<'a> {
    weight: &'a Weight,
    number: usize,
    /// Among all units.
    first: usize,
}

impl Strip<'_> {
    #[inline(always)]
    fn unit(&self, unit: usize) -> *mut u8 {
        let unit = self.first + unit;
        self.weight.streams[unit % STREAMS].wrapping_add(unit / STREAMS * self.weight.unit_bytes)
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
    pub strip: Strip<'a>,
    /// The strip that will most likely follow.
    pub upcoming: Strip<'a>,
    /// From the first of all tiles on, as is `out`.
    pub staged: *const f32,
    pub tiling: Tiling,
    pub tiles: Range<usize>,
    /// `[ALIGN]`
    pub bias: *const f32,
    /// `ALIGN` values in each row, and the rows `stride` apart.
    pub out: *mut f32,
    pub stride: usize,
    /// `dense::STRETCH_BYTES`
    pub scratch: *mut f32,
}

impl Product<'_> {
    /// For `readers` that go through the same `length` units in turn, with `fetches` prefetches during each unit.
    ///
    /// A lone reader is bound by memory and fetches just ahead of itself. Several reuse the units from the cache,
    /// and each fetches its part of the next ones meanwhile.
    #[inline(always)]
    fn ahead(&self, length: usize, readers: usize, fetches: usize) -> Ahead<'_> {
        let bytes = self.weight.unit_bytes;
        let lead = if readers == 1 { length.min(STREAMS * AHEAD_BYTES.div_ceil(bytes)) } else { length };
        Ahead { product: self, lead, reader: 0, part: bytes / readers, step: bytes.div_ceil(readers * fetches) }
    }
}

#[derive(Clone, Copy)]
struct Ahead<'a> {
    product: &'a Product<'a>,
    /// In units.
    lead: usize,
    reader: usize,
    /// In bytes: a reader's part of a unit, and a prefetch's.
    part: usize,
    step: usize,
}

impl Ahead<'_> {
    #[inline(always)]
    fn during(&self, unit: usize) -> Prefetch {
        let Product { weight, strip, upcoming, .. } = self.product;
        let start = match (unit + self.lead).checked_sub(weight.units) {
            None => strip.unit(unit + self.lead),
            Some(unit) => upcoming.unit(unit),
        };
        Prefetch::new(start.wrapping_add(self.reader * self.part), self.step)
    }
}
