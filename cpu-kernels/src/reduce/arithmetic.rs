//! What each operation does to two values. All but [`Replace`] are commutative up to the payload of
//! a NaN, which storing discards.

use std::num::NonZeroUsize;

/// A value that can be reduced.
pub(super) trait Number: Copy {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn over(self, ranks: NonZeroUsize) -> Self;
}

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self * other
            }

            #[inline(always)]
            fn least(self, other: Self) -> Self {
                // The two choices differ only if neither value is less. Then the union of their
                // bits is a NaN if either is one, and -0 for zeros of opposite sign.
                let one_way = if self < other { self } else { other };
                let other_way = if other < self { other } else { self };
                Self::from_bits(one_way.to_bits() | other_way.to_bits())
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                -(-self).least(-other)
            }

            #[inline(always)]
            fn over(self, ranks: NonZeroUsize) -> Self {
                self / ranks.get() as Self
            }
        }
    )*};
}

floats!(f32, f64);

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn least(self, other: Self) -> Self {
                self.min(other)
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                self.max(other)
            }

            #[inline(always)]
            fn over(self, ranks: NonZeroUsize) -> Self {
                Self::try_from(ranks.get()).map_or(0, |ranks| self / ranks)
            }
        }
    )*};
}

integers!(i8, i16, i32, i64, i128, u8, u16, u32, u64, u128);

/// An operation as a type, so that each loop is compiled around it.
pub(super) trait Operation<V> {
    fn apply(a: V, b: V) -> V;
}

macro_rules! operations {
    ($($(#[$doc:meta])* $name:ident $(<$generic:ident>)? for $value:ty: |$a:pat_param, $b:ident| $result:expr;)*) => {$(
        $(#[$doc])*
        pub(super) struct $name;

        impl$(<$generic: Number>)? Operation<$value> for $name {
            #[inline(always)]
            fn apply($a: $value, $b: $value) -> $value {
                $result
            }
        }
    )*};
}

const TWO: NonZeroUsize = NonZeroUsize::new(2).unwrap();

operations! {
    Sum<V> for V: |a, b| a.plus(b);
    Product<V> for V: |a, b| a.times(b);
    Min<V> for V: |a, b| a.least(b);
    Max<V> for V: |a, b| a.greatest(b);
    /// A whole average of two in one step.
    Midpoint<V> for V: |a, b| a.plus(b).over(TWO);
    /// Makes a loop convert from one format to another.
    Replace<V> for V: |_, b| b;
    // Bitwise operations work on bytes, so all integer types share these loops.
    And for u8: |a, b| a & b;
    Or for u8: |a, b| a | b;
    Xor for u8: |a, b| a ^ b;
}
