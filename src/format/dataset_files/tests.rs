use super::*;
use crate::format::testing::{survives_damage, with_input};
use crate::format::{Companions, External};

fn try_open(name: &str, file: &[u8]) -> Option<Result<Catalog>> {
    with_input(name, file, |input| {
        let file = Probe::new(input).unwrap();
        file.best_match(Evidence::Magic).map(|(_, format)| (format.row().parse)(&file))
    })
}

fn open(name: &str, file: &[u8]) -> Result<Catalog> {
    try_open(name, file).expect("the format is recognized")
}

fn listing(catalog: &Catalog) -> Vec<String> {
    let line =
        |Entry { name, dtype, shape, stored, .. }| format!("{name} {dtype} {shape:?} {stored:?}");
    let mut lines: Vec<_> = (0..catalog.len()).map(|index| line(catalog.entry(index))).collect();
    if let Companions::External(tensors) = &catalog.companions {
        let External { file, spec, .. } = &tensors[0];
        lines.push(format!("{} {} {:?} {}", spec.name, spec.dtype, spec.shape, file.display()));
    }
    lines
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn idx() -> Vec<u8> {
    [&[0, 0, 0x0B, 2, 0, 0, 0, 2, 0, 0, 0, 3][..], &[7; 12]].concat()
}

fn llmc(magic: u32, version: u32, data_len: usize) -> Vec<u8> {
    [words(&[magic, version, 3]), vec![0; 1012 + data_len]].concat()
}

/// Sequences of 2, 0 and 5 tokens, in two documents unless the index is fairseq's.
fn index(code: u8, token_size: u32, is_fairseq: bool) -> Vec<u8> {
    let (count, documents): (&[u32], &[u32]) =
        if is_fairseq { (&[], &[]) } else { (&[3, 0], &[0, 0, 1, 0, 3, 0]) };
    let offsets = [0, 0, 2 * token_size, 0, 2 * token_size, 0];
    let rest = [&[3, 0], count, &[2, 0, 5], &offsets, documents].concat();
    [b"MMIDIDX\0\0", &words(&[1, 0])[..], &[code], &words(&rest)].concat()
}

#[test]
fn idx_is_big_endian_and_yields_to_better_evidence() {
    let catalog = open("images", &idx()).unwrap();
    assert_eq!(listing(&catalog), ["data i16 [2, 3] 12..24"]);
    assert_eq!(catalog.entry(0).placement.unwrap().byte_order, ByteOrder::Big);
    assert!(try_open("tokens.bin", &[idx(), vec![0; 2]].concat()).is_none());
    assert!(try_open("zeros", &[0; 64]).is_none());
    // This many rows spell the magic of an IDX file of bytes.
    assert_eq!(open("a.U8BIN", &words(&[0x0108_0000, 0])).unwrap().format, Format::Fbin);
}

#[test]
fn llmc_tokens_are_read_and_its_other_files_named() {
    let listed = |file: Vec<u8>| listing(&open("a.bin", &file).unwrap());
    assert_eq!(listed(llmc(20240520, 1, 6)), ["data u16 [3] 1024..1030"]);
    assert_eq!(listed(llmc(20240801, 7, 12)), ["data u32 [3] 1024..1036"]);
    for (file, complaint) in [
        (llmc(20240326, 3, 0), "model weights"),
        (llmc(20240520, 2, 6), "version 2"),
        (llmc(20240520, 1, 12), "1030 bytes, but it has 1036"),
    ] {
        assert!(open("a.bin", &file).unwrap_err().to_string().contains(complaint), "{complaint}");
    }
}

#[test]
fn vecs_step_over_the_dimensions_and_check_the_last() {
    let mut file = words(&[2, 8, 9]).repeat(1000);
    let catalog = open("a.iVecs", &file).unwrap();
    assert_eq!(listing(&catalog), ["data i32 [1000, 2] 0..12000"]);
    let placement = catalog.entry(0).placement.unwrap();
    assert_eq!((placement.skip, placement.strides.as_deref()), (4, Some(&[12, 4][..])));
    assert!(open("a.ivecs", &file[..11_995]).unwrap_err().to_string().contains("5 bytes are"));
    file[11_988] = 3;
    assert!(open("a.ivecs", &file).unwrap_err().to_string().contains("row 999"));
}

#[test]
fn ground_truth_gives_ids_and_distances() {
    let file = words(&[1, 2, 5, 6, 7, 8]);
    assert_eq!(listing(&open("a.ibin", &file[..16]).unwrap()), ["data i32 [1, 2] 8..16"]);
    let both = ["ids i32 [1, 2] 8..16", "distances f32 [1, 2] 16..24"];
    assert_eq!(listing(&open("a.ibin", &file).unwrap()), both);
    assert_eq!(open("a.fbin", &file).unwrap_err().kind(), ErrorKind::Malformed);
}

#[test]
fn megatron_and_fairseq_are_told_apart() {
    let listed = |name, file: Vec<u8>| listing(&open(name, &file).unwrap());
    assert_eq!(
        listed("a.b.idx", [index(8, 2, false), vec![0; 3]].concat()),
        [
            "lengths i32 [3] 34..46",
            "offsets i64 [3] 46..70",
            "documents i64 [3] 70..94",
            "modes i8 [3] 94..97",
            "tokens u16 [7] a.b.bin"
        ]
    );
    assert_eq!(
        listed("A.IDX", index(9, 4, true)),
        ["lengths i32 [3] 26..38", "offsets i64 [3] 38..62", "tokens u32 [7] A.BIN"]
    );
    assert_eq!(listed("a.idx", index(7, 4, false))[3], "tokens f32 [7] a.bin");
    assert_eq!(listed("a.idx", index(7, 8, false))[3], "tokens f64 [7] a.bin");
    assert_eq!(open("a.idx", &index(8, 8, false)).unwrap_err().kind(), ErrorKind::Malformed);
    assert_eq!(open("a", &index(8, 2, false)).unwrap_err().kind(), ErrorKind::FileNotFound);
}

#[test]
fn headerless_files_take_the_callers_word_if_it_fits() {
    let open = |dtype, shape, offset| {
        let parse =
            |input: &Input<'_>| parse_headerless(input, dtype, shape, offset, ByteOrder::Big);
        with_input("a", &[0; 40], parse).map(|it| listing(&it).concat()).map_err(|e| e.kind())
    };
    assert_eq!(open(DType::U16, None, 4).unwrap(), "data u16 [18] 4..40");
    assert_eq!(open(DType::Q4_0, None, 4).unwrap(), "data q4_0 [64] 4..40");
    assert_eq!(open(DType::F32, Some(&[2, 3]), 1).unwrap(), "data f32 [2, 3] 1..25");
    assert_eq!(open(DType::U16, None, 41), Err(ErrorKind::OffsetOutsideBuffer));
    assert_eq!(open(DType::U16, None, 3), Err(ErrorKind::PartialElement));
    assert_eq!(open(DType::F32, Some(&[10]), 1), Err(ErrorKind::CountTooLarge));
    assert_eq!(open(DType::Opaque(0), None, 0), Err(ErrorKind::InvalidInput));
}

#[test]
fn no_truncation_is_read_and_no_damage_panics() {
    for (name, file) in [
        ("images", idx()),
        ("a.bin", llmc(20240520, 1, 6)),
        ("a.fvecs", words(&[3, 1, 2, 3])),
        ("a.fbin", words(&[2, 2, 1, 2, 3, 4])),
        ("a.idx", index(8, 2, false)),
        ("a.idx", index(4, 4, true)),
    ] {
        open(name, &file).unwrap();
        for len in 0..file.len() {
            assert!(try_open(name, &file[..len]).is_none_or(|it| it.is_err()), "{name} {len}");
        }
        survives_damage(&file, |file| try_open(name, file));
    }
    survives_damage(&words(&[1, 5]).repeat(6), |file| try_open("a.bvecs", file));
}
