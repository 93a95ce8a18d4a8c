//! x86's instructions that multiply pairs of 16-bit numbers.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use half::bf16;

use super::Arithmetic;
use crate::vector::{Integers, Vector, avx2::Avx2, avx512::Avx512, methods};

/// Two `i16` products a lane at once: `$multiply_add` adds them to an `i32`.
macro_rules! dot_i16 {
    ($name:ident, $vector:ident, $features:literal, $multiply_add:ident) => {
        impl Arithmetic for $name {
            type Vector = $vector;
            type Stored = i16;
            type Operand = $vector;
            const DEPTH: usize = 2;
            const INT16: bool = true;

            #[target_feature(enable = $features)]
            unsafe fn vectorize<T>(body: impl FnOnce() -> T) -> T {
                body()
            }

            methods! {
                fn pack_line(to: *mut f32, low: $vector, high: $vector) = low.to_i16(high).store(to);
                fn exp2_operand(x: $vector) -> $vector = x.rough_exp2();
                fn broadcast(word: *const f32) -> $vector = $vector::splat(*word);
                fn load(from: *const i16) -> [$vector; 2] = from.cast::<[$vector; 2]>().read_unaligned();
                fn multiply_add(sum: $vector, x: $vector, w: $vector) -> $vector = $multiply_add(sum, x, w);
            }
        }
    };
}

/// `vpmaddwd`. With its addition it still does half as much again as `vfmadd`. At 512 bits the two would share the
/// same ports, and gain nothing.
pub struct DotI16;
dot_i16!(DotI16, Avx2, "avx2,fma,f16c", multiply_then_add);

#[inline(always)]
unsafe fn multiply_then_add(sum: Avx2, x: Avx2, w: Avx2) -> Avx2 {
    sum.add_i32(w.dot_i16(x)).opaque()
}

/// `vpdpwssd`, which does twice as much as `vfmadd`.
pub struct DotI16Vnni;
dot_i16!(DotI16Vnni, Avx512, "avx512f,avx512bw,avx512vl,avx512vnni", vpdpwssd);

/// The compiler would split the intrinsic into a product and a sum.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
unsafe fn vpdpwssd(sum: Avx512, x: Avx512, w: Avx512) -> Avx512 {
    let mut bits = sum.bits();
    asm!(
        "vpdpwssd {}, {}, {}",
        inout(zmm_reg) bits,
        in(zmm_reg) x.bits(),
        in(zmm_reg) w.bits(),
        options(nomem, nostack, preserves_flags),
    );
    Avx512::from_bits(bits)
}

/// `vdpbf16ps`: two `bf16` products a lane at once, summed in `f32`. Activations are rounded to `bf16` for it.
pub struct DotBf16;

impl Arithmetic for DotBf16 {
    type Vector = Avx512;
    type Stored = bf16;
    type Operand = __m512bh;
    const DEPTH: usize = 2;

    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512bf16")]
    unsafe fn vectorize<T>(body: impl FnOnce() -> T) -> T {
        body()
    }

    methods! {
        fn pack_line(to: *mut f32, low: Avx512, high: Avx512) =
            to.cast::<__m512bh>().write_unaligned(_mm512_cvtne2ps_pbh(high.0, low.0));
        fn pack_pair(even: Avx512, odd: Avx512) -> Avx512 = {
            let order = transmute::<[u32; 16], __m512i>(std::array::from_fn(|lane| 0x0010_0000 + 0x0001_0001 * lane as u32));
            let halves = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(odd.0, even.0));
            Avx512::from_bits(_mm512_permutexvar_epi16(order, halves))
        };
        fn exp2_operand(x: Avx512) -> Avx512 = x.rough_exp2();
        fn broadcast(word: *const f32) -> __m512bh = transmute::<__m512, __m512bh>(_mm512_set1_ps(*word));
        fn load(from: *const bf16) -> [__m512bh; 2] = from.cast::<[__m512bh; 2]>().read_unaligned();
        fn multiply_add(sum: Avx512, x: __m512bh, w: __m512bh) -> Avx512 = Avx512(_mm512_dpbf16_ps(sum.0, x, w));
    }
}
