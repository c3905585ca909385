use std::io::{self, Write};

use tensorfile::ErrorKind::{
    DTypeMismatch, LimitExceeded, Malformed, ShapeMismatch, Truncated, Unsupported,
};
use tensorfile::tree::{Piece, Tree, UnpackOptions};
use tensorfile::{DType, Headerless, Limits, OpenOptions, RawTensor, Tensor, TensorRef, bf16};

use crate::random::Trees;
use crate::{assert_identical, assert_refused, nested, vector};

fn packed(tree: &Tree<'_>) -> Vec<u8> {
    tree.pack().unwrap().to_vec().unwrap()
}

/// The message made of these buffers, whatever they hold.
fn message(buffers: &[&[u8]]) -> Vec<u8> {
    let words = [buffers.len()].into_iter().chain(buffers.iter().map(|buffer| buffer.len()));
    words.flat_map(|word| (word as u64).to_le_bytes()).chain(buffers.concat()).collect()
}

fn as_tensor(message: &[u8]) -> TensorRef<'_> {
    TensorRef::from_slice(message, &[message.len()]).unwrap()
}

fn any_tree(seed: u64) -> Tree<'static> {
    Trees { dtypes: &[DType::ALL, &[DType::Opaque(2), DType::Opaque(5)]].concat(), tuples: false }
        .make(seed)
}

fn sample() -> Tree<'static> {
    Tree::from([("b", vec![7; 3].into()), ("w", vector(&[1f32, 2.0])), ("t", "text".into())])
}

#[test]
fn the_bytes_are_portals() {
    let expected = message(&[b"\x81\xa1a\xc0", b"\x91\x93\xa5array\x91\x02\xa3|u1", &[0, 1]]);
    assert_eq!(packed(&Tree::from([("a", vector(&[0u8, 1]))])), expected);
}

#[test]
fn the_extensions_are_as_documented() {
    let f4 = Tensor::from_owner([0x21], DType::F4, 0, None).unwrap();
    let tree = Tree::list([vector(&[bf16::ONE]), f4.into(), (1u128 << 64).into()]);
    let specs = b"\x93\x93\xa5array\x91\x01\xa8bfloat16\x93\xa5array\x91\x02\xadtensorfile.f4\
                  \x91\xaetensorfile.int";
    let buffers = [&b"\x93\xc0\xc0\xc0"[..], specs, b"\x80\x3f", b"\x21", b"18446744073709551616"];
    assert_eq!(packed(&tree), message(&buffers));
    assert_identical(&Tree::unpack(&message(&buffers)).unwrap(), &tree);
    assert_refused(Tree::from([(u128::MAX, 0)]).pack(), Unsupported, "wider than 64 bits");
}

#[test]
fn any_tree_comes_back_from_every_kind_of_source() {
    let options = UnpackOptions::new().plain_scalars(true);
    for seed in 0..200 {
        let tree = any_tree(seed);
        let bytes = packed(&tree);
        let unpacked = options.unpack(&bytes).unwrap();
        let structure = |tree: &Tree<'_>| tree.flatten(Tree::is_leaf).unwrap().1;
        assert_identical(&structure(&unpacked), &structure(&tree));
        for (found, sent) in unpacked.leaves().zip(tree.leaves()) {
            // The wire does not tell a number from a tensor with no axes.
            match sent.as_tensor().filter(|_| found.as_tensor().is_none()) {
                Some(scalar) => assert!(scalar.shape().is_empty() && packed(found) == packed(sent)),
                None => assert_eq!(found, sent),
            }
        }

        let raw = as_tensor(&bytes).to_dtype(DType::U8).unwrap().to_raw().unwrap();
        assert_identical(&options.unpack_owner(bytes.clone()).unwrap(), &unpacked);
        assert_identical(&options.unpack_tensor(&as_tensor(&bytes)).unwrap(), &unpacked);
        assert_identical(&options.unpack_tensor(raw.as_tensor()).unwrap(), &unpacked);
        assert_eq!(packed(&unpacked), bytes);
        assert_eq!(packed(&Tree::unpack(&bytes).unwrap()), bytes);
    }
}

#[test]
fn scalars_and_tuples_come_back_as_portal_gives_them() {
    let bytes = packed(&Tree::tuple([Tree::from(-3), u64::MAX.into(), 0.5.into(), true.into()]));
    let tree = Tree::unpack(&bytes).unwrap();
    let tensors = tree.leaves().map(|leaf| leaf.as_tensor().unwrap());
    let types = [DType::I64, DType::U64, DType::F64, DType::Bool].map(|dtype| (dtype, 0));
    assert!(
        matches!(tree, Tree::List(_)) && tensors.map(|t| (t.dtype(), t.shape().len())).eq(types)
    );
    assert_eq!((tree[0].as_int(), tree[1].as_int()), (Some(-3i8), Some(u64::MAX)));
    assert_eq!((tree[2].as_float(), tree[3].as_bool()), (Some(0.5), Some(true)));
    assert_eq!((tree[0].as_float(), tree[2].as_int::<i8>()), (None, None));
}

