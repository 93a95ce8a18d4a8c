//! The micro-kernel of dense matmuls: a few packed rows times a panel, summed in registers.

use std::hint::black_box;
use std::ops::Range;

use crate::arithmetic::{ALIGN, Arithmetic};
use crate::vector::{Vector, prefetch};

/// Up to so many rows leave registers to spare, for unrolling.
pub const FEW_ROWS: usize = 4;

/// Memory to prefetch while a tile computes.
pub struct Prefetch {
    next: *const u8,
    step: usize,
}

impl Prefetch {
    #[inline(always)]
    pub fn new<T>(start: *const T, step: usize) -> Self {
        Self { next: start.cast(), step }
    }

    #[inline(always)]
    pub fn fetch(&mut self) {
        prefetch(self.next);
        self.next = self.next.wrapping_add(self.step);
    }
}

pub struct Tile<A: Arithmetic, const ROWS: usize, const PANELS: usize = 1>([[[A::Vector; 2]; PANELS]; ROWS]);

impl<A: Arithmetic, const ROWS: usize, const PANELS: usize> Tile<A, ROWS, PANELS> {
    /// Cache lines that `accumulate` reads of its panels, and as many that it fetches.
    pub const FETCHES: usize = PANELS * A::WIDTH * A::WIDTH * size_of::<A::Stored>() / 64;
    /// Words of a line that are unrolled together: at least a cache line of the panels. The compiler would leave a
    /// long run of many rows as a loop, behind a burst of prefetches.
    const RUN: usize = if ROWS <= FEW_ROWS { 4 } else { A::LINE.div_ceil(Self::FETCHES) };

    #[inline(always)]
    pub unsafe fn zero() -> Self {
        Self([[[A::Vector::splat(0.0); 2]; PANELS]; ROWS])
    }

    #[inline(always)]
    pub unsafe fn load(from: *const f32, stride: usize) -> Self {
        let mut tile = Self::zero();
        for (row, sums) in tile.0.iter_mut().enumerate() {
            for (index, sum) in sums.as_flattened_mut().iter_mut().enumerate() {
                *sum = A::Vector::load(from.add(row * stride + index * A::Vector::LANES));
            }
        }
        tile
    }

    /// Replaces each vector of sums by `function(row, column, sums)`.
    #[inline(always)]
    pub unsafe fn map(&mut self, function: impl Fn(usize, usize, A::Vector) -> A::Vector) {
        for (row, sums) in self.0.iter_mut().enumerate() {
            for (index, sum) in sums.as_flattened_mut().iter_mut().enumerate() {
                *sum = function(row, index * A::Vector::LANES, *sum);
            }
        }
    }

    #[inline(always)]
    pub unsafe fn store(&self, to: *mut f32, stride: usize) {
        for (row, sums) in self.0.iter().enumerate() {
            for (index, sum) in sums.as_flattened().iter().enumerate() {
                sum.store(to.add(row * stride + index * A::Vector::LANES));
            }
        }
    }

    /// Adds one line of packed rows times as much of the depth of `panels`, which lie `depth * WIDTH` apart.
    #[inline(always)]
    pub unsafe fn accumulate(
        &mut self,
        packed: *const f32,
        panels: *const A::Stored,
        depth: usize,
        ahead: &mut Prefetch,
    ) {
        self.accumulate_from::<false>(
            packed,
            ahead,
            #[inline(always)]
            |panel, k| A::load(panels.add(A::panel_index(depth, panel * A::WIDTH, k))),
        );
    }

    /// The same, with a function that loads a panel at a depth. If that `DECODES`, four words are unrolled for it.
    #[inline(always)]
    pub unsafe fn accumulate_from<const DECODES: bool>(
        &mut self,
        packed: *const f32,
        ahead: &mut Prefetch,
        load: impl Fn(usize, usize) -> [A::Operand; 2],
    ) {
        // The compiler would keep the rows' operands for the second panel, in registers that the sums need.
        let packed =
            [packed, if ROWS * PANELS == A::Vector::TILE_ROWS && PANELS > 1 { black_box(packed) } else { packed }];
        let words = if DECODES { 4 } else { Self::RUN };
        for run in 0..A::LINE / words {
            for _ in 0..Self::FETCHES * words / A::LINE {
                ahead.fetch();
            }
            for offset in 0..words {
                let word = run * words + offset;
                for (panel, packed) in packed[..PANELS].iter().enumerate() {
                    let [low, high] = load(panel, word * A::DEPTH);
                    for (row, sums) in self.0.iter_mut().enumerate() {
                        let (x, sums) = (A::broadcast(packed.add(row * A::LINE + word)), &mut sums[panel]);
                        *sums = [A::multiply_add(sums[0], x, low), A::multiply_add(sums[1], x, high)];
                        if ROWS > FEW_ROWS {
                            // The compiler would take the rows backwards every other time, and wait at each turn.
                            *sums = [sums[0].opaque(), sums[1].opaque()];
                        }
                    }
                }
            }
        }
    }
}

/// Whether a tile of `rows` takes two panels at once: with one, each of its few sums would wait for itself.
pub const fn takes_two_panels<A: Arithmetic>(rows: usize) -> bool {
    2 * A::WIDTH <= ALIGN && 2 * rows <= A::Vector::TILE_ROWS
}

/// Rows cut into the fewest tiles, of even heights: a short tile would wait on its own sums.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub count: usize,
    height: usize,
    /// The leading tiles that have one more row.
    taller: usize,
}

impl Tiling {
    #[inline(always)]
    pub fn new(rows: usize, most: usize) -> Self {
        if rows <= most {
            return Self { count: rows.min(1), height: rows, taller: 0 };
        }
        let count = rows.div_ceil(most);
        Self { count, height: rows / count, taller: rows % count }
    }

    #[inline(always)]
    pub fn rows(&self, tile: usize) -> Range<usize> {
        let start = |tile: usize| tile * self.height + tile.min(self.taller);
        start(tile)..start(tile + 1)
    }

    /// The rows of the tile that holds `row`.
    #[inline(always)]
    pub fn around(&self, row: usize) -> Range<usize> {
        let in_taller = row < self.taller * (self.height + 1);
        self.rows(if in_taller { row / (self.height + 1) } else { (row - self.taller) / self.height })
    }
}

/// Evaluates `$body` inside `$level::vectorize`, with the constant `$rows` equal to `$height`, at most `$most`.
macro_rules! with_height {
    ($level:ident, $most:expr, $rows:ident = $height:expr, $body:expr) => {
        with_height!($level, $most, $rows = $height, $body, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    ($level:ident, $most:expr, $rows:ident = $height:expr, $body:expr, $($each:literal)*) => {
        match $height {
            $($each if const { $each <= $most } => {
                const $rows: usize = $each;
                $level::vectorize(#[inline(always)] || $body)
            })*
            height => unreachable!("a tile of {height} rows"),
        }
    };
}
pub(crate) use with_height;
