//! How one vector level multiplies activations by one storage type, and the layouts that follow from it.
//!
//! The right operand of a matmul (weights, keys, values) lies in *panels* of `WIDTH` columns, each
//! `[depth / DEPTH][WIDTH][DEPTH]`, so that it streams in the order of its use.
//!
//! The left operand (activations, queries) is *packed* as `[depth / WIDTH][rows][LINE]` four-byte words of
//! `DEPTH` values, so that the rows of a tile lie at constant offsets.

#[cfg(target_arch = "x86_64")]
pub mod x86;

use std::marker::PhantomData;

use half::{bf16, f16};

use crate::ffi::c_enum;
use crate::vector::{Vector, methods, round};

/// Every row and panel is padded to a multiple of this, the widest level's `WIDTH`.
pub const ALIGN: usize = 32;

pub fn padded(width: usize) -> usize {
    width.next_multiple_of(ALIGN)
}

c_enum! {
    /// The type in which weights and the cache are stored. Activations are always `f32`.
    #[derive(Clone, Copy)]
    pub enum Dtype {
        Float32,
        Float16,
        Bfloat16,
    }
}

impl Dtype {
    #[inline(always)]
    pub fn bytes(self) -> usize {
        if matches!(self, Self::Float32) { 4 } else { 2 }
    }
}

pub trait Stored: Copy + 'static {
    /// A panel's two vectors share their 32-bit lanes, from which a shift and a mask widen them.
    const PAIRED: bool;
    /// Saturates, and never gives NaN: stale values in the cache are multiplied by zero, which must give zero.
    fn narrow(value: f32) -> Self;
    fn widen(self) -> f32;
}

/// A stored type that needs no scale, as weights are.
pub trait Float: Stored {
    unsafe fn load<V: Vector>(from: *const Self) -> V;
}

macro_rules! float {
    ($type:ty, $narrow:expr, $load:ident, $paired:literal) => {
        impl Stored for $type {
            const PAIRED: bool = $paired;
            #[inline(always)]
            fn narrow(value: f32) -> Self {
                $narrow(value.max(f32::from(Self::MIN)).min(f32::from(Self::MAX)))
            }
            #[inline(always)]
            fn widen(self) -> f32 {
                f32::from(self)
            }
        }

        impl Float for $type {
            #[inline(always)]
            unsafe fn load<V: Vector>(from: *const Self) -> V {
                V::$load(from)
            }
        }
    };
}
float!(f32, f32::from, load, false);
float!(f16, f16::from_f32, load_f16, false);
float!(bf16, finite_bf16, load_bf16, true);

/// As `bf16::from_f32`, whose branches would keep a loop from being vectorized.
#[inline(always)]
fn finite_bf16(value: f32) -> bf16 {
    let bits = value.to_bits();
    bf16::from_bits(((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16)
}

impl Stored for i16 {
    const PAIRED: bool = false;

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        round(value.max(Self::MIN.into()).min(Self::MAX.into())) as Self
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        self.into()
    }
}

pub trait Arithmetic: 'static {
    type Vector: Vector;
    type Stored: Stored;
    type Operand: Copy;
    /// Multiply-adds that one instruction does in a lane.
    const DEPTH: usize;
    /// Columns of a panel: two vectors.
    const WIDTH: usize = 2 * Self::Vector::LANES;
    /// Words that hold `WIDTH` packed values.
    const LINE: usize = Self::WIDTH / Self::DEPTH;
    /// Whether operands are rounded to `i16` and summed in `i32`. The caller then scales them: see `int16`.
    const INT16: bool = false;

    /// As [`Vector::vectorize`].
    unsafe fn vectorize<T>(body: impl FnOnce() -> T) -> T;
    /// Writes one line.
    unsafe fn pack_line(to: *mut f32, low: Self::Vector, high: Self::Vector);
    unsafe fn broadcast(word: *const f32) -> Self::Operand;
    /// `DEPTH` of a panel's depth.
    unsafe fn load(from: *const Self::Stored) -> [Self::Operand; 2];
    unsafe fn multiply_add(sum: Self::Vector, x: Self::Operand, w: Self::Operand) -> Self::Vector;

    /// Lane by lane, the word that holds `even` and, if `DEPTH` is two, `odd`. Not for `INT16`.
    #[inline(always)]
    unsafe fn pack_pair(even: Self::Vector, _odd: Self::Vector) -> Self::Vector {
        even
    }

    /// `2^x` for `x` of at most zero, about as precisely as packing keeps it. Exactly 0 at minus infinity.
    #[inline(always)]
    unsafe fn exp2_operand(x: Self::Vector) -> Self::Vector {
        x.exp2_below_128()
    }

    /// Where element (`column`, `k`) lies in consecutive panels of `depth`.
    #[inline(always)]
    fn panel_index(depth: usize, column: usize, k: usize) -> usize {
        let (panel, column) = (column / Self::WIDTH, column % Self::WIDTH);
        let (half, lane) = (column / Self::Vector::LANES, column % Self::Vector::LANES);
        let column = if Self::DEPTH == 1 && Self::Stored::PAIRED { 2 * lane + half } else { column };
        panel * depth * Self::WIDTH + (k / Self::DEPTH * Self::WIDTH + column) * Self::DEPTH + k % Self::DEPTH
    }

    /// Packs `values`, padded with zeros, as one row of an operand whose lines are `stride` words apart.
    #[inline(always)]
    unsafe fn pack_row(mut to: *mut f32, stride: usize, values: &[f32]) {
        let mut tail = [0.0; ALIGN];
        let (whole, rest) = values.split_at(values.len() / ALIGN * ALIGN);
        if !rest.is_empty() {
            tail[..rest.len()].copy_from_slice(rest);
        }
        for part in [whole, &tail[..padded(rest.len())]] {
            for line in part.chunks_exact(Self::WIDTH) {
                let (low, high) = (line.as_ptr(), line.as_ptr().add(Self::Vector::LANES));
                Self::pack_line(to, Self::Vector::load(low), Self::Vector::load(high));
                to = to.wrapping_add(stride);
            }
        }
    }
}

/// Widens the stored operand to `f32` as it is loaded.
pub struct Widening<V, S>(PhantomData<(V, S)>);

impl<V: Vector, S: Float> Arithmetic for Widening<V, S> {
    type Vector = V;
    type Stored = S;
    type Operand = V;
    const DEPTH: usize = 1;

    #[inline(always)]
    unsafe fn vectorize<T>(body: impl FnOnce() -> T) -> T {
        V::vectorize(body)
    }

    methods! {
        fn pack_line(to: *mut f32, low: V, high: V) = {
            low.store(to);
            high.store(to.add(V::LANES));
        };
        fn broadcast(word: *const f32) -> V = V::splat(*word);
        fn load(from: *const S) -> [V; 2] =
            if S::PAIRED { V::load(from.cast()).halves() } else { [S::load(from), S::load(from.add(V::LANES))] };
        fn multiply_add(sum: V, x: V, w: V) -> V = x.mul_add(w, sum);
    }
}
