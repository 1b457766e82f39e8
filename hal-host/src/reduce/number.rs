//! The operators, on the types in which folds accumulate. None branches, so that all vectorise.

pub(super) trait Number: Copy + Default {
    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn times(self, weight: u32) -> Self;
    fn quotient(self, divisor: u32) -> Self;
    /// Gives every NaN the same bits.
    fn canonical(self) -> Self;
}

macro_rules! integers {
    ($($integer:ty => $wide:ty),*) => {$(
        impl Number for $integer {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                self.max(other)
            }

            #[inline(always)]
            fn least(self, other: Self) -> Self {
                self.min(other)
            }

            #[inline(always)]
            fn times(self, weight: u32) -> Self {
                self.wrapping_mul(weight as Self)
            }

            #[inline(always)]
            fn quotient(self, divisor: u32) -> Self {
                (<$wide>::from(self) / <$wide>::from(divisor.max(1))) as Self
            }

            #[inline(always)]
            fn canonical(self) -> Self {
                self
            }
        }
    )*};
}
integers!(i8 => i64, u8 => u32, i32 => i64, u32 => u32, i64 => i64, u64 => u64);

macro_rules! floats {
    ($($float:ty => $bits:ty),*) => {$(
        impl Number for $float {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self * other
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                -(-self).least(-other)
            }

            #[inline(always)]
            fn least(self, other: Self) -> Self {
                // The two differ only for zeros and NaNs. Joining their bits gives -0 if either is -0, and
                // a NaN if either is one.
                let one = if self < other { self } else { other };
                let two = if other < self { other } else { self };
                Self::from_bits(one.to_bits() | two.to_bits())
            }

            #[inline(always)]
            fn times(self, weight: u32) -> Self {
                self * weight as Self
            }

            #[inline(always)]
            fn quotient(self, divisor: u32) -> Self {
                self / divisor as Self
            }

            #[inline(always)]
            fn canonical(self) -> Self {
                Self::from_bits(if self.is_nan() { <$bits>::MAX >> 1 } else { self.to_bits() })
            }
        }
    )*};
}
floats!(f32 => u32, f64 => u64);
