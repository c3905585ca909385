//! NumPy's `.npz`: a zip of npy files.

use std::collections::HashSet;
use std::io::Read;
use std::path::Path;

use super::npy::{self, Header, Start};
use super::torch::ZippedObjects;
use super::zip::{Archive, Layout, Member};
use super::{Catalog, Checksum, Contents, Entry, Format, Input, Placement, Plan};
use crate::error::{ErrorKind, Quoted, Result, bail};
use crate::limits::within;

const SUFFIX: &str = ".npy";

pub(crate) fn parse(input: &Input<'_>, archive: &Archive) -> Result<Catalog> {
    let (members, limits) = (archive.members(), input.limits);
    let mut catalog = Catalog::new(Format::Npz, input);
    catalog.reserve(members.len())?;
    let (mut inflated, mut skipped) = (0, HashSet::new());
    let mut objects = ZippedObjects::new(input);
    for member in members {
        let name = array_name(member, archive);
        let pushed = read_header(input, member, &mut inflated).and_then(|start| match start {
            Start::Elements(header) => push(&mut catalog, name, member, header),
            Start::Objects { len } if objects.add_to(&mut catalog, name, member, len)? => {
                let what = format!("in the pickle {}, apart from its arrays", Quoted(&member.name));
                catalog.push_unread(member.stored()?, &what)
            }
            Start::Objects { .. } => Err(npy::holds_objects()),
        });
        within!(limits.header_bytes, inflated, "bytes of inflated headers")?;
        let Err(error) = pushed else { continue };
        match error.kind() {
            ErrorKind::Io | ErrorKind::OutOfMemory | ErrorKind::LimitExceeded => {
                return Err(error.in_tensor(name));
            }
            // macOS adds these to every zip that it makes.
            ErrorKind::UnknownFormat if name.starts_with("__MACOSX/") => {
                skipped.insert(&member.name);
            }
            _ => catalog.push_unreadable(name, &error)?,
        }
    }
    if let ([first, ..], 0) = (members, catalog.len())
        && !members.iter().any(|member| member.name.ends_with(SUFFIX))
    {
        let holds_tensors = |member: &&Member| Format::named_by(Path::new(&member.name)).is_some();
        let inner: Vec<_> = members.iter().filter(holds_tensors).collect();
        if !inner.is_empty() {
            const SHOWN: usize = 8;
            let names: Vec<_> =
                inner.iter().take(SHOWN).map(|it| Quoted(&it.name).to_string()).collect();
            let more = if inner.len() > SHOWN { " and more" } else { "" };
            bail!(
                UnknownFormat,
                "it is a zip that holds {}{more}; unzip it first",
                names.join(", ")
            );
        }
        bail!(
            UnknownFormat,
            "it is a zip of neither NumPy arrays nor a PyTorch checkpoint; its first member is {}",
            Quoted(&first.name)
        );
    }
    archive.note_unread(&mut catalog, |member| !skipped.contains(&member.name))?;
    Ok(catalog)
}

/// A member's name less `.npy`, unless another member already goes by that.
fn array_name<'a>(member: &'a Member, archive: &Archive) -> &'a str {
    let is_free = |stem: &&str| stem.ends_with(SUFFIX) || archive.find(stem).is_none();
    member.name.strip_suffix(SUFFIX).filter(is_free).unwrap_or(&member.name)
}

/// Adds to `inflated` what had to be inflated, whether or not it was a header.
fn read_header(input: &Input<'_>, member: &Member, inflated: &mut u64) -> Result<Start> {
    if member.len < npy::MAGIC.len() as u64 {
        bail!(UnknownFormat, "it is not a NumPy array: it has only {} bytes", member.len);
    }
    let mut contents = member.reader(input)?.take(member.len);
    let header = Start::read(&mut contents, member.len, input.limits);
    if member.deflated.is_some() {
        *inflated += member.len - contents.limit();
    }
    header
}

fn push(catalog: &mut Catalog, name: &str, member: &Member, header: Header) -> Result<()> {
    let Header { len, data_len, dtype, shape, placement } = header;
    let placement = Some(&Placement { skip: len, deflated: member.deflated, ..placement });
    let stored = member.stored()?;
    let index =
        catalog.push(Entry { name, dtype, shape: &shape, stored: stored.clone(), placement })?;
    if let rest @ 1.. = member.len - (len + data_len) {
        // No byte of a deflate stream stands for just the rest.
        let start = if member.deflated.is_some() { stored.start } else { stored.end - rest };
        let what = format!("in the zip member {}, after its array", Quoted(&member.name));
        catalog.push_unread(start..stored.end, &what)?;
    }
    if let Some(crc32) = member.crc32 {
        catalog.set_checksum(index, Checksum { crc32, flag_offset: None })?;
    }
    Ok(())
}

