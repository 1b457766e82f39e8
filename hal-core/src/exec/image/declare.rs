//! Macros that declare a layout once, for Rust and for the [C++ header](super::header).

use std::fmt::Write;

use crate::{Error, Result};

/// A type that a record's field can have.
pub(crate) trait CType {
    /// A C++ declaration of `field` with this type.
    fn field(field: &str) -> String;
}

macro_rules! integers {
    ($($name:ident)*) => {$(
        impl CType for $name {
            fn field(field: &str) -> String {
                format!("{} {field}", stringify!($name))
            }
        }
    )*};
}
integers!(u8 u16 u32 u64);

impl<T: CType, const N: usize> CType for [T; N] {
    fn field(field: &str) -> String {
        T::field(&format!("{field}[{N}]"))
    }
}

/// A type that the header defines.
pub(crate) trait Declared {
    /// The C++ definition.
    fn definition() -> String;
}

/// A C++ struct, with each of its members under the lines of its comment.
pub(crate) fn c_struct(comment: &[&str], head: &str, members: &[(&[&str], String)]) -> String {
    let lines = |indent: &str, lines: &[&str]| {
        String::from_iter(lines.iter().map(|line| format!("{indent}//{line}\n")))
    };
    let mut text = format!("{}{head} {{\n", lines("", comment));
    for (comment, member) in members {
        let _ = writeln!(text, "{}    {member}", lines("    ", comment));
    }
    text + "};\n"
}

/// Declares structs with no padding. Each is given its name in Rust, and then its name in C++.
macro_rules! records {
    ($($(#[doc = $doc:literal])* $name:ident as $c_name:ident {
        $($(#[doc = $field_doc:literal])* $field:ident: $type:ty,)*
    })*) => {$(
        $(#[doc = $doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
        #[non_exhaustive]
        #[repr(C)]
        pub struct $name {
            $($(#[doc = $field_doc])* pub $field: $type,)*
        }

        impl crate::exec::image::declare::CType for $name {
            fn field(field: &str) -> String {
                format!("{} {field}", stringify!($c_name))
            }
        }

        impl crate::exec::image::declare::Declared for $name {
            fn definition() -> String {
                let (name, size) = (stringify!($c_name), size_of::<Self>());
                let fields = [$((&[$($field_doc),*][..], <$type as crate::exec::image::declare::CType>::field(stringify!($field)) + ";")),*];
                let definition = crate::exec::image::declare::c_struct(&[$($doc),*], &format!("struct {name}"), &fields);
                format!("{definition}static_assert(sizeof({name}) == {size}, \"the host's size\");\n")
            }
        }
    )*};
}
pub(crate) use records;

/// Declares 64-bit words of bit fields, which Rust packs and C++ reads. A field has at most 32 bits.
macro_rules! words {
    ($($(#[doc = $doc:literal])* $name:ident as $c_name:ident {
        $($(#[doc = $field_doc:literal])* $field:ident: $first:literal..$end:literal,)*
    })*) => {$(
        $(#[doc = $doc])*
        #[derive(Default)]
        pub(super) struct $name {
            $($(#[doc = $field_doc])* pub $field: u64,)*
        }

        impl $name {
            pub fn pack(self) -> crate::Result<u64> {
                Ok(0 $(| crate::exec::image::declare::fitted(self.$field, $end - $first, stringify!($field))? << $first)*)
            }
        }

        impl crate::exec::image::declare::Declared for $name {
            fn definition() -> String {
                let reader = |field, first, width| format!("INLINE u32 {field}() const {{ return bits<{first}, {width}>(word); }}");
                let members = [(&[][..], "u64 word;".into()), $((&[$($field_doc),*][..], reader(stringify!($field), $first, $end - $first))),*];
                crate::exec::image::declare::c_struct(&[$($doc),*], concat!("struct ", stringify!($c_name)), &members)
            }
        }
    )*};
}
pub(crate) use words;

/// Declares enums of numbers, whose names C++ has in capitals.
macro_rules! codes {
    ($($(#[doc = $doc:literal])* $visibility:vis $name:ident as $c_name:ident {
        $($(#[doc = $variant_doc:literal])* $variant:ident,)*
    })*) => {$(
        $(#[doc = $doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
        #[non_exhaustive]
        $visibility enum $name { $($(#[doc = $variant_doc])* $variant,)* }

        impl crate::exec::image::declare::Declared for $name {
            fn definition() -> String {
                crate::exec::image::header::c_enum(stringify!($c_name), [$((Self::$variant, Self::$variant as u32)),*])
            }
        }
    )*};
}
pub(crate) use codes;

/// `value`, if it fits a field of `bits` bits.
pub(crate) fn fitted(value: u64, bits: u32, field: &str) -> Result<u64> {
    match value >> bits {
        0 => Ok(value),
        _ => Err(Error::unsupported(format!(
            "the plan is too large for the kernel: its {field} of {value} does not fit {bits} bits"
        ))),
    }
}
