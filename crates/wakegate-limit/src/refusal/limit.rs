//! The limit that a refusal names in its `detail`.

use std::time::Duration;

use crate::clock::duration_to_nanos;

/// The value of a limit, with its unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LimitValue {
    /// A number without a unit, such as `1024`.
    Count(u64),
    /// A size, such as `10485760 bytes`.
    Bytes(u64),
    /// A duration, such as `30 s` or `1500 ms`.
    Duration(Duration),
}

/// A limit's name and value. The text is formatted only when a response or a message needs it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limit {
    pub name: &'static str,
    pub value: StoredValue,
}

/// A [`LimitValue`] or a rate.
#[derive(Clone, Copy, Debug)]
pub(super) enum StoredValue {
    Count(u64),
    Bytes(u64),
    Nanos(u64),
    Rate { token_count: u32, burst: u32, period_nanos: u64 },
}

impl From<LimitValue> for StoredValue {
    #[inline]
    fn from(value: LimitValue) -> Self {
        match value {
            LimitValue::Count(count) => Self::Count(count),
            LimitValue::Bytes(byte_count) => Self::Bytes(byte_count),
            LimitValue::Duration(duration) => Self::Nanos(duration_to_nanos(duration)),
        }
    }
}

impl Limit {
    /// Passes the fragments of ` Limit: NAME = VALUE.` to `write`. It avoids `core::fmt`, because
    /// it runs for every refused request.
    pub fn write_text(&self, write: &mut impl FnMut(&str)) {
        write(" Limit: ");
        write(self.name);
        write(" = ");
        let mut write_number = |number: u64, suffix: &str| {
            write(itoa::Buffer::new().format(number));
            write(suffix);
        };
        match self.value {
            StoredValue::Count(count) => write_number(count, "."),
            StoredValue::Bytes(1) => write_number(1, " byte."),
            StoredValue::Bytes(byte_count) => write_number(byte_count, " bytes."),
            StoredValue::Nanos(nanos) if nanos.is_multiple_of(1_000_000_000) => {
                write_number(nanos / 1_000_000_000, " s.");
            }
            StoredValue::Nanos(nanos) => write_number(nanos.div_ceil(1_000_000), " ms."),
            StoredValue::Rate { token_count, burst, period_nanos } => {
                let unit = if token_count == 1 { " request per " } else { " requests per " };
                write_number(token_count.into(), unit);
                if period_nanos.is_multiple_of(1_000_000_000) {
                    write_number(period_nanos / 1_000_000_000, " s, burst ");
                } else if period_nanos.is_multiple_of(1_000_000) {
                    write_number(period_nanos / 1_000_000, " ms, burst ");
                } else {
                    write_number(period_nanos, " ns, burst ");
                }
                write_number(burst.into(), ".");
            }
        }
    }
}

/// Whether `name` needs no escaping in a JSON string or in `grpc-message`.
pub(super) fn is_valid_limit_name(name: &str) -> bool {
    name.bytes().all(|byte| matches!(byte, b' '..=b'~') && !b"\"\\%".contains(&byte))
}
