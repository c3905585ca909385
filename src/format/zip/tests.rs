use super::*;
use crate::format::Patch;
use crate::format::testing::{survives_damage, with_input};
use crate::limits::Limits;

fn zip_of(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut layout = Layout::new(64);
    let mut patches = Vec::new();
    for &(name, bytes) in members {
        patches.push((layout.push(name.into(), bytes.len() as u64).unwrap(), bytes.to_vec()));
    }
    patches.extend(layout.frame(members.iter().map(|(_, bytes)| crc32fast::hash(bytes))));
    let file: &dyn ReadAt = &Sparse(patches, layout.file_len());
    file.read_vec(0, file.len()).unwrap()
}

/// A file of zeros but for some patches.
struct Sparse(Vec<Patch>, u64);

impl ReadAt for Sparse {
    fn len(&self) -> u64 {
        self.1
    }

    fn read_within(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        out.fill(0);
        for (start, bytes) in &self.0 {
            for at in
                offset.max(*start)..(offset + out.len() as u64).min(start + bytes.len() as u64)
            {
                out[(at - offset) as usize] = bytes[(at - start) as usize];
            }
        }
        Ok(())
    }
}

fn contents(file: &[u8], name: &str) -> Result<Vec<u8>> {
    with_input("a.zip", file, |input| match Archive::read(input)?.find(name) {
        Some(member) => member.read(input),
        None => bail!(UnknownName, "no such member"),
    })
}

/// Overwrites a field of the directory's last record.
fn with_field(mut file: Vec<u8>, at: usize, value: &[u8]) -> Vec<u8> {
    let record = file.windows(4).rposition(|bytes| bytes == b"PK\x01\x02").unwrap();
    file[record + at..][..value.len()].copy_from_slice(value);
    file
}

#[test]
fn folders_are_skipped_and_the_last_of_a_name_wins() {
    let file = zip_of(&[("a", b"old"), ("dir/", b""), ("dir/é", b"other"), ("a", b"new")]);
    let archive = with_input("a.zip", &file, Archive::read).unwrap();
    let names: Vec<_> = archive.members().iter().map(|member| &member.name).collect();
    assert_eq!(names, ["a", "dir/é"]);
    assert_eq!(contents(&file, "a").unwrap(), b"new");
    assert_eq!(decode_name(b"\x80\x82t\xFF"), "Çét\u{a0}");
}

#[test]
fn a_member_that_cannot_be_read_spoils_no_other() {
    let file = zip_of(&[("good", b"1234"), ("bad", b"5678")]);
    for (at, value, complaint) in
        [(8, 1, "encrypted"), (10, 12, "BZIP2"), (16, 1, "checksum"), (24, 9, "4 bytes for 9")]
    {
        let file = with_field(file.clone(), at, &[value]);
        assert!(contents(&file, "bad").unwrap_err().to_string().contains(complaint), "{complaint}");
        assert_eq!(contents(&file, "good").unwrap(), b"1234");
    }
    assert_eq!(contents(&with_field(file, 16, &[0; 4]), "bad").unwrap(), b"5678");
}

#[test]
fn members_may_not_overlap() {
    let file = with_field(zip_of(&[("a", b"1234"), ("b", b"1234")]), 42, &[0; 4]);
    assert!(contents(&file, "a").unwrap_err().to_string().contains("overlap"));
}

#[test]
fn every_truncation_is_named_even_when_a_member_is_a_zip() {
    let inner = zip_of(&[("a", b"inner")]);
    let file = zip_of(&[("a", b"outer"), ("nested", &inner)]);
    assert_eq!(contents(&file, "a").unwrap(), b"outer");
    // Cut exactly there, the file is a whole zip after a preamble, to us as to any reader.
    let inner_end = file.windows(inner.len()).position(|b| b == inner).unwrap() + inner.len();
    for len in (0..file.len()).filter(|&len| len != inner_end) {
        assert_eq!(contents(&file[..len], "a").unwrap_err().kind(), ErrorKind::Truncated, "{len}");
    }
    survives_damage(&file, |file| contents(file, "a"));
}

#[test]
fn large_offsets_and_sizes_read_back() {
    // The last puts the directory at an offset that spells the end record's signature.
    for lens in [&[5 << 30, 3, u32::MAX.into()][..], &[0x0605_4B50 - 64]] {
        let mut layout = Layout::new(64);
        let mut ranges = Vec::new();
        for &len in lens {
            let start = layout.push(len.to_string(), len).unwrap();
            ranges.push(start..start + len);
        }
        let source = &Sparse(layout.frame([1, 2, 3]), layout.file_len());
        let archive = Archive::read(&Input { source, file_name: None, limits: &Limits::default() });
        let found: Result<Vec<_>> = archive.unwrap().members().iter().map(Member::stored).collect();
        assert_eq!(found.unwrap(), ranges);
    }
}

#[cfg(feature = "deflate")]
#[test]
fn a_deflated_member_must_inflate_to_what_it_claims() {
    let text = b"again and ".repeat(100);
    let mut packed = Vec::new();
    let mut encoder = flate2::read::DeflateEncoder::new(&text[..], flate2::Compression::fast());
    encoder.read_to_end(&mut packed).unwrap();
    let file = with_field(zip_of(&[("a", &packed)]), 10, &[8]);
    let file = with_field(file, 16, &crc32fast::hash(&text).to_le_bytes());
    let claiming = |len: u32| with_field(file.clone(), 24, &len.to_le_bytes());

    assert_eq!(contents(&claiming(1000), "a").unwrap(), text);
    assert_eq!(contents(&claiming(999), "a").unwrap_err().kind(), ErrorKind::Damaged);
    assert_eq!(contents(&claiming(1 << 29), "a").unwrap_err().kind(), ErrorKind::Damaged);
    assert_eq!(contents(&claiming(1 << 31), "a").unwrap_err().kind(), ErrorKind::LimitExceeded);
    let start = |input: &Input<'_>| Archive::read(input)?.members()[0].read_start(input, 5);
    assert_eq!(with_input("a.zip", &claiming(1000), start).unwrap(), b"again");
    survives_damage(&claiming(1000), |file| contents(file, "a"));
}