#[test]
fn packing_copies_no_contiguous_payload() {
    let tree = sample();
    let Tree::Bytes(bytes) = &tree["b"] else { panic!() };
    let tensor = tree["w"].as_tensor().unwrap().as_ptr().unwrap();
    let addresses: Vec<_> = tree.pack().unwrap().buffers().skip(1).map(<[u8]>::as_ptr).collect();
    assert_eq!(addresses, [bytes.as_ptr(), tensor, tree["t"].as_text().unwrap().as_ptr()]);

    let raw = RawTensor::zeros(DType::F32, &[4]).unwrap();
    let tree = Tree::list([raw.as_tensor().clone().into(), Tree::from("")]);
    let [_, Piece::Tensor(piece)] = tree.pack_pieces().unwrap()[..] else { panic!() };
    assert_eq!(piece.as_ptr(), Some(raw.as_ptr().cast_const()));
}

#[test]
fn unpacking_aliases_a_slice_an_owner_and_a_mapped_file() {
    let assert_aliases = |tree: Tree<'_>, start: *const u8, len: usize| {
        let Tree::Bytes(bytes) = &tree["b"] else { panic!() };
        assert_eq!(bytes.as_ptr(), start.wrapping_add(len - 15));
        assert_eq!(tree["w"].as_tensor().unwrap().as_ptr(), Some(start.wrapping_add(len - 12)));
        assert_eq!(tree, sample());
    };
    let bytes = packed(&sample());
    let (start, len) = (bytes.as_ptr(), bytes.len());
    let file = tempfile::NamedTempFile::new().unwrap();
    sample().pack().unwrap().write_to(file.as_file()).unwrap();
    assert_aliases(Tree::unpack(&bytes).unwrap(), start, len);
    assert_aliases(UnpackOptions::new().unpack_owner(bytes).unwrap(), start, len);

    let options = OpenOptions::new().headerless(Headerless::new(DType::U8));
    // SAFETY: the file is this test's own.
    let mapped = unsafe { options.open(file.path()) }.unwrap().tensor("data").unwrap();
    let (tree, start) = (UnpackOptions::new().unpack_tensor(&mapped), mapped.as_ptr().unwrap());
    drop(mapped);
    assert_aliases(tree.unwrap(), start, len);
    let unmapped = options.open_unmapped(file.path()).unwrap().tensor("data").unwrap();
    assert_eq!(UnpackOptions::new().unpack_tensor(&unmapped).unwrap(), sample());
}

#[test]
fn a_tensor_unpacked_from_raw_memory_sees_later_writes() {
    let bytes = packed(&vector(&[1u8, 2]));
    let raw = RawTensor::zeros(DType::U8, &[bytes.len()]).unwrap();
    raw.copy_from(&as_tensor(&bytes)).unwrap();
    let tree = UnpackOptions::new().unpack_tensor(raw.as_tensor()).unwrap();
    raw.scatter(&[bytes.len() - 1], &[9u8]).unwrap();
    assert_eq!(tree, vector(&[1u8, 9]));

    let unpack = |tensor: Tensor| UnpackOptions::new().unpack_tensor(&tensor);
    assert_refused(unpack(raw.as_tensor().reinterpret(DType::I8).unwrap()), DTypeMismatch, "i8");
    assert_refused(unpack(raw.as_tensor().slice_step(0, .., 2).unwrap()), ShapeMismatch, "contig");
}

