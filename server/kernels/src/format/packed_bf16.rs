//! Packed bfloat16: weights in twelve bits each, without loss.
//!
//! A weight's high byte is its sign and most of its exponent, and an N-block has few different ones. Four bits choose
//! among the sixteen commonest; the rare outliers with another are listed apart. Reading restores each bit, so a
//! matmul's result is that of the plain weights, for three quarters of the memory traffic.

use std::ops::Range;
use std::slice;

use half::bf16;

use super::dense::{Codec, fill};
use super::{SourceRows, Weight};
use crate::arithmetic::{ALIGN, Arithmetic};
use crate::ffi::c_struct;
use crate::vector::{Shuffles, prefetch};

c_struct! {
    /// An N-block's commonest high bytes, and its outliers.
    pub struct Codebook {
        table: [u8; 16],
        /// `[count]`, in order: a weight's index in the N-block's chunks, above its high byte.
        outliers: *mut u32,
        count: usize,
    }
}

impl Codebook {
    /// Chooses the table for an N-block of `values` and counts its outliers, for which the caller then finds room.
    pub fn build(&mut self, values: &[u16]) {
        // Side by side, or each count would wait for the one before.
        let mut counts = [[0u32; 256]; 4];
        for values in values.as_chunks::<4>().0 {
            for (counts, value) in counts.iter_mut().zip(values) {
                counts[usize::from(value >> 8)] += 1;
            }
        }
        let mut ranked: [(u32, u8); 256] =
            std::array::from_fn(|byte| (counts.iter().map(|counts| counts[byte]).sum(), byte as u8));
        let (_, _, common) = ranked.select_nth_unstable(255 - self.table.len());
        self.table = std::array::from_fn(|index| common[index].1);
        self.count = values.len() - common.iter().map(|&(count, _)| count as usize).sum::<usize>();
    }
}

/// A chunk is runs of three vectors: two of low bytes, and one whose nibbles go with the first's and the second's.
#[derive(Clone, Copy)]
pub struct PackedBf16<V> {
    table: V,
    outliers: &'static [u32],
}

impl<V: Shuffles> PackedBf16<V> {
    const BYTES: usize = 4 * V::LANES;

    /// Two vectors of weights, but for their outliers.
    #[inline(always)]
    unsafe fn decode(&self, chunk: *const u8, pair: usize) -> [V; 2] {
        let run = chunk.cast::<f32>().add(pair / 2 * 3 * V::LANES);
        let [first, second] = V::load(run.add(2 * V::LANES)).nibbles();
        let high = self.table.shuffle_bytes(if pair.is_multiple_of(2) { first } else { second });
        V::load(run.add(pair % 2 * V::LANES)).interleave(high.opaque())
    }

    /// Writes one run. Whether it has outliers.
    #[inline(always)]
    unsafe fn encode(values: &[u16], table: &[u8; 16], to: *mut f32) -> bool {
        let (mut nibbles, mut rare) = ([0u8; 64], false);
        for half in 0..2 {
            let from = values.as_ptr().cast::<f32>().add(2 * half * V::LANES);
            let [low, high] = V::load(from).deinterleave(V::load(from.add(V::LANES)));
            low.store(to.add(half * V::LANES));
            // One more than each byte's place in the table, or zero. Without branches, so that it is vectorized.
            let (mut bytes, mut places) = ([0u8; 64], [0u8; 64]);
            high.store(bytes.as_mut_ptr().cast());
            for (place, &entry) in (1..).zip(table) {
                for at in 0..Self::BYTES {
                    places[at] |= if bytes[at] == entry { place } else { 0 };
                }
            }
            for at in 0..Self::BYTES {
                nibbles[at] |= (places[at].wrapping_sub(1) & 15) << (4 * half);
                rare |= places[at] == 0;
            }
        }
        V::load(nibbles.as_ptr().cast()).store(to.add(2 * V::LANES));
        rare
    }
}

impl<V: Shuffles, A: Arithmetic<Vector = V, Stored = bf16>> Codec<A> for PackedBf16<V> {
    const PLAIN: bool = false;
    const CHUNK_BYTES: usize = A::WIDTH * ALIGN * 3 / 2;

    /// Only whole N-blocks, without padding, whose codebooks are built.
    unsafe fn pack(weight: &Weight, source: &SourceRows, outputs: Range<usize>) {
        let (mut chunks, codebook) =
            (weight.chunks(outputs.start / ALIGN, 0), &*weight.codebooks.add(outputs.start / ALIGN));
        let mut outliers = slice::from_raw_parts_mut(codebook.outliers, codebook.count).iter_mut();
        let values = &mut [0u16; ALIGN * ALIGN][..A::WIDTH * ALIGN];
        for chunk in 0..weight.chunks {
            fill::<A>(values.as_mut_ptr().cast(), chunk, weight, source, outputs.clone());
            let start = chunks.take();
            for (run, values) in values.chunks_exact(2 * Self::BYTES).enumerate() {
                let to = start.add(run * 3 * Self::BYTES).cast();
                if A::vectorize(
                    #[inline(always)]
                    || Self::encode(values, &codebook.table, to),
                ) {
                    let indices = chunk * A::WIDTH * ALIGN + run * values.len()..;
                    let high_bytes = indices.zip(values.iter().map(|value| (value >> 8) as u8));
                    for ((index, byte), outlier) in
                        high_bytes.filter(|(_, byte)| !codebook.table.contains(byte)).zip(&mut outliers)
                    {
                        *outlier = (index as u32) << 8 | u32::from(byte);
                    }
                }
            }
        }
    }

    unsafe fn open(weight: &Weight, n_block: usize) -> Self {
        let codebook = &*weight.codebooks.add(n_block);
        // Both lie in the order of the N-blocks.
        prefetch(weight.codebooks.wrapping_add(n_block + 4).cast());
        prefetch(codebook.outliers.wrapping_add(codebook.count + 16).cast());
        let table = [codebook.table; 4].as_ptr().cast::<V>().read_unaligned();
        Self { table, outliers: slice::from_raw_parts(codebook.outliers, codebook.count) }
    }

    #[inline(always)]
    unsafe fn read(&mut self, number: usize, from: *const u8, scratch: *mut bf16) -> *const bf16 {
        for run in 0..A::WIDTH * ALIGN / (2 * Self::BYTES) {
            let (from, to) = (from.add(3 * run * Self::BYTES), scratch.add(2 * run * Self::BYTES));
            to.cast::<[[V; 2]; 2]>().write_unaligned([self.decode(from, 0), self.decode(from, 1)]);
        }
        while let [outlier, later @ ..] = self.outliers
            && let index = (outlier >> 8) as usize - number * A::WIDTH * ALIGN
            && index < A::WIDTH * ALIGN
        {
            *scratch.add(index).cast::<u8>().add(1) = *outlier as u8;
            self.outliers = later;
        }
        scratch
    }

    #[inline(always)]
    fn is_direct(&self, number: usize) -> bool {
        self.outliers.first().is_none_or(|outlier| (outlier >> 8) as usize / (A::WIDTH * ALIGN) > number)
    }

    #[inline(always)]
    unsafe fn load(&self, from: *const u8, index: usize) -> [A::Operand; 2] {
        A::load(self.decode(from, index / Self::BYTES).as_ptr().cast::<bf16>().add(index % Self::BYTES))
    }
}
