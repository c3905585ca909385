use super::names::module;
use super::tensors::ndarray;
use super::write::*;
use super::*;

/// An object with something of every kind in it.
fn sample() -> Code {
    let descr = with_state(call("numpy.dtype", &[text("f2")]), tuple(&[int(3), text("<")]));
    let encoded = call("_codecs.encode", &[text("\0<"), text("latin1")]);
    dict(&[
        ("net", module(0, &[("a", module(1, &[], &[("up", kept(0))]))], &[])),
        ("view", view(1, &[2, 2], &[1, 3])),
        ("array", ndarray("i2", &[1, 2], true, bytes(b"abcd"))),
        ("scalar", call("numpy.core.multiarray.scalar", &[descr, encoded])),
        ("plain", list(&[float(0.5), call("pathlib.PosixPath", &[text("/"), text("a")])])),
    ])
}

fn legacy_sample() -> Vec<u8> {
    legacy(&sample(), &[("0", 6, 24)])
}

#[test]
fn every_truncation_is_refused() {
    for file in [legacy_sample(), checkpoint(&sample())] {
        assert_eq!(names(&parse(&file).unwrap()), ["net.w", "net.a.w", "view", "array"]);
        for len in 0..file.len() {
            assert_eq!(parse(&file[..len]).unwrap_err().kind(), ErrorKind::Truncated, "at {len}");
        }
    }
}

// The legacy form has no checksums, so every mutation reaches the interpreter.
#[test]
fn mutations_give_a_catalog_or_an_error() {
    let (original, mut random) = (legacy_sample(), fastrand::Rng::with_seed(1));
    let mut accepted = 0;
    for _ in 0..5000 {
        let mut file = original.clone();
        for _ in 0..random.usize(1..4) {
            let [at, from] = [(); 2].map(|()| random.usize(15..file.len()));
            match random.u8(..5) {
                0 => file[at] = random.u8(..),
                1 => file[at] = random.choice([0, 0x7f, 0x80, 0xff]).unwrap(),
                2 => file[at] = file[from],
                3 => file.insert(at, *random.choice(b"(0122)]}NQRabst\x85\x86\x94").unwrap()),
                _ => _ = file.remove(at),
            }
        }
        accepted += usize::from(parse(&file).is_ok());
    }
    assert!((100..4900).contains(&accepted), "{accepted} mutations were accepted");
}

#[test]
fn a_changed_pickle_fails_its_checksum() {
    let mut file = checkpoint(&dict(&[("weight", tensor())]));
    let at = file.windows(6).position(|bytes| bytes == b"weight").unwrap();
    file[at] = b'h';
    assert_refused(parse(&file), ErrorKind::Damaged, "data.pkl");
}

#[test]
fn a_view_cannot_leave_its_storage() {
    for (view, words) in [
        (view(1, &[6], &[1]), "needs bytes"),
        (view(0, &[2], &[6]), "needs bytes"),
        (view(-1, &[1], &[1]), "offset"),
        (view(5, &[2], &[-1]), "whole numbers"),
        (view(0, &[2, 3], &[1]), "strides"),
        (view(i64::MAX, &[1], &[1]), "addressed"),
        (view(0, &[2], &[i64::MAX]), "addressed"),
        (view(0, &[i64::MAX, 4], &[4, 1]), "addressed"),
        (storage("torch.FloatStorage", "../0", 6), "not in the zip"),
    ] {
        assert_refused(parse(&checkpoint(&view)), ErrorKind::Malformed, words);
    }
}

#[test]
fn each_limit_is_named() {
    let limits = Limits { tensors: 2, rank: 2, broadcast_elements: 99, ..Limits::default() };
    for (object, limit) in [
        (list(&[tensor(), tensor(), tensor()]), "`tensors`"),
        (list(&vec![call("torch._utils._rebuild_qtensor", &[]); 3]), "`tensors`"),
        (view(0, &[1, 1, 1], &[1, 1, 1]), "`rank`"),
        (view(0, &[100], &[0]), "`broadcast_elements`"),
        ([tensor(), vec![0x85; 101]].concat(), "`nesting`"),
    ] {
        let parsed = parse_within(&checkpoint(&object), &limits);
        assert_refused(parsed, ErrorKind::LimitExceeded, limit);
    }
}

#[test]
fn a_raised_nesting_limit_costs_no_stack() {
    let file = checkpoint(&[tensor(), vec![0x85; 20_000]].concat());
    let catalog = parse_within(&file, &Limits { nesting: u64::MAX, ..Limits::default() }).unwrap();
    assert_eq!(catalog.name(0).len(), 2 * 20_000 - 1);
}

#[test]
fn doubling_references_are_refused_before_they_expand() {
    for leaf in [tensor(), text("laugh")] {
        let file = checkpoint(&[leaf, b"2\x86".repeat(60)].concat());
        assert_refused(parse(&file), ErrorKind::LimitExceeded, "shared objects");
    }
}

#[test]
fn objects_that_all_refer_to_each_other_are_entered_once() {
    let mut object: Code = (0..40).flat_map(|slot| keep(slot, list(&[tensor()]))).collect();
    for slot in 0..40 {
        let everyone = (0..40).flat_map(kept).collect();
        object.extend([kept(slot), b"(".into(), everyone, b"e".into()].concat());
    }
    assert_eq!(read(&object).len(), 40);
}
