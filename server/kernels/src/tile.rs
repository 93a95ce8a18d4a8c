//! The one micro-kernel: a few staged rows times one panel, summed in registers.

use std::ops::Range;

use crate::arithmetic::Arithmetic;
use crate::vector::{Vector, prefetch};

/// Memory to fetch while a tile computes.
#[derive(Clone, Copy)]
pub struct Prefetch {
    next: *const u8,
    step: usize,
}

impl Prefetch {
    /// From `start` on, at `1 / slowdown` of the pace at which the tile reads its own panel.
    #[inline(always)]
    pub fn new<A: Arithmetic>(start: *const A::Stored, slowdown: usize) -> Self {
        let step = step_bytes::<A>().min(64).div_ceil(slowdown);
        Self { next: start.cast(), step }
    }
}

const fn step_bytes<A: Arithmetic>() -> usize {
    A::WIDTH * A::DEPTH * size_of::<A::Stored>()
}

pub struct Tile<A: Arithmetic, const ROWS: usize>([[A::Vector; 2]; ROWS]);

impl<A: Arithmetic, const ROWS: usize> Tile<A, ROWS> {
    #[inline(always)]
    pub unsafe fn zero() -> Self {
        Self([[A::Vector::splat(0.0); 2]; ROWS])
    }

    /// Row `r` is `WIDTH` values from `from + r * stride`, times `scales[r]`.
    #[inline(always)]
    pub unsafe fn load(from: *const f32, stride: usize, scales: &[f32; ROWS]) -> Self {
        let mut tile = Self::zero();
        for (row, sums) in tile.0.iter_mut().enumerate() {
            for (half, sum) in sums.iter_mut().enumerate() {
                let lanes = A::Vector::load(from.add(row * stride + half * A::Vector::LANES));
                *sum = lanes.mul(A::Vector::splat(scales[row]));
            }
        }
        tile
    }

    #[inline(always)]
    pub unsafe fn store(&self, to: *mut f32, stride: usize) {
        for (row, [low, high]) in self.0.iter().enumerate() {
            low.store(to.add(row * stride));
            high.store(to.add(row * stride + A::Vector::LANES));
        }
    }

    /// Adds `lines` lines of staged rows, `stride` cells apart, times `panel`, in order of depth.
    #[inline(always)]
    pub unsafe fn accumulate(
        &mut self,
        staged: *const f32,
        stride: usize,
        mut panel: *const A::Stored,
        lines: usize,
        mut ahead: Prefetch,
    ) {
        for line in 0..lines {
            for cell in 0..A::LINE {
                let low = A::load(panel);
                let high = A::load(panel.add(A::Vector::LANES * A::DEPTH));
                panel = panel.add(A::WIDTH * A::DEPTH);
                for _ in 0..step_bytes::<A>().div_ceil(64) {
                    prefetch(ahead.next);
                    ahead.next = ahead.next.wrapping_add(ahead.step);
                }
                for (row, sums) in self.0.iter_mut().enumerate() {
                    let x = A::broadcast(staged.add(line * stride + row * A::LINE + cell));
                    *sums = [A::multiply_add(sums[0], x, low), A::multiply_add(sums[1], x, high)];
                }
            }
        }
    }
}

/// Cuts `rows` into the fewest tiles, of even heights: a short tile would wait on its own sums.
pub fn tiles<A: Arithmetic>(rows: Range<usize>) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let count = rows.len().div_ceil(A::Vector::TILE_ROWS);
    let (height, taller) = (rows.len() / count.max(1), rows.len() % count.max(1));
    let start = move |tile: usize| rows.start + tile * height + tile.min(taller);
    (0..count).map(move |tile| start(tile)..start(tile + 1))
}

/// Evaluates `$body` inside `$arithmetic::enter`, with the constant `$rows` equal to `$height`.
macro_rules! with_height {
    ($arithmetic:ident, $rows:ident = $height:expr, $body:expr) => {
        with_height!($arithmetic, $rows = $height, $body, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    ($arithmetic:ident, $rows:ident = $height:expr, $body:expr, $($each:literal)*) => {
        match $height {
            $($each if const { $each <= $arithmetic::Vector::TILE_ROWS } => {
                const $rows: usize = $each;
                $arithmetic::enter(#[inline(always)] || $body)
            })*
            height => unreachable!("a tile of {height} rows"),
        }
    };
}
pub(crate) use with_height;
