//! Element-wise functions, fused with a gate's multiplication.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::ops::Range;

use super::linear::PackInput;
use super::{Kernel, Matrix, RowKernel};
use crate::arithmetic::Arithmetic;
use crate::ffi::{c_enum, c_struct};
use crate::format::rotated;
use crate::pool::Worker;
use crate::vector::Vector;

c_enum! {
    #[derive(Clone, Copy)]
    enum Activation {
        Silu,
        Gelu,
        GeluTanh,
        Relu,
        Relu2,
        Sigmoid,
        Identity,
        SoftCap,
        /// Always gated: `g * sigmoid(alpha * g) * (u + 1)`, with `g` at most `cap` and `u` within it either way.
        ClampedSwiglu,
    }
}

c_struct! {
    /// `out = function(x)`; or, if `x` is twice as wide as `out`, the function of its first half times its second.
    pub struct Activate {
        pub x: Matrix,
        function: Activation,
        cap: f32,
        alpha: f32,
        out: Matrix,
    }
}

impl RowKernel for Activate {
    #[inline(always)]
    unsafe fn row<A: Arithmetic>(&self, row: usize, _: &mut Worker) {
        self.apply::<A>(row, 0..self.out.width);
    }
}

impl Activate {
    #[inline(always)]
    unsafe fn apply<A: Arithmetic>(&self, row: usize, columns: Range<usize>) {
        let (from, to, width) = (self.x.start(row), self.out.start(row), self.out.width);
        let (function, cap, gated) = (self.function, self.cap, self.x.width > width);
        for at in columns.step_by(A::Vector::LANES) {
            let x = A::Vector::load(from.add(at));
            let y = match function {
                Activation::Silu => x.gated_by(x),
                Activation::Gelu => gelu(x),
                Activation::GeluTanh => gelu_tanh(x),
                Activation::Relu => A::Vector::splat(0.0).max(x),
                Activation::Relu2 => squared(A::Vector::splat(0.0).max(x)),
                Activation::Sigmoid => A::Vector::splat(1.0).gated_by(x),
                Activation::Identity => x,
                Activation::SoftCap => x.soft_cap(cap),
                Activation::ClampedSwiglu => {
                    clamped_swiglu(x, A::Vector::load(from.add(width + at)), self.alpha, cap).store(to.add(at));
                    continue;
                }
            };
            if gated { y.mul(A::Vector::load(from.add(width + at))) } else { y }.store(to.add(at));
        }
    }
}

c_struct! {
    /// Both in one stage, as in `FusedRows`. But these rows are a model's widest, so a few are cut into several tasks.
    pub struct ActivateAndPack {
        activate: Activate,
        /// Of the activation's output, for a weight that has no order.
        pack: PackInput,
        threads: usize,
    }
}

impl ActivateAndPack {
    /// A multiple of every format's group, and enough to be worth handing to another core.
    const TASK_COLUMNS: usize = 8 * rotated::GROUP;

    #[inline(always)]
    unsafe fn task_columns(&self) -> usize {
        let out = &self.activate.out;
        out.width.div_ceil(self.threads.div_ceil(out.count().max(1))).next_multiple_of(Self::TASK_COLUMNS)
    }
}

impl Kernel for ActivateAndPack {
    unsafe fn tasks(&self) -> usize {
        self.activate.out.count() * self.activate.out.width.div_ceil(self.task_columns())
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, _: &mut Worker) {
        let (width, size) = (self.activate.out.width, self.task_columns());
        let (row, first) = (task / width.div_ceil(size), task % width.div_ceil(size) * size);
        self.activate.apply::<A>(row, first..width.min(first + size));
        self.pack.columns(row, first..width.min(first + size));
    }
}

#[inline(always)]
unsafe fn squared<V: Vector>(x: V) -> V {
    x.mul(x)
}

#[inline(always)]
unsafe fn clamped_swiglu<V: Vector>(gate: V, linear: V, alpha: f32, cap: f32) -> V {
    let (gate, linear) = (V::splat(cap).min(gate), V::splat(-cap).max(V::splat(cap).min(linear)));
    gate.gated_by(gate.mul(V::splat(alpha))).mul(linear.add(V::splat(1.0)))
}

#[inline(always)]
unsafe fn gelu_tanh<V: Vector>(x: V) -> V {
    // (1 + tanh(z)) / 2 = sigmoid(2z)
    let slope = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    x.gated_by(x.mul(x).mul_add(V::splat(0.044_715 * slope), V::splat(slope)).mul(x))
}

/// With erfc by Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
#[inline(always)]
unsafe fn gelu<V: Vector>(x: V) -> V {
    let (zero, one) = (V::splat(0.0), V::splat(1.0));
    let z = x.abs().mul(V::splat(FRAC_1_SQRT_2));
    let t = one.div(z.mul_add(V::splat(0.327_591_1), one));
    let mut series = zero;
    for coefficient in [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = series.add(V::splat(coefficient)).mul(t);
    }
    let tail = series.mul(zero.sub(z.mul(z)).exp()).mul(V::splat(0.5));
    x.mul(x.select_at_least(zero, one.sub(tail), tail))
}
