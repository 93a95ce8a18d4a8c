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

use std::array::from_fn;
use std::ops::Range;

use crate::Dtype;
use crate::tile::{Prefetch, Tiling};
use crate::vector::prefetch;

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
    unsafe fn stage(&self, weight: &Weight, values: &[f32], tile: *mut f32, height: usize, row: usize);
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

    /// The units of `strip`, from `first` on.
    #[inline(always)]
    fn units(&self, strip: usize, first: usize) -> Units {
        let at = |unit: usize| self.streams[unit % STREAMS].wrapping_add(unit / STREAMS * self.unit_bytes);
        Units { next: from_fn(|ahead| at(strip * self.units + first + ahead)), bytes: self.unit_bytes }
    }

    /// Asks for the start of each stream from `strip` on.
    pub fn fetch(&self, strip: usize) {
        for start in self.units(strip, 0).next {
            (0..AHEAD_BYTES).step_by(64).for_each(|at| prefetch(start.wrapping_add(at)));
        }
    }
}

/// Goes through units in order.
#[derive(Clone, Copy)]
struct Units {
    next: [*mut u8; STREAMS],
    bytes: usize,
}

impl Units {
    /// Units of `bytes` each that lie one after another.
    #[inline(always)]
    fn in_order(start: *mut u8, bytes: usize) -> Self {
        Self { next: from_fn(|unit| start.wrapping_add(unit * bytes)), bytes: STREAMS * bytes }
    }

    #[inline(always)]
    fn take(&mut self) -> *mut u8 {
        let [first, second, third, fourth] = self.next;
        self.next = [second, third, fourth, first.wrapping_add(self.bytes)];
        first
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
    pub strip: usize,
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

/// What a tile fetches while it reads a unit.
#[derive(Clone, Copy)]
struct Ahead {
    /// In bytes: from the unit, from one reader's part to the next, and from one prefetch to the next.
    lead: usize,
    part: usize,
    step: usize,
}

impl Ahead {
    /// A lone reader is bound by memory, and fetches just ahead of itself.
    #[inline(always)]
    fn streaming(weight: &Weight) -> Self {
        Self { lead: AHEAD_BYTES.max(weight.unit_bytes), part: 0, step: 64 }
    }

    /// `readers` go through the same `length` units in turn. Each fetches its part of the next ones meanwhile, in
    /// `fetches` prefetches a unit.
    #[inline(always)]
    fn shared(weight: &Weight, length: usize, readers: usize, fetches: usize) -> Self {
        let bytes = weight.unit_bytes;
        Self { lead: length.div_ceil(STREAMS) * bytes, part: bytes / readers, step: bytes.div_ceil(readers * fetches) }
    }

    #[inline(always)]
    fn of(self, reader: usize) -> Self {
        Self { lead: self.lead + reader * self.part, ..self }
    }

    #[inline(always)]
    fn during(self, unit: *const u8) -> Prefetch {
        Prefetch::new(unit.wrapping_add(self.lead), self.step)
    }
}
