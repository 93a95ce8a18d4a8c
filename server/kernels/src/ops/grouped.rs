//! Grouped matmuls: each token goes through a few of many matrices, such as its experts'.
//!
//! A token and one of its choices make a *slot*. Slots are sorted by matrix, so that a matrix's rows lie together and
//! fill its tiles. A *group* is as many slots of one matrix as a pass over its weights serves.
//!
//! The operations run in this order: [`SortSlots`], then [`PackGrouped`], [`GroupedLinear`] and [`GroupedLora`] for each
//! matmul. Their task counts are settled before the step, so they depend on the number of slots alone.

use std::ops::Range;
use std::slice;

use super::activation::Activate;
use super::linear::{Band, block_rows};
use super::lora::{LoraSlices, RANK_BLOCK};
use super::{Kernel, Matrix, RowKernel, Rows};
use crate::arithmetic::{ALIGN, Arithmetic, Float, padded};
use crate::ffi::{c_enum, c_struct};
use crate::pool::Worker;
use crate::tile::Tiling;

/// Reading a matrix from memory takes about as long as multiplying so many rows by it.
const ROWS_PER_READ: usize = 6;
/// Values that make a task worth handing to another core.
const VALUES_PER_TASK: usize = 8192;
/// A task prefetches its next N-block, which is wasted if another worker takes that one.
const N_BLOCKS_PER_TASK: usize = 4;

c_struct! {
    struct Group {
        matrix: u32,
        first_slot: u32,
        slots: u32,
        /// The cost of all groups before it.
        cost_before: u32,
    }
}

impl Group {
    #[inline(always)]
    fn cost(&self) -> usize {
        self.slots as usize + ROWS_PER_READ
    }
}

c_struct! {
    struct Slot {
        token: u32,
        group: u32,
    }
}

c_struct! {
    /// Which rows go through which matrices. All that follows `chosen` is written by `SortSlots`.
    pub struct Assignment {
        tokens: *const Rows,
        top_k: usize,
        matrices: usize,
        /// `[tokens, top_k]`: the matrices of each token.
        chosen: *mut u32,
        /// The same shape: their slots.
        slot_indices: *mut u32,
        /// `[tokens * top_k]` each, which the groups need not fill.
        slots: *mut Slot,
        groups: *mut Group,
        group_count: *mut usize,
    }
}

impl Assignment {
    #[inline(always)]
    pub unsafe fn chosen_by<'a>(&self, token: usize) -> &'a mut [u32] {
        slice::from_raw_parts_mut(self.chosen.add(token * self.top_k), self.top_k)
    }

    #[inline(always)]
    pub unsafe fn slots_of(&self, token: usize) -> &[u32] {
        slice::from_raw_parts(self.slot_indices.add(token * self.top_k), self.top_k)
    }

    #[inline(always)]
    unsafe fn slot_count(&self) -> usize {
        (*self.tokens).count * self.top_k
    }

    #[inline(always)]
    unsafe fn groups(&self) -> &[Group] {
        slice::from_raw_parts(self.groups, *self.group_count)
    }

    /// The token of `slot`, and its group.
    #[inline(always)]
    unsafe fn locate(&self, slot: usize) -> (usize, &Group) {
        let Slot { token, group } = *self.slots.add(slot);
        (token as usize, &*self.groups.add(group as usize))
    }
}

c_struct! {
    /// A counting sort, which leaves the slots of one matrix in the order of their tokens.
    pub struct SortSlots {
        assignment: *const Assignment,
        /// The largest `row_words` of the matmuls that follow.
        row_words: usize,
    }
}

impl SortSlots {
    unsafe fn sort(&self, worker: &mut Worker) {
        let assignment = &*self.assignment;
        let chosen = slice::from_raw_parts(assignment.chosen, assignment.slot_count());
        let [counts] = worker.scratch([assignment.matrices]);
        let counts = slice::from_raw_parts_mut(counts.as_mut_ptr().cast::<u32>(), counts.len());
        counts.fill(0);
        chosen.iter().for_each(|&matrix| counts[matrix as usize] += 1);

        let (most, mut first, mut groups, mut cost) = (block_rows(self.row_words), 0, 0, 0);
        for (matrix, count) in (0..).zip(&mut *counts).filter(|(_, count)| **count > 0) {
            let tiling = Tiling::new(*count as usize, most);
            // From here on it is the matrix's next free slot.
            *count = first;
            for slots in (0..tiling.count).map(|part| tiling.rows(part).len() as u32) {
                (first..first + slots).for_each(|slot| (*assignment.slots.add(slot as usize)).group = groups);
                let group = Group { matrix, first_slot: first, slots, cost_before: cost };
                (first, cost) = (first + slots, cost + group.cost() as u32);
                assignment.groups.add(groups as usize).write(group);
                groups += 1;
            }
        }
        *assignment.group_count = groups as usize;

        for (token, matrices) in chosen.chunks_exact(assignment.top_k).enumerate() {
            for (choice, &matrix) in matrices.iter().enumerate() {
                let slot = &mut counts[matrix as usize];
                *assignment.slot_indices.add(token * assignment.top_k + choice) = *slot;
                (*assignment.slots.add(*slot as usize)).token = token as u32;
                *slot += 1;
            }
        }
    }
}

