//! Chooses the kernels for a vector level and a dtype.

use std::io;
use std::marker::PhantomData;

use half::{bf16, f16};

use crate::arithmetic::{ALIGN, Arithmetic, Dtype, Float, Widening};
use crate::format::as_bytes::{Fp4Bytes, IntBytes};
use crate::format::dense::{Dense, Plain};
use crate::format::dot::{Dot, Floats, Fp4, Fp8, Int, Int4, Int8, Nf4};
use crate::format::quantized::{Quantized, SCALES, SCALES_AND_MINIMUMS};
use crate::format::rotated::{Precision, Rotated, int8};
use crate::format::{Format, WeightType, packed_bf16::PackedBf16};
use crate::ops::{self, Op};
use crate::pool::Pool;
use crate::vector::{Level, Shuffles, Vector, portable::Portable};

pub struct Engine {
    pool: Pool,
    kernels: Kernels,
}

impl Engine {
    pub fn new(level: Level, dtype: Dtype, threads: usize) -> io::Result<Self> {
        Ok(Self { pool: Pool::new(threads)?, kernels: Kernels::of(level, dtype) })
    }

    pub fn format(&self, weight_type: WeightType) -> Option<&'static dyn Format> {
        self.kernels.formats[weight_type as usize]
    }

    pub fn head_bytes(&self, head_size: usize, latent: bool) -> usize {
        (self.kernels.head_bytes)(head_size, latent)
    }

    pub unsafe fn run(&mut self, ops: &[Op]) {
        (self.kernels.run)(&mut self.pool, ops);
    }
}

struct Kernels {
    run: unsafe fn(&mut Pool, &[Op]),
    head_bytes: fn(usize, bool) -> usize,
    /// For each `WeightType`.
    formats: [Option<&'static dyn Format>; 14],
}

fn quantized<D: Dot>() -> Option<&'static dyn Format> {
    Some(&Quantized::<D, ALIGN>(PhantomData))
}

impl Kernels {
    fn of(level: Level, dtype: Dtype) -> Self {
        #[cfg(target_arch = "x86_64")]
        {
            use crate::arithmetic::x86::{DotBf16, DotI16, DotI16Vnni};
            use crate::format::integer::{Bytes, Nibbles};
            use crate::format::{rotated::int12::Int12, vnni::DotVnni};
            use crate::vector::{avx2::Avx2, avx512::Avx512};
            type Vnni = Dots<DotVnni<Int4>, DotVnni<Int8>>;
            type NoVnni<V> = Dots<Nibbles<V>, Bytes<V>>;
            let vnni = |kernels: Self| {
                kernels.with_rotated_int8::<DotVnni<Int8>>().with_rotated::<Int12<DotI16Vnni>>(WeightType::RotatedInt12)
            };
            let avx2 = |kernels: Self| {
                kernels.with_rotated_int8::<Bytes<Avx2>>().with_rotated::<Int12<DotI16>>(WeightType::RotatedInt12)
            };
            match (level, dtype) {
                (Level::Avx512Bf16, Dtype::Bfloat16) => return vnni(Self::new::<DotBf16, Vnni>()),
                (Level::Avx512Vnni, Dtype::Bfloat16) => {
                    return vnni(Self::with_cache::<Widening<Avx512, bf16>, DotI16Vnni, Vnni>());
                }
                (Level::Avx512Vnni | Level::Avx512Bf16, Dtype::Float16) => {
                    return vnni(Self::with_cache::<Widening<Avx512, f16>, DotI16Vnni, Vnni>());
                }
                (Level::Avx512 | Level::Avx512Vnni | Level::Avx512Bf16, _) => {
                    return Self::packing::<Avx512, NoVnni<Avx512>>(dtype);
                }
                (Level::Avx2, Dtype::Float32) => return Self::new::<Widening<Avx2, f32>, Exact<Avx2>>(),
                (Level::Avx2, Dtype::Float16) => {
                    return avx2(Self::with_cache::<Widening<Avx2, f16>, DotI16, NoVnni<Avx2>>());
                }
                (Level::Avx2, Dtype::Bfloat16) => {
                    return avx2(Self::with_cache::<Widening<Avx2, bf16>, DotI16, NoVnni<Avx2>>());
                }
                (Level::Portable | Level::Neon, _) => {}
            }
        }
        #[cfg(target_arch = "aarch64")]
        if level == Level::Neon {
            use crate::{format::sdot::Sdot, vector::neon::Neon};
            return Self::packing::<Neon, Dots<Sdot<Int4>, Sdot<Int8>>>(dtype);
        }
        debug_assert!(level == Level::Portable);
        Self::widening::<Portable, Exact<Portable>>(dtype)
    }

