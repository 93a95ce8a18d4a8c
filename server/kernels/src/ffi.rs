//! Declares the C interface, and writes its Python side.
//!
//! A type or function that Python uses is wrapped in [`c_struct`], [`c_enum`] or [`c_functions`]. They leave it as
//! it is written, and add its description. Whatever a function's signature or a struct's field names is described too.

use std::any::type_name;
use std::collections::{HashSet, VecDeque};

const HEADER: &str = r#""""The C interface of `server/kernels`. Written by scripts/generate-bindings: do not edit."""

import ctypes
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from shardline.backends.cpu.ffi import Pointer, field, function, struct
"#;

pub trait CType {
    /// The `ctypes` type, as a Python expression.
    fn ctype() -> String;
    /// The type of the value that Python reads and writes.
    fn annotation() -> String;
    /// Adds the definitions that the type needs.
    fn define(_: &mut Bindings) {}
}

/// The source of `bindings.py`.
pub struct Bindings {
    source: String,
    defined: HashSet<&'static str>,
    /// What is only pointed to waits here, so that a struct always comes after those that it contains.
    pointees: VecDeque<fn(&mut Self)>,
}

impl Bindings {
    pub fn generate(define: impl FnOnce(&mut Self)) -> String {
        let mut bindings = Self { source: HEADER.into(), defined: HashSet::new(), pointees: VecDeque::new() };
        define(&mut bindings);
        while let Some(define) = bindings.pointees.pop_front() {
            define(&mut bindings);
        }
        bindings.source
    }

    /// Whether `T` is asked for the first time.
    pub fn is_new<T>(&mut self) -> bool {
        self.defined.insert(type_name::<T>())
    }

    /// Adds a top-level statement, with an indented body if it has one.
    pub fn statement(&mut self, head: &str, body: &[String]) {
        self.source += &format!("\n\n{head}\n");
        self.source.extend(body.iter().map(|line| format!("    {line}\n")));
    }

    pub fn constants(&mut self, constants: &[(&str, usize)]) {
        let lines: Vec<_> = constants.iter().map(|(name, value)| format!("{name} = {value}")).collect();
        self.statement(&lines.join("\n"), &[]);
    }

    /// A tuple of classes, in which each one's index is its tag.
    pub fn tags(&mut self, name: &str, classes: &[&str]) {
        let lines: String = classes.iter().map(|class| format!("    {class},\n")).collect();
        self.statement(&format!("{name} = (\n{lines})"), &[]);
    }
}

/// `GeluTanh` as `GELU_TANH`.
pub fn upper_snake_case(name: &str) -> String {
    let mut result = String::new();
    for letter in name.chars() {
        if letter.is_ascii_uppercase() && !result.is_empty() {
            result.push('_');
        }
        result.push(letter.to_ascii_uppercase());
    }
    result
}

/// Maps types that need no definition.
macro_rules! c_types {
    ($($type:ty => $ctype:literal as $annotation:literal,)*) => {$(
        impl $crate::ffi::CType for $type {
            fn ctype() -> String {
                $ctype.into()
            }
            fn annotation() -> String {
                $annotation.into()
            }
        }
    )*};
}

c_types! {
    () => "None" as "None",
    bool => "ctypes.c_bool" as "bool",
    u8 => "ctypes.c_uint8" as "int",
    u16 => "ctypes.c_uint16" as "int",
    u32 => "ctypes.c_uint32" as "int",
    i32 => "ctypes.c_int32" as "int",
    usize => "ctypes.c_size_t" as "int",
    f32 => "ctypes.c_float" as "float",
    f64 => "ctypes.c_double" as "float",
}

macro_rules! pointers {
    ($($type:ty),*) => {$(
        impl<T: CType> CType for $type {
            fn ctype() -> String {
                "ctypes.c_void_p".into()
            }
            fn annotation() -> String {
                "Pointer".into()
            }
            fn define(bindings: &mut Bindings) {
                bindings.pointees.push_back(T::define);
            }
        }
    )*};
}