impl Kernel for SortSlots {
    unsafe fn tasks(&self) -> usize {
        (*self.assignment).slot_count().min(1)
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, _: usize, worker: &mut Worker) {
        self.sort(worker);
    }
}

c_struct! {
    struct GroupedBand {
        band: Band,
        /// `[slots, row_words]`. A band that takes its input as the one before it does has the same.
        packed_input: *mut f32,
    }
}

c_struct! {
    struct GroupedMatrix {
        /// `[band_count]`, from left to right.
        bands: *const GroupedBand,
        band_count: usize,
        module: usize,
    }
}

c_enum! {
    /// Where a slot's input lies in `x`.
    #[derive(Clone, Copy)]
    enum SlotInput {
        /// Its token's row.
        Token,
        /// The part of that row that has its matrix's index.
        Part,
        /// Its own row.
        Slot,
    }
}

c_struct! {
    /// For each slot, `out = x * weight' + bias` with its matrix. A task is some N-blocks.
    pub struct GroupedLinear {
        assignment: *const Assignment,
        /// `[assignment.matrices]`, each `[out.width, inputs]`.
        matrices: *const GroupedMatrix,
        inputs: usize,
        /// The largest of any band.
        row_words: usize,
        x: Matrix,
        slot_input: SlotInput,
        /// `[slots, outputs]`
        out: Matrix,
    }
}

impl GroupedLinear {
    #[inline(always)]
    unsafe fn bands(&self, group: &Group) -> &[GroupedBand] {
        let matrix = &*self.matrices.add(group.matrix as usize);
        slice::from_raw_parts(matrix.bands, matrix.band_count)
    }

    #[inline(always)]
    unsafe fn input<'a>(&self, slot: usize) -> &'a [f32] {
        let (token, group) = (*self.assignment).locate(slot);
        match self.slot_input {
            SlotInput::Token => self.x.row(token),
            SlotInput::Part => &self.x.row(token)[group.matrix as usize * self.inputs..][..self.inputs],
            SlotInput::Slot => self.x.row(slot),
        }
    }

    /// Runs the N-blocks that start within `costs`, where each group's lie evenly over its own cost.
    unsafe fn multiply(&self, costs: Range<usize>, unit: usize, worker: &mut Worker) {
        let groups = (*self.assignment).groups();
        let first = groups.partition_point(|group| group.cost_before as usize * unit <= costs.start) - 1;
        for (index, group) in groups.iter().enumerate().skip(first) {
            let (start, cost) = (group.cost_before as usize * unit, group.cost() * unit);
            if start >= costs.end {
                break;
            }
            let (bands, first_slot) = (self.bands(group), group.first_slot as usize);
            let count = bands.iter().map(|own| own.band.n_blocks()).sum::<usize>();
            let block_at = |at: usize| (at.saturating_sub(start).min(cost) * count).div_ceil(cost);
            let (wanted, mut before) = (block_at(costs.start)..block_at(costs.end), 0);
            if let Some(next) = groups.get(index + 1).filter(|_| wanted.contains(&(count - 1))) {
                self.bands(next)[0].band.weight.upcoming(0..1).fetch_start();
            }
            for GroupedBand { band, packed_input } in bands {
                let tiling = Tiling::new(group.slots as usize, band.weight.format().tile_rows());
                let (input, out) = (packed_input.add(first_slot * self.row_words), self.out.start(first_slot));
                for n_block in wanted.start.max(before)..wanted.end.min(before + band.n_blocks()) {
                    band.multiply(n_block - before, input, tiling, 0..tiling.count, (out, self.out.width), worker);
                }
                before += band.n_blocks();
            }
        }
    }
}

