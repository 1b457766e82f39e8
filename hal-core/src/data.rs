//! Element types and reduction operators.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::{Bytes, F8E4M3, F8E5M2};

/// Declares an enum whose variants have stable numbers and the names that users type.
macro_rules! named_enum {
    ($(#[$meta:meta])* $name:ident, $what:literal {
        $($(#[$doc:meta])* $variant:ident = $code:literal, $text:literal;)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum $name {
            $($(#[$doc])* #[serde(rename = $text)] $variant = $code,)*
        }

        impl $name {
            /// Every value.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];

            /// The name in options, messages and files.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }

            /// The value whose number (`value as u8`) is `code`.
            pub const fn from_code(code: u8) -> Option<Self> {
                match code { $($code => Some(Self::$variant),)* _ => None }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            /// Forgives case, surrounding spaces, and `-` for `_`.
            fn from_str(text: &str) -> $crate::Result<Self> {
                let wanted = text.trim().to_ascii_lowercase().replace('-', "_");
                Self::ALL.iter().copied().find(|value| value.name() == wanted).ok_or_else(|| {
                    $crate::Error::invalid(format!("unknown {} {text:?}", $what))
                        .with_hint(format!("use one of {}", [$($text),*].join(", ")))
                })
            }
        }
    };
}
pub(crate) use named_enum;

named_enum! {
    /// The type of a buffer's elements.
    DataType, "data type" {
        /// Signed 8-bit integer.
        I8 = 0, "i8";
        /// Unsigned 8-bit integer.
        U8 = 1, "u8";
        /// Signed 32-bit integer.
        I32 = 2, "i32";
        /// Unsigned 32-bit integer.
        U32 = 3, "u32";
        /// Signed 64-bit integer.
        I64 = 4, "i64";
        /// Unsigned 64-bit integer.
        U64 = 5, "u64";
        /// IEEE 754 binary16.
        F16 = 6, "f16";
        /// IEEE 754 binary32.
        F32 = 7, "f32";
        /// IEEE 754 binary64.
        F64 = 8, "f64";
        /// The upper half of a binary32.
        Bf16 = 9, "bf16";
        /// See [`F8E4M3`].
        F8E4M3 = 10, "f8e4m3";
        /// See [`F8E5M2`].
        F8E5M2 = 11, "f8e5m2";
    }
}

impl DataType {
    /// The size of one element, which is also its alignment.
    pub const fn size(self) -> Bytes {
        Bytes(match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        })
    }

    /// Whether the type is a floating-point one.
    pub const fn is_float(self) -> bool {
        !matches!(self, Self::I8 | Self::U8 | Self::I32 | Self::U32 | Self::I64 | Self::U64)
    }

    /// Whether the partial results of an average are means and not sums. These types have a far smaller range
    /// than the `f32` in which they accumulate, so a sum could overflow when it is stored between two hops.
    pub const fn keeps_means(self) -> bool {
        matches!(self, Self::F16 | Self::F8E4M3 | Self::F8E5M2)
    }
}

named_enum! {
    /// How the elements of several ranks combine.
    ///
    /// Every backend computes the same bits for a [transfer](crate::plan::Transfer):
    ///
    /// - Sources are folded from the left, starting with the first, in `f32` for floats of up to 32
    ///   bits and otherwise in the element type. The result is rounded once, to nearest even.
    /// - Integers wrap. No multiply-add is fused, and no subnormal is flushed to zero.
    /// - A NaN result has every bit set but the sign. Only a pre-multiplied sum changes the
    ///   bits of a communicator's only rank.
    Operator, "operator" {
        /// The sum.
        Sum = 0, "sum";
        /// The product.
        Product = 1, "prod";
        /// The greatest value: NaN if any is NaN, and +0 is above -0.
        Max = 2, "max";
        /// The least value: NaN if any is NaN, and -0 is below +0.
        Min = 3, "min";
        /// The sum, divided by the number of ranks before it is rounded. For integers it is the
        /// wrapped sum, and the quotient truncates towards zero. For `f16` and 8-bit floats it never
        /// overflows or saturates, under any algorithm.
        Average = 4, "avg";
        /// The sum of each rank's input times that rank's own scalar, each product rounded to the
        /// element type.
        PreMulSum = 5, "mulsum";
    }
}

/// A Rust type that collectives can carry.
pub trait Element: Pod + Send + Sync + sealed::Sealed {
    /// The type's run-time name.
    const TYPE: DataType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($rust:ty => $name:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const TYPE: DataType = DataType::$name;
        }
    )*};
}
elements!(i8 => I8, u8 => U8, i32 => I32, u32 => U32, i64 => I64, u64 => U64, f16 => F16, f32 => F32,
    f64 => F64, bf16 => Bf16, F8E4M3 => F8E4M3, F8E5M2 => F8E5M2);