pointers!(*const T, *mut T, &T, &mut T, Option<Box<T>>);

impl<T: CType, const N: usize> CType for [T; N] {
    fn ctype() -> String {
        format!("{} * {N}", T::ctype())
    }
    fn annotation() -> String {
        "ctypes.Array[Any]".into()
    }
    fn define(bindings: &mut Bindings) {
        T::define(bindings);
    }
}

/// A `#[repr(C)]` struct. Python gets its size and offsets too, and checks its own against them.
macro_rules! c_struct {
    (
        $(#[$meta:meta])*
        $vis:vis struct $name:ident { $($(#[$field_meta:meta])* $field_vis:vis $field:ident: $type:ty,)* }
    ) => {
        $(#[$meta])*
        #[repr(C)]
        $vis struct $name { $($(#[$field_meta])* $field_vis $field: $type,)* }

        impl $crate::ffi::CType for $name {
            fn ctype() -> String {
                stringify!($name).into()
            }
            fn annotation() -> String {
                Self::ctype()
            }
            fn define(bindings: &mut $crate::ffi::Bindings) {
                if bindings.is_new::<Self>() {
                    $(<$type>::define(bindings);)*
                    let (name, size) = (Self::ctype(), size_of::<Self>());
                    let head = format!("@struct(size={size})\nclass {name}(ctypes.Structure):");
                    let fields = [$(format!(
                        "{}: {} = field({}, offset={})",
                        stringify!($field), <$type>::annotation(), <$type>::ctype(), std::mem::offset_of!(Self, $field),
                    )),*];
                    // Without slots, ctypes would take a field that does not exist for a new attribute.
                    bindings.statement(&format!("{head}\n    __slots__ = ()"), &fields);
                }
            }
        }
    };
}

/// A `#[repr(u32)]` enum without fields.
macro_rules! c_enum {
    ($(#[$meta:meta])* $vis:vis enum $name:ident { $($(#[$variant_meta:meta])* $variant:ident,)* }) => {
        $(#[$meta])*
        #[repr(u32)]
        $vis enum $name { $($(#[$variant_meta])* $variant,)* }

        impl $crate::ffi::CType for $name {
            fn ctype() -> String {
                u32::ctype()
            }
            fn annotation() -> String {
                u32::annotation()
            }
            fn define(bindings: &mut $crate::ffi::Bindings) {
                if bindings.is_new::<Self>() {
                    let variants = [$(
                        format!("{} = {}", $crate::ffi::upper_snake_case(stringify!($variant)), Self::$variant as u32)
                    ),*];
                    bindings.statement(concat!("class ", stringify!($name), "(IntEnum):"), &variants);
                }
            }
        }
    };
}

/// The exported functions, and `define_functions`, which describes them as the attributes of a Python `Library`.
macro_rules! c_functions {
    ($($(#[$meta:meta])* unsafe fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {
        $(
            $(#[$meta])*
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type),*) -> $result $body
        )*

        fn define_functions(bindings: &mut $crate::ffi::Bindings) {
            use $crate::ffi::CType;
            let mut lines = vec!["def __init__(self, library: ctypes.CDLL) -> None:".to_owned()];
            $(
                $(<$type>::define(bindings);)*
                <$result>::define(bindings);
                let (name, annotations): (_, &[String]) = (stringify!($name), &[$(<$type>::annotation()),*]);
                lines.push(format!(
                    "    self.{name}: Callable[[{}], {}] = function(\n            library.{name}, {}\n        )",
                    annotations.join(", "),
                    <$result>::annotation(),
                    [<$result>::ctype(), $(<$type>::ctype()),*].join(", "),
                ));
            )*
            bindings.statement("class Library:", &lines);
        }
    };
}

pub(crate) use {c_enum, c_functions, c_struct, c_types};