impl Kernel for GroupedLinear {
    unsafe fn tasks(&self) -> usize {
        let assignment = &*self.assignment;
        assignment.slot_count().min(assignment.matrices) * padded(self.out.width).div_ceil(N_BLOCKS_PER_TASK * ALIGN)
    }

    /// Tasks take equal shares of the cost, so that workers stay on their own partitions however uneven the groups are.
    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker) {
        let total = (*self.assignment).groups().last().map_or(0, |last| last.cost_before as usize + last.cost());
        self.multiply(task * total..(task + 1) * total, self.tasks(), worker);
    }
}

c_struct! {
    /// Packs the input of `linear`. A task is some slots.
    pub struct PackGrouped {
        linear: *const GroupedLinear,
        /// Makes each slot's input first; or null.
        activate: *const Activate,
    }
}

impl PackGrouped {
    #[inline(always)]
    unsafe fn slots_per_task(&self) -> usize {
        VALUES_PER_TASK.div_ceil((*self.linear).inputs)
    }
}

impl Kernel for PackGrouped {
    unsafe fn tasks(&self) -> usize {
        (*(*self.linear).assignment).slot_count().div_ceil(self.slots_per_task())
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker) {
        let (linear, count) = (&*self.linear, self.slots_per_task());
        for slot in task * count..(*linear.assignment).slot_count().min((task + 1) * count) {
            if let Some(activate) = self.activate.as_ref() {
                activate.x.fetch(slot + 1);
                activate.row::<A>(slot, worker);
            }
            let (group, mut packed) = ((*linear.assignment).locate(slot).1, std::ptr::null_mut());
            let (first, rows) = (group.first_slot as usize, group.slots as usize);
            for own in linear.bands(group) {
                if std::mem::replace(&mut packed, own.packed_input) != own.packed_input {
                    let to = packed.add(first * linear.row_words);
                    own.band.weight.pack_row(linear.input(slot), to, rows, slot - first, worker);
                }
            }
        }
    }
}

c_struct! {
    /// Updates the result of `linear` with each slot's adapter. A task is `RANK_BLOCK` slots.
    pub struct GroupedLora {
        linear: *const GroupedLinear,
    }
}

impl GroupedLora {
    /// What the adapter of the slot's token has for the slot's matrix.
    #[inline(always)]
    unsafe fn slices(&self, slot: usize) -> Option<&LoraSlices> {
        let (linear, assignment) = (&*self.linear, &*(*self.linear).assignment);
        let (token, group) = assignment.locate(slot);
        (*assignment.tokens).adapter_weights(token, (*linear.matrices.add(group.matrix as usize)).module)
    }

    #[inline(always)]
    unsafe fn apply<A: Arithmetic<Stored: Float>, const ROWS: usize>(&self, first: usize, worker: &mut Worker) {
        let linear = &*self.linear;
        for part in self.slices(first).map_or(&[][..], |slices| slices.all()) {
            part.apply::<A, ROWS>(std::array::from_fn(|row| linear.input(first + row)), &linear.out, first, worker);
        }
    }
}

impl Kernel for GroupedLora {
    unsafe fn tasks(&self) -> usize {
        let assignment = &*(*self.linear).assignment;
        if (*assignment.tokens).run_count == 0 { 0 } else { assignment.slot_count().div_ceil(RANK_BLOCK) }
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic<Stored: Float>>(&self, task: usize, worker: &mut Worker) {
        let slots = task * RANK_BLOCK..(*(*self.linear).assignment).slot_count().min((task + 1) * RANK_BLOCK);
        let address = |slot| self.slices(slot).map(std::ptr::from_ref);
        if slots.len() == RANK_BLOCK && slots.clone().all(|slot| address(slot) == address(slots.start)) {
            return self.apply::<A, RANK_BLOCK>(slots.start, worker);
        }
        for slot in slots {
            self.apply::<A, 1>(slot, worker);
        }
    }
}

c_struct! {
    /// Puts the results of each token's slots side by side.
    pub struct JoinSlots {
        assignment: *const Assignment,
        /// `[slots, out.width / top_k]`
        results: Matrix,
        out: Matrix,
    }
}

impl RowKernel for JoinSlots {
    #[inline(always)]
    unsafe fn row<A: Arithmetic>(&self, row: usize, _: &mut Worker) {
        let parts = self.out.row_mut(row).chunks_exact_mut(self.results.width);
        for (part, &slot) in parts.zip((*self.assignment).slots_of(row)) {
            part.copy_from_slice(self.results.row(slot as usize));
        }
    }
}