#[test]
fn short_and_interrupted_writes_lose_nothing() {
    struct Reluctant(Vec<u8>, bool);
    impl Write for Reluctant {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.1 = !self.1;
            if self.1 {
                return Err(io::ErrorKind::Interrupted.into());
            }
            self.0.write(&bytes[..bytes.len().min(3)])
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut out = Reluctant(Vec::new(), false);
    sample().pack().unwrap().write_to(&mut out).unwrap();
    assert_eq!(out.0, packed(&sample()));
    assert!(sample().pack().unwrap().write_to(&mut [0; 10][..]).is_err());
}

#[test]
fn every_truncation_is_an_error() {
    for bytes in (0..20).map(|seed| packed(&any_tree(seed))) {
        for len in 0..bytes.len().min(3000) {
            assert_eq!(Tree::unpack(&bytes[..len]).unwrap_err().kind(), Truncated);
        }
        assert_refused(Tree::unpack(&[&bytes[..], &[0]].concat()), Malformed, "ends after");
    }
}

#[test]
fn a_mutated_message_is_refused_or_wholly_readable() {
    let (mut rng, mut accepted, mut refused) = (fastrand::Rng::with_seed(5), 0, 0);
    for original in (0..80).map(|seed| packed(&any_tree(seed))).filter(|bytes| bytes.len() < 1000) {
        for _ in 0..150 {
            let mut bytes = original.clone();
            for _ in 0..rng.usize(1..3) {
                bytes[rng.usize(..original.len())] = rng.u8(..);
            }
            let from_tensor = UnpackOptions::new().unpack_tensor(&as_tensor(&bytes)).ok();
            assert_eq!(Tree::unpack(&bytes).ok(), from_tensor);
            match from_tensor {
                Some(tree) => {
                    assert_eq!(Tree::unpack(&packed(&tree)).unwrap(), tree);
                    accepted += 1;
                }
                None => refused += 1,
            }
        }
    }
    assert!(accepted > 300 && refused > 300, "{accepted} and {refused}");
}

#[test]
fn inconsistent_messages_say_what_is_wrong() {
    const NONE: &[u8] = b"\x91\x91\xa4none";
    let huge = b"\x91\x93\xa5array\x92\xcf\x7f\0\0\0\0\0\0\0\xcf\x7f\0\0\0\0\0\0\0\xa3|u1";
    let cases: &[(&[&[u8]], &str)] = &[
        (&[b"\x90"], "at least 2 buffers"),
        (&[b"\xc0", NONE], "1 specs for 0 buffers"),
        (&[b"\x92\xc0\xc0", NONE, &[0]], "more leaves"),
        (&[b"\x90", NONE, &[0]], "fewer leaves"),
        (&[b"\x90\x90", b"\x90"], "structure is followed by 1"),
        (&[b"\x90", b"\x90\x90"], "specs is followed by 1"),
        (&[b"\xdd\xff\xff\xff\xff", b"\x90"], "ends in the middle"),
        (&[b"\x81\xdb\xff\xff\xff\xff", b"\x90"], "ends in the middle"),
        (&[b"\x82\xa1a\x90\xa1a\x90", b"\x90"], r#"the key "a" twice"#),
        (&[b"\x81\x90\x90", b"\x90"], "a plain key"),
        (&[b"\x05", b"\x90"], "nil, an array or a map"),
        (&[b"\xc1", b"\x90"], "marker 0xc1"),
        (&[b"\xc0", NONE, &[1]], "one zero byte"),
        (&[b"\xc0", b"\x91\x91\xa4utf8", b"\xff"], "not UTF-8"),
        (&[b"\xc0", b"\x91\x91\xa3set", &[0]], r#"unknown kind of leaf: "set""#),
        (&[b"\xc0", b"\x91\x91\xaetensorfile.int", b"1x"], "no integer"),
        (&[b"\xc0", b"\x91\x93\xa5array\x91\x02\xa3<f4", &[0; 7]], "needs 8 bytes, but has 7"),
        (&[b"\xc0", b"\x91\x93\xa5array\x91\x00\xa3<f4", &[]], "one zero byte"),
        (&[b"\xc0", b"\x91\x93\xa5array\x91\xff\xa3<f4", &[0]], "the length of an axis"),
        (&[b"\xc0", b"\x91\x93\xa5array\x90\xa6<M8[']", &[0; 8]], "not the name of a type"),
        (&[b"\xc0", b"\x91\x93\xa5array\x90\xadtensorfile.f4", &[0]], "split a block"),
        (&[b"\xc0", huge, &[0]], "packed tree"),
    ];
    for (buffers, words) in cases {
        assert_refused(Tree::unpack(&message(buffers)), Malformed, words);
    }
    assert_refused(Tree::unpack(&[0xff; 64]), Truncated, "cut short");
    let sizes_that_wrap = [2, u64::MAX, 1].map(u64::to_le_bytes).concat();
    assert_refused(Tree::unpack(&sizes_that_wrap), Truncated, "cut short");
}

#[test]
fn limits_are_named_and_can_be_moved() {
    let with = |change: fn(&mut Limits)| {
        let mut limits = Limits::default();
        change(&mut limits);
        UnpackOptions::new().limits(limits)
    };
    let deepest = nested(100, Tree::None);
    assert_eq!(Tree::unpack(&packed(&deepest)).unwrap(), deepest);
    assert_refused(nested(101, Tree::None).pack(), LimitExceeded, "`nesting`");
    let deep = message(&[&[&[0x91; 100_000][..], b"\x90"].concat(), b"\x90"]);
    assert_refused(Tree::unpack(&deep), LimitExceeded, "101 levels");
    assert!(with(|limits| limits.nesting = u64::MAX).unpack(&deep).is_ok());

    let bytes = packed(&sample());
    assert_refused(with(|limits| limits.tensors = 3).unpack(&bytes), LimitExceeded, "`tensors`");
    assert_refused(with(|limits| limits.rank = 0).unpack(&bytes), LimitExceeded, "`rank`");
    assert_refused(with(|l| l.header_bytes = 9).unpack(&bytes), LimitExceeded, "`header_bytes`");
}
