//! Estimates the memory that h2's HPACK dynamic table retains.
//!
//! The table is limited to 4 KiB, but h2 stores a pseudo-header's value as a slice of the buffer
//! that it was decoded from. Each of about 100 entries can thus retain a different large buffer.

use super::cursor::take_prefix;

const TABLE_BYTES: usize = 4096;
/// The size that RFC 7541 adds to each entry.
const ENTRY_OVERHEAD_BYTES: usize = 32;
/// The last index of a request pseudo-header in the static table.
const LAST_PSEUDO_HEADER_INDEX: usize = 7;
const FIRST_DYNAMIC_INDEX: usize = 62;
/// Pseudo-headers precede all other fields, and a valid request has at most this many.
const MAX_PSEUDO_HEADER_COUNT: usize = 4;
/// The maximum size of h2's read buffer.
const READ_BUFFER_BYTES: usize = 32 << 10;
/// The maximum size of h2's buffer for Huffman decoding.
const HUFFMAN_BUFFER_BYTES: usize = 256 << 10;

/// An upper bound on the buffers that the entries of the dynamic table refer to.
#[derive(Default)]
pub struct RetentionEstimator {
    /// The estimates for the previous and the current generation. A generation ends when it has
    /// inserted a table's worth of entries, which evicts all entries of the one before.
    previous_bytes: usize,
    current_bytes: usize,
    /// A lower bound on the size of the entries that the current generation has inserted.
    inserted_bytes: usize,
    /// The input that no entry has been charged for, which may share a buffer with the next one.
    uncharged_input_bytes: usize,
    uncharged_block_bytes: usize,
}

impl RetentionEstimator {
    pub fn get_retained_bytes(&self) -> usize {
        self.previous_bytes + self.current_bytes
    }

    /// Records that h2 has read `byte_count` bytes of any frames.
    pub fn record_input(&mut self, byte_count: usize) {
        self.uncharged_input_bytes = READ_BUFFER_BYTES.min(self.uncharged_input_bytes + byte_count);
    }

    /// Records the insertions of the complete header `block`.
    pub fn record_block(&mut self, mut block: &[u8]) {
        let block_length = block.len();
        self.uncharged_block_bytes =
            HUFFMAN_BUFFER_BYTES.min(self.uncharged_block_bytes + 2 * block_length);
        let mut field_index = 0;
        while let Some(representation) = parse_representation(&mut block) {
            if let Representation::Insertion { name_index, value } = representation {
                let may_be_pseudo_header = field_index < MAX_PSEUDO_HEADER_COUNT
                    && !(LAST_PSEUDO_HEADER_INDEX + 1..FIRST_DYNAMIC_INDEX).contains(&name_index);
                if may_be_pseudo_header {
                    self.charge_entry(value);
                }
                self.record_insertion(value);
            }
            if representation != Representation::TableSizeUpdate {
                field_index += 1;
            }
        }
    }

    /// Records a block that h2 rejected. It may have had a pseudo-header at any position.
    pub fn record_rejected_block(&mut self) {
        self.current_bytes += std::mem::take(&mut self.uncharged_block_bytes);
        self.current_bytes += std::mem::take(&mut self.uncharged_input_bytes);
    }

    fn charge_entry(&mut self, value: StringLiteral) {
        if value.is_huffman_coded {
            self.current_bytes += std::mem::take(&mut self.uncharged_block_bytes);
        } else {
            self.current_bytes += std::mem::take(&mut self.uncharged_input_bytes);
        }
    }

    fn record_insertion(&mut self, value: StringLiteral) {
        // A Huffman code has at most 30 bits.
        let min_length = if value.is_huffman_coded { value.length / 4 } else { value.length };
        self.inserted_bytes += ENTRY_OVERHEAD_BYTES + min_length;
        if self.inserted_bytes >= TABLE_BYTES {
            self.inserted_bytes = 0;
            self.previous_bytes = std::mem::take(&mut self.current_bytes);
        }
    }
}

/// One element of a header block (RFC 7541, section 6).
#[derive(Clone, Copy, PartialEq, Eq)]
enum Representation {
    /// A field that is added to the dynamic table. `name_index` is 0 for a literal name.
    Insertion {
        name_index: usize,
        value: StringLiteral,
    },
    OtherField,
    TableSizeUpdate,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct StringLiteral {
    length: usize,
    is_huffman_coded: bool,
}

/// Consumes one representation from `block`. Returns `None` at its end, or if it is malformed.
fn parse_representation(block: &mut &[u8]) -> Option<Representation> {
    let prefix_bit_count = match block.first()? {
        0x80.. => return parse_integer(block, 7).and(Some(Representation::OtherField)),
        0x40.. => 6,
        0x20.. => return parse_integer(block, 5).and(Some(Representation::TableSizeUpdate)),
        _ => 4,
    };
    let name_index = parse_integer(block, prefix_bit_count)?;
    if name_index == 0 {
        skip_string(block)?;
    }
    let value = skip_string(block)?;
    Some(match prefix_bit_count {
        6 => Representation::Insertion { name_index, value },
        _ => Representation::OtherField,
    })
}

fn skip_string(block: &mut &[u8]) -> Option<StringLiteral> {
    let is_huffman_coded = block.first()? & 0x80 != 0;
    let length = parse_integer(block, 7)?;
    let is_complete = take_prefix(block, length).len() == length;
    is_complete.then_some(StringLiteral { length, is_huffman_coded })
}

/// Consumes an integer that starts in the low `prefix_bit_count` bits of the first byte.
fn parse_integer(block: &mut &[u8], prefix_bit_count: u32) -> Option<usize> {
    let prefix_mask = (1 << prefix_bit_count) - 1;
    let mut value = usize::from(*block.split_off_first()?) & prefix_mask;
    if value < prefix_mask {
        return Some(value);
    }
    // h2 also accepts at most four continuation bytes.
    for shift in [0, 7, 14, 21] {
        let byte = *block.split_off_first()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}
