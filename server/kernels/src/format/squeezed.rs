//! `bf16` weights in twelve bits each, without loss.
//!
//! A weight's high byte is its sign and most of its exponent, and a strip has few different ones. Four bits choose
//! among the sixteen commonest; the rare weights with another are listed apart. Reading restores each bit, so a
//! product's result is that of the plain weights, for three quarters of the memory traffic.

use std::ops::Range;
use std::slice;

use half::bf16;

use super::dense::{Codec, fill};
use super::{Source, Weight};
use crate::arithmetic::{ALIGN, Arithmetic};
use crate::vector::{Integers, prefetch};

/// What a strip needs beside its units.
#[repr(C)]
pub struct Key {
    table: [u8; 16],
    /// `[count]`, in order: a weight's index in the strip's units, above its high byte.
    exceptions: *mut u32,
    count: usize,
}

impl Key {
    /// Chooses the table for a strip of `values` and counts its exceptions, for which the caller then finds room.
    pub fn survey(&mut self, values: &[u16]) {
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

/// A unit is runs of three vectors: two of low bytes, and one whose nibbles go with the first's and the second's.
#[derive(Clone, Copy)]
pub struct Squeezed<V> {
    table: V,
    exceptions: &'static [u32],
}

impl<V: Integers> Squeezed<V> {
    const BYTES: usize = 4 * V::LANES;

    /// Two vectors of weights, but for their exceptions.
    #[inline(always)]
    unsafe fn decode(&self, unit: *const u8, pair: usize) -> [V; 2] {
        let run = unit.cast::<f32>().add(pair / 2 * 3 * V::LANES);
        let [first, second] = V::load(run.add(2 * V::LANES)).nibbles();
        let high = self.table.pick(if pair.is_multiple_of(2) { first } else { second });
        V::load(run.add(pair % 2 * V::LANES)).interleave(high.pinned())
    }

    /// Writes one run. Whether it has exceptions.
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

impl<V: Integers, A: Arithmetic<Vector = V, Stored = bf16>> Codec<A> for Squeezed<V> {
    const PLAIN: bool = false;
    const UNIT_BYTES: usize = A::WIDTH * ALIGN * 3 / 2;

    /// Only whole strips, without padding, that have been surveyed.
    unsafe fn pack(weight: &Weight, source: &Source, outputs: Range<usize>) {
        let (mut units, key) = (weight.units(outputs.start / ALIGN, 0), &*weight.keys.add(outputs.start / ALIGN));
        let mut exceptions = slice::from_raw_parts_mut(key.exceptions, key.count).iter_mut();
        let values = &mut [0u16; ALIGN * ALIGN][..A::WIDTH * ALIGN];
        for unit in 0..weight.units {
            fill::<A>(values.as_mut_ptr().cast(), unit, weight, source, outputs.clone());
            let start = units.take();
            for (run, values) in values.chunks_exact(2 * Self::BYTES).enumerate() {
                let to = start.add(run * 3 * Self::BYTES).cast();
                if A::enter(
                    #[inline(always)]
                    || Self::encode(values, &key.table, to),
                ) {
                    let indices = unit * A::WIDTH * ALIGN + run * values.len()..;
                    let high_bytes = indices.zip(values.iter().map(|value| (value >> 8) as u8));
                    for ((index, byte), exception) in
                        high_bytes.filter(|(_, byte)| !key.table.contains(byte)).zip(&mut exceptions)
                    {
                        *exception = (index as u32) << 8 | u32::from(byte);
                    }
                }
            }
        }
    }

    unsafe fn open(weight: &Weight, strip: usize) -> Self {
        let key = &*weight.keys.add(strip);
        // Both lie in the order of the strips.
        prefetch(weight.keys.wrapping_add(strip + 4).cast());
        prefetch(key.exceptions.wrapping_add(key.count + 16).cast());
        let table = [key.table; 4].as_ptr().cast::<V>().read_unaligned();
        Self { table, exceptions: slice::from_raw_parts(key.exceptions, key.count) }
    }

    #[inline(always)]
    unsafe fn read(&mut self, number: usize, from: *const u8, scratch: *mut bf16) -> *const bf16 {
        for run in 0..A::WIDTH * ALIGN / (2 * Self::BYTES) {
            let (from, to) = (from.add(3 * run * Self::BYTES), scratch.add(2 * run * Self::BYTES));
            to.cast::<[[V; 2]; 2]>().write_unaligned([self.decode(from, 0), self.decode(from, 1)]);
        }
        while let [exception, later @ ..] = self.exceptions
            && let index = (exception >> 8) as usize - number * A::WIDTH * ALIGN
            && index < A::WIDTH * ALIGN
        {
            *scratch.add(index).cast::<u8>().add(1) = *exception as u8;
            self.exceptions = later;
        }
        scratch
    }

    #[inline(always)]
    fn is_direct(&self, number: usize) -> bool {
        self.exceptions.first().is_none_or(|exception| (exception >> 8) as usize / (A::WIDTH * ALIGN) > number)
    }

    #[inline(always)]
    unsafe fn load(&self, from: *const u8, index: usize) -> [A::Operand; 2] {
        A::load(self.decode(from, index / Self::BYTES).as_ptr().cast::<bf16>().add(index % Self::BYTES))
    }
}
