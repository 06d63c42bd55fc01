//! Typed indexes into the lists of one config. They are not valid across reloads.

macro_rules! define_index {
    ($(#[$documentation:meta])* $name:ident) => {
        $(#[$documentation])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(usize);

        impl $name {
            pub const fn new(index: usize) -> Self {
                Self(index)
            }

            pub const fn as_usize(self) -> usize {
                self.0
            }
        }

        impl<T> std::ops::Index<$name> for Vec<T> {
            type Output = T;

            fn index(&self, index: $name) -> &T {
                &self[index.as_usize()]
            }
        }

        impl<T> std::ops::IndexMut<$name> for Vec<T> {
            fn index_mut(&mut self, index: $name) -> &mut T {
                &mut self[index.as_usize()]
            }
        }
    };
}

define_index! {
    /// An index into `Config::functions`, or into a list in the same order.
    FunctionIndex
}

define_index! {
    /// An index into `Config::rules`, or into a list in the same order.
    RuleIndex
}
