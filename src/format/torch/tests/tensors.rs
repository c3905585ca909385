use super::write::*;
use super::*;
use crate::dtype::{ByteOrder, DType};
use crate::format::Placement;
use crate::format::torch::{container::is_legacy, detect};

fn placement(catalog: &Catalog, name: &str) -> Placement {
    catalog.entry(catalog.lookup(name).unwrap()).placement.cloned().unwrap_or_default()
}

fn untyped(dtype: &str, offset: i64, shape: &[i64], strides: &[i64]) -> Code {
    let storage = storage("torch.storage.UntypedStorage", "0", 24);
    let args = view_args(storage, offset, shape, strides, &[global(&format!("torch.{dtype}"))]);
    call("torch._utils._rebuild_tensor_v3", &args)
}

pub fn ndarray(code: &str, shape: &[i64], is_fortran: bool, data: Code) -> Code {
    let descr = with_state(call("numpy.dtype", &[text(code)]), tuple(&[int(3), text(">")]));
    let state = tuple(&[int(1), ints(shape), descr, boolean(is_fortran), data]);
    with_state(call("numpy.core.multiarray._reconstruct", &[]), state)
}

#[test]
fn views_are_placed_within_their_whole_storage() {
    let file = checkpoint(&dict(&[
        ("dense", view(0, &[2, 1, 3], &[3, 99, 1])),
        ("part", view(1, &[2, 2], &[1, 3])),
        ("empty", view(600, &[0, 3], &[7, 7])),
        ("wide", untyped("uint16", 5, &[3], &[2])),
    ]));
    let catalog = parse(&file).unwrap();
    for index in 0..4 {
        let stored = catalog.entry(index).stored;
        assert_eq!(&file[stored.start as usize..stored.end as usize], STORAGE);
        assert_eq!(catalog.checksum(index).unwrap().crc32, crc32fast::hash(STORAGE));
    }
    let placed = |skip, strides| Placement { skip, strides, ..Placement::default() };
    assert_eq!(placement(&catalog, "dense"), placed(0, None));
    assert_eq!(placement(&catalog, "part"), placed(4, Some(vec![4, 12])));
    assert_eq!(placement(&catalog, "empty"), placed(0, None));
    assert_eq!(placement(&catalog, "wide"), placed(10, Some(vec![4])));
}

#[test]
fn packed_and_unknown_dtypes_are_never_misread() {
    let catalog = read(&list(&[
        untyped("float4_e2m1fn_x2", 0, &[2, 3], &[3, 1]),
        untyped("complex32", 0, &[6], &[1]),
        untyped("float4_e2m1fn_x2", 0, &[3, 2], &[1, 3]),
        untyped("float128", 0, &[1], &[1]),
        storage("torch.NewStorage", "0", 1),
    ]));
    assert_eq!((catalog.entry(0).dtype, catalog.entry(0).shape), (DType::F4, &[2, 6][..]));
    assert_eq!(catalog.entry(1).dtype, DType::Opaque(4));
    for (name, words) in [("2", "contiguous"), ("3", "float128"), ("4", "NewStorage")] {
        assert!(catalog.lookup(name).unwrap_err().to_string().contains(words));
    }
}

#[test]
fn a_big_endian_file_is_marked_and_its_opaque_elements_withheld() {
    let pickle = pickled(&list(&[tensor(), untyped("bits16", 0, &[1], &[1])]));
    let file =
        |order| zip(&[("a/data.pkl", &pickle), ("a/byteorder", order), ("a/data/0", STORAGE)]);
    let catalog = parse(&file(b"big")).unwrap();
    assert_eq!(placement(&catalog, "0").byte_order, ByteOrder::Big);
    assert_eq!(catalog.lookup("1").unwrap_err().kind(), ErrorKind::Unsupported);
    assert_refused(parse(&file(b"middle")), ErrorKind::Malformed, "middle");
}

#[test]
fn flags_are_passed_on_and_unknown_ones_are_not_ignored() {
    let flagged = |flag| {
        let storage = storage("torch.ComplexFloatStorage", "0", 3);
        let args = view_args(storage, 0, &[3], &[1], &[dict(&[(flag, boolean(true))])]);
        call("torch._utils._rebuild_tensor_v2", &args)
    };
    let catalog = read(&list(&["conj", "neg", "doubled"].map(flagged)));
    let flags = |name| (placement(&catalog, name).conjugated, placement(&catalog, name).negated);
    assert_eq!([flags("0"), flags("1")], [(true, false), (false, true)]);
    assert!(catalog.lookup("2").unwrap_err().to_string().contains("doubled"));
}

#[test]
fn arrays_lie_in_the_pickle() {
    let file = checkpoint(&ndarray("i2", &[2, 3], true, bytes(b"abcdefghijkl")));
    let catalog = parse(&file).unwrap();
    let Placement { skip, strides, byte_order, .. } = placement(&catalog, "data");
    assert!(file[(catalog.entry(0).stored.start + skip) as usize..].starts_with(b"abcdefghijkl"));
    assert_eq!(catalog.entry(0).shape, [2, 3]);
    assert_eq!((strides, byte_order), (Some(vec![2, 4]), ByteOrder::Big));

    let short = checkpoint(&ndarray("i2", &[2, 3], false, bytes(b"abc")));
    assert_refused(parse(&short), ErrorKind::Malformed, "is given 3 bytes");
}

