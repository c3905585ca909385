//! Finding the members of a remote zip without a request for each.
//!
//! Where a member's bytes start is written only in its own header. But it ends where the next member
//! begins, so the directory implies a start too. That is trusted if it is just what a known writer
//! would have chosen, and the header is still checked when the member is first read.

use hashbrown::HashMap;
use rawzip::ZipArchive;

use super::{DESCRIPTOR_LEN, ZipSource, unreadable_directory};
use crate::error::{Result, bail};
use crate::limits::AllocBudget;
use crate::storage::ReadAt;
use crate::storage::remote::{Assumption, HeaderCache};

const FIXED_LEN: u64 = 30;
const SHORT_DESCRIPTOR_LEN: u64 = 16;

/// PyTorch pads a member's header to this, with an extra field of at least 4 bytes.
const ALIGNMENT: u64 = 64;
const ZIP64_FIELD_LEN: u64 = 28;

/// The bytes at a member's start that an array's header nearly always lies within.
pub(super) const START_BYTES: u64 = 1 << 10;

/// Reading through a member this short costs less than a request for the next one's header.
const SHORT_MEMBER: u64 = 64 << 10;

struct Listed {
    offset: u64,
    name_len: u64,
    stored_len: u64,
    has_descriptor: bool,
    /// Whether it is named as a PyTorch storage, which a parser has no need to read.
    is_storage: bool,
    is_pickle: bool,
}

/// Where the storages' bytes start, by the offsets of their headers, as far as the directory implies
/// it. `cache` is told to expect every other header, the pickles, and the short members.
pub(super) fn implied_starts(
    zip: &ZipArchive<ZipSource<'_>>,
    cache: &HeaderCache,
    buffer: &mut [u8],
) -> Result<HashMap<u64, u64>> {
    let members = list(zip, cache, buffer)?;
    // The first header has come with the start of the file.
    let first = members.first().filter(|first| first.offset + FIXED_LEN <= cache.len());
    let first = first.map(|first| cache.read_vec(first.offset, FIXED_LEN)).transpose()?;
    let ends = members.iter().skip(1).map(|next| next.offset).chain([zip.directory_offset()]);
    // It shows what the writer puts around a member.
    let usual_extra = first.and_then(|header| lengths(&header)).and_then(|[name, extra]| {
        let (first, end) = (&members[0], ends.clone().next()?);
        let start = first.offset + FIXED_LEN + name + extra;
        (first.implied_start(end, extra) == Some(start)).then_some(extra)
    });

    let (mut starts, mut others) = (HashMap::new(), Vec::new());
    for (member, end) in members.iter().zip(ends) {
        let is_inside = end <= zip.directory_offset();
        let usual_extra = usual_extra.filter(|_| member.is_storage && is_inside);
        match usual_extra.and_then(|extra| member.implied_start(end, extra)) {
            Some(start) => {
                let assumption = Assumption { header: member.offset..start, check };
                if member.stored_len > 0 {
                    cache.assume(assumption, start + member.stored_len);
                }
                starts.insert(member.offset, start);
            }
            None if member.is_pickle || end.saturating_sub(member.offset) <= SHORT_MEMBER => {
                others.push(member.offset..end);
            }
            None => others.push(member.first_bytes()),
        }
    }
    cache.expect(others);
    Ok(starts)
}

/// Tells `cache` that every member's header is about to be read.
pub(super) fn expect_headers(
    zip: &ZipArchive<ZipSource<'_>>,
    cache: &HeaderCache,
    buffer: &mut [u8],
) -> Result<()> {
    cache.expect(list(zip, cache, buffer)?.iter().map(Listed::first_bytes));
    Ok(())
}

/// In the order of the file.
fn list(
    zip: &ZipArchive<ZipSource<'_>>,
    cache: &HeaderCache,
    buffer: &mut [u8],
) -> Result<Vec<Listed>> {
    cache.expect(std::iter::once(zip.directory_offset()..zip.eocd_offset()));
    let (mut members, mut budget) = (Vec::new(), AllocBudget::default());
    let mut records = zip.entries(buffer);
    while let Some(record) = records.next_entry().map_err(unreadable_directory)? {
        budget.claim(AllocBudget::ITEM)?;
        let name = record.file_path();
        let name: &[u8] = name.as_ref();
        let digits = name.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
        members.push(Listed {
            offset: record.local_header_offset().min(u64::MAX / 2),
            name_len: name.len() as u64,
            stored_len: record.compressed_size_hint(),
            has_descriptor: record.flags().has_data_descriptor(),
            is_pickle: name.ends_with(b".pkl"),
            is_storage: digits > 0 && name[..name.len() - digits].ends_with(b"/"),
        });
    }
    members.sort_unstable_by_key(|member| member.offset);
    Ok(members)
}

impl Listed {
    /// `end` is where whatever follows it starts.
    fn implied_start(&self, end: u64, usual_extra: u64) -> Option<u64> {
        let is_zip64 = self.offset.max(self.stored_len) >= u32::MAX.into();
        let descriptors: &[u64] = match (self.has_descriptor, is_zip64) {
            (false, _) => &[0],
            (true, false) => &[SHORT_DESCRIPTOR_LEN],
            (true, true) => &[DESCRIPTOR_LEN, SHORT_DESCRIPTOR_LEN],
        };
        let padding = 4..4 + ALIGNMENT + if is_zip64 { ZIP64_FIELD_LEN } else { 0 };
        descriptors.iter().find_map(|descriptor| {
            let start = end.checked_sub(self.stored_len)?.checked_sub(*descriptor)?;
            let extra = start.checked_sub(self.offset + FIXED_LEN + self.name_len)?;
            let is_padded = start.is_multiple_of(ALIGNMENT) && padding.contains(&extra);
            // PyTorch's padding varies, and other writers' extra fields do not.
            let is_usual = extra == usual_extra && !is_zip64;
            (is_padded || is_usual).then_some(start)
        })
    }

    fn first_bytes(&self) -> std::ops::Range<u64> {
        const USUAL_EXTRA: u64 = 128;
        self.offset..self.offset + FIXED_LEN + self.name_len + USUAL_EXTRA + START_BYTES
    }
}

/// The lengths of a header's name and of its extra fields.
fn lengths(header: &[u8]) -> Option<[u64; 2]> {
    let fixed: &[u8; FIXED_LEN as usize] = header.first_chunk()?;
    let len = |at: usize| u16::from_le_bytes([fixed[at], fixed[at + 1]]).into();
    fixed.starts_with(b"PK\x03\x04").then(|| [len(26), len(28)])
}

fn check(header: &[u8]) -> Result<()> {
    if lengths(header).is_none_or(|[name, extra]| FIXED_LEN + name + extra != header.len() as u64) {
        bail!(
            Malformed,
            "a member of the zip is not where its directory implies; download the file, and open \
             that"
        );
    }
    Ok(())
}