    /// For a level whose 16-bit integers are no faster than its floats.
    fn packing<V: Shuffles, I: IntegerDots<Eight: Dot<Vector = V, Codes = Int8>>>(dtype: Dtype) -> Self {
        let kernels = Self::widening::<V, I>(dtype);
        match dtype {
            Dtype::Float32 => kernels,
            Dtype::Float16 => kernels.with_rotated_int8::<I::Eight>(),
            Dtype::Bfloat16 => kernels
                .with_rotated_int8::<I::Eight>()
                .with(WeightType::PackedBf16, &Dense::<Widening<V, bf16>, PackedBf16<V>>(PhantomData)),
        }
    }

    fn with(mut self, weight_type: WeightType, format: &'static dyn Format) -> Self {
        self.formats[weight_type as usize] = Some(format);
        self
    }

    fn with_rotated<P: Precision>(self, weight_type: WeightType) -> Self {
        self.with(weight_type, &Rotated::<P>(PhantomData))
    }

    fn with_rotated_int8<D: Dot<Vector: Shuffles, Codes = Int8>>(self) -> Self {
        self.with_rotated::<int8::Int8<D>>(WeightType::RotatedInt8)
    }

    /// Whoever asks for `f32` gets no rounded activations.
    fn widening<V: Vector, I: IntegerDots>(dtype: Dtype) -> Self {
        match dtype {
            Dtype::Float32 => Self::new::<Widening<V, f32>, Exact<V>>(),
            Dtype::Float16 => Self::new::<Widening<V, f16>, I>(),
            Dtype::Bfloat16 => Self::new::<Widening<V, bf16>, I>(),
        }
    }

    fn new<A: Arithmetic<Stored: Float>, I: IntegerDots>() -> Self {
        Self::with_cache::<A, A, I>()
    }

    /// `A` is for the weights, and `C` for the cache.
    fn with_cache<A: Arithmetic<Stored: Float>, C: Arithmetic, I: IntegerDots>() -> Self {
        let (nf4, fp8) = (quantized::<Floats<A::Vector, Nf4>>(), quantized::<Floats<A::Vector, Fp8>>());
        let dense: &dyn Format = &Dense::<A, Plain>(PhantomData);
        let (int4, int8, fp4) = (quantized::<I::Four>(), quantized::<I::Eight>(), quantized::<I::Fp4>());
        let fp4_group_16: &dyn Format = &Quantized::<I::Fp4, 16>(PhantomData);
        let int5 = quantized::<I::Five>();
        let [q4_k, q5_k, q6_k] = [
            &Quantized::<I::Four, ALIGN, SCALES_AND_MINIMUMS>(PhantomData) as &dyn Format,
            &Quantized::<I::Five, ALIGN, SCALES_AND_MINIMUMS>(PhantomData),
            &Quantized::<I::Six, 16, SCALES>(PhantomData),
        ]
        .map(Some);
        let formats =
            [Some(dense), None, int4, int8, nf4, fp8, fp4, Some(fp4_group_16), int5, q4_k, q5_k, q6_k, None, None];
        Self { run: ops::run::<A, C>, head_bytes: ops::head_bytes::<C>, formats }
    }
}

/// How a level sums the codes whose values are, or scale to, small integers.
trait IntegerDots {
    type Four: Dot;
    type Five: Dot;
    type Six: Dot;
    type Eight: Dot;
    type Fp4: Dot;
}

impl<Four: Dot, Five: Dot, Six: Dot, Eight: Dot, Halves: Dot> IntegerDots for (Four, Five, Six, Eight, Halves) {
    type Four = Four;
    type Five = Five;
    type Six = Six;
    type Eight = Eight;
    type Fp4 = Halves;
}

type Dots<Four, Eight> = (Four, IntBytes<Eight, 5>, IntBytes<Eight, 6>, Eight, Fp4Bytes<Eight>);
type Exact<V> = (Floats<V, Int4>, Floats<V, Int<5>>, Floats<V, Int<6>>, Floats<V, Int8>, Floats<V, Fp4>);