#[test]
fn arrays_in_text_are_decoded_once() {
    let array =
        |text| ndarray("u1", &[2], false, call("_codecs.encode", &[text, self::text("latin1")]));
    let catalog = read(&list(&[
        array(text("ab")),
        array(keep(0, text("\0ÿ"))),
        array(kept(0)),
        array(text("aβ")),
        ndarray("u1", &[0], false, call("__builtin__.bytes", &[])),
    ]));
    assert_eq!(names(&catalog), ["0", "1", "2", "4"]);
    let Placement { skip, extracted, .. } = placement(&catalog, "1");
    assert!(extracted.unwrap().as_ref()[skip as usize..].starts_with(b"\0\xff"));
    assert_eq!((skip, placement(&catalog, "2")), (16, placement(&catalog, "1")));
}

#[test]
fn torchscript_gives_attributes_and_constants() {
    let object = |class, state: &[_]| with_state(call(class, &[]), dict(state));
    let scales = call("torch.jit._pickle.build_tensorlist", &[list(&[tensor()])]);
    let tagged = [dict(&[("k", tensor())]), text("Dict[str, Tensor]")];
    let child = [
        ("training", boolean(true)),
        ("weight", tensor()),
        ("stride", call("torch.jit._pickle.build_intlist", &[list(&[int(1), int(2)])])),
    ];
    let root = [
        ("_conv", object("__torch__.Conv", &child)),
        ("conv", object("__torch__.torch.nn.Conv", &child)),
        ("scales", scales),
        ("table", call("torch.jit._pickle.restore_type_tag", &tagged)),
    ];
    let file = zip(&[
        ("net/data/0", STORAGE),
        ("net/data.pkl", &pickled(&object("__torch__.Net", &root))),
        ("net/extra/data.pkl", b"the user's own"),
        ("net/constants/0", &[7; 24]),
        ("net/constants.pkl", &pickled(&tuple(&[int(3), tensor()]))),
    ]);
    let catalog = parse(&file).unwrap();
    assert_eq!(
        names(&catalog),
        ["_conv.weight", "conv.weight", "scales.0", "table.k", "constants.1"]
    );
    assert_eq!(file[catalog.entry(4).stored.start as usize], 7);
    assert_eq!(catalog.metadata, [("conv.stride", vec![1i64, 2])].into_iter().collect());
}

#[test]
fn the_folder_is_found_wherever_it_is() {
    let detected = |names: &[&str]| {
        let file = zip(&names.iter().map(|&name| (name, &b"N."[..])).collect::<Vec<_>>());
        let input = Input { source: &&file[..], file_name: None, limits: &Limits::default() };
        detect(&Probe::new(&input).unwrap()).is_some()
    };
    assert!(detected(&["a/b/data.pkl", "__MACOSX/a/b/._data.pkl"]));
    assert!(detected(&["data.pkl", "version"]));
    assert!(!detected(&["x.npy", "data.pkl", "a/metadata.pkl"]));
    let two = zip(&[("a/data.pkl", b"N."), ("b/data.pkl", b"N.")]);
    assert_refused(parse(&two), ErrorKind::Unsupported, "more than one checkpoint");
}

#[test]
fn the_legacy_magic_is_known_in_every_protocol() {
    let magic = &legacy(b"N", &[])[2..15];
    assert!(is_legacy(b"L119547037146038801333356L\n."));
    assert!(is_legacy(&[b"\x80\x03", magic].concat()));
    assert!(is_legacy(&[b"\x80\x05\x95\x0d\0\0\0\0\0\0\0", magic].concat()));
    assert!(!is_legacy(b"\x80\x02}q\x00.") && !is_legacy(b"\x80\x04\x95") && !is_legacy(b""));
}

#[test]
fn legacy_storages_follow_the_order_of_their_keys() {
    let object = list(&[
        tensor(),
        storage("torch.QInt32Storage", "q", 2),
        storage("torch.ShortStorage", "s", 3),
    ]);
    let file = legacy(&object, &[("s", 3, 6), ("q", 2, 8), ("0", 6, 24)]);
    let (catalog, end) = (parse(&file).unwrap(), file.len() as u64);
    assert_eq!(names(&catalog), ["0", "2"]);
    assert_eq!(
        [catalog.entry(0).stored, catalog.entry(1).stored],
        [end - 24..end, end - 54..end - 48]
    );

    assert_refused(parse(&legacy(&tensor(), &[("0", 5, 24)])), ErrorKind::Malformed, "6 elements");
    assert_refused(parse(&legacy(&tensor(), &[("0", 6, 20)])), ErrorKind::Truncated, "4 bytes");
    assert_refused(parse(&legacy(&tensor(), &[])), ErrorKind::Malformed, "not in the file");
}

#[test]
fn the_oldest_spellings_are_read() {
    let window = tuple(&[text("part"), int(2), int(4)]);
    let id = [
        text("storage"),
        global("torch.cuda.FloatStorage"),
        text("0"),
        text("cpu"),
        int(6),
        window,
    ];
    let state = tuple(&[[tuple(&id), b"Q".into()].concat(), int(1), ints(&[3]), ints(&[1])]);
    let old = with_state(call("torch.FloatTensor", &[]), state);
    let state = tuple(&[tensor(), none(), none(), boolean(true), boolean(false)]);
    let parameter = with_state(call("torch.nn.parameter.Parameter", &[]), state);
    let pairs = [list(&[b"U\x03old".into(), old]), list(&[text("parameter"), parameter])];
    let object = call("collections.OrderedDict", &[list(&pairs)]);

    let catalog = parse(&legacy(&object, &[("0", 6, 24)])).unwrap();
    assert_eq!(names(&catalog), ["old", "parameter"]);
    assert_eq!(placement(&catalog, "old").skip, 12);
}
