//! Where a recurrent layer reads each sequence's state, and where it writes it.

use std::ops::Range;

use crate::ffi::c_struct;

c_struct! {
    /// Consecutive tokens of one sequence.
    pub struct StateRow {
        first: u32,
        tokens: u32,
        /// The slot of the state before the first token. If negative, that state is zeros.
        source: i32,
    }
}

c_struct! {
    /// One operation's part of every state slot.
    ///
    /// No other row reads or writes a slot that a row writes, but a row may overwrite its own source.
    pub struct States {
        /// `[*row_count]`
        rows: *const StateRow,
        row_count: *const usize,
        /// For each token, the slot that takes the state after it, or a negative number.
        saves: *const i32,
        /// In slot zero.
        data: *mut f32,
        /// Values from one slot to the next.
        stride: usize,
    }
}

impl States {
    #[inline(always)]
    pub unsafe fn row_count(&self) -> usize {
        *self.row_count
    }

    #[inline(always)]
    pub unsafe fn tokens(&self, row: usize) -> Range<usize> {
        let row = &*self.rows.add(row);
        row.first as usize..(row.first + row.tokens) as usize
    }

    #[inline(always)]
    pub unsafe fn source(&self, row: usize) -> Option<*mut f32> {
        self.slot((*self.rows.add(row)).source)
    }

    #[inline(always)]
    pub unsafe fn save(&self, token: usize) -> Option<*mut f32> {
        self.slot(*self.saves.add(token))
    }

    #[inline(always)]
    unsafe fn slot(&self, slot: i32) -> Option<*mut f32> {
        usize::try_from(slot).ok().map(|slot| self.data.add(slot * self.stride))
    }
}