/// Stores the members uncompressed and aligned, so that they can be mapped.
pub(crate) fn plan(contents: &Contents<'_>) -> Result<Plan> {
    let mut layout = Layout::new(npy::ALIGNMENT as u16);
    let (mut offsets, mut members) = (Vec::new(), Vec::new());
    for tensor in contents.tensors {
        let (header, data_len) = (npy::header_for(tensor)?, tensor.byte_len()?);
        let start = layout.push(format!("{}{SUFFIX}", tensor.name), header.len() as u64 + data_len);
        offsets.push(start.map_err(|error| error.in_tensor(&tensor.name))? + header.len() as u64);
        members.push((header, data_len));
    }
    let file_len = layout.file_len();
    let frame = move |checksums: &[u32]| {
        let whole = members.iter().zip(checksums).map(|((header, data_len), &data_crc32)| {
            let mut hasher = crc32fast::Hasher::new();
            hasher.update(header);
            hasher.combine(&crc32fast::Hasher::new_with_initial_len(data_crc32, *data_len));
            hasher.finalize()
        });
        let mut patches = layout.frame(whole);
        for ((_, zip_header), (npy_header, _)) in patches.iter_mut().zip(&members) {
            zip_header.extend_from_slice(npy_header);
        }
        patches
    };
    Ok(Plan { offsets, file_len, needs_checksums: true, frame: Box::new(frame) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dtype::DType;
    use crate::format::testing::{elements, stored, survives_damage, with_input, written};
    use crate::format::{Metadata, TensorSpec};

    fn open(file: &[u8]) -> Result<Catalog> {
        with_input("a.npz", file, |input| parse(input, &Archive::read(input)?))
    }

    fn save(tensors: &[TensorSpec]) -> Result<Vec<u8>> {
        written(plan, tensors, &Metadata::new())
    }

    fn replaced(mut file: Vec<u8>, old: &[u8], new: &[u8]) -> Vec<u8> {
        while let Some(at) = file.windows(old.len()).position(|bytes| bytes == old) {
            file[at..][..new.len()].copy_from_slice(new);
        }
        file
    }

    fn pair() -> Vec<u8> {
        save(&[TensorSpec::new("a", DType::I64, &[2]), TensorSpec::new("b", DType::F32, &[3])])
            .unwrap()
    }

    #[test]
    fn what_is_written_reads_back_aligned_and_checksummed() {
        let names = ["", "a", "a.npy", "dir/é"].map(String::from);
        let names = names.into_iter().chain((2..70).map(|len| "n".repeat(len)));
        let spec = |name: String| TensorSpec::new(&name, DType::I16, &[name.len(), 3]);
        let tensors: Vec<_> = names.map(spec).collect();
        let file = save(&tensors).unwrap();
        let catalog = open(&file).unwrap();
        for (index, tensor) in tensors.iter().enumerate() {
            let entry = catalog.entry(index);
            assert_eq!((entry.name, entry.shape), (tensor.name(), tensor.shape()));
            assert_eq!(stored(&file, &catalog, entry.name), elements(tensor));
            assert_eq!((entry.stored.start + entry.placement.unwrap().skip) % 64, 0);
            let member = &file[entry.stored.start as usize..entry.stored.end as usize];
            assert_eq!(catalog.checksum(index).unwrap().crc32, crc32fast::hash(member));
        }
    }

    #[test]
    fn no_arrays_make_an_empty_zip() {
        let file = save(&[]).unwrap();
        assert_eq!((file.len(), open(&file).unwrap().len()), (22, 0));
    }

    #[test]
    fn an_object_array_spoils_only_itself() {
        let catalog = open(&replaced(pair(), b"<i8", b"|O8")).unwrap();
        assert_eq!(catalog.names().collect::<Vec<_>>(), ["b"]);
        assert!(catalog.lookup("a").unwrap_err().to_string().contains("pickle"));
    }

    #[test]
    fn a_zip_of_other_things_is_named() {
        let file = replaced(replaced(pair(), b".npy", b".txt"), b"NUMPY", b"hello");
        assert!(open(&file).unwrap_err().to_string().contains(r#"first member is "a.txt""#));
    }

    #[test]
    fn names_that_a_zip_cannot_hold_are_refused() {
        for name in ["a\0b".to_owned(), "n".repeat(65_532)] {
            let error = save(&[TensorSpec::new(name, DType::U8, &[])]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported);
        }
    }

    #[test]
    fn damage_never_panics() {
        survives_damage(&pair(), open);
    }
}
