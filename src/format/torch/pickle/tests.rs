use super::*;
use crate::limits::Limits;

fn load_within(pickle: &[u8], limits: &Limits) -> Result<Graph> {
    let len = pickle.len() as u64;
    load(&mut Reader::new(&pickle, 0..len, limits))
}

fn shown(pickle: &[u8]) -> String {
    show(load_within(pickle, &Limits::default()).unwrap().root())
}

fn show(object: Object<'_>) -> String {
    let all = |items: Items<'_>| items.iter().map(show).collect::<Vec<_>>().join(" ");
    match object.kind() {
        Kind::None => "None".into(),
        Kind::Bool(value) => value.to_string(),
        Kind::Int(value) => value.to_string(),
        Kind::BigInt(digits) => format!("{digits}L"),
        Kind::Float(value) => format!("{value:?}"),
        Kind::Text(text) => format!("'{text}'"),
        Kind::Bytes => format!("{:?}", (object.bytes().unwrap(), object.place().unwrap().start)),
        Kind::Sequence(items) => format!("[{}]", all(items)),
        Kind::Dict(pairs) => format!("{{{}}}", all(pairs)),
        Kind::Global(module, name) => format!("{module}.{name}"),
        Kind::Persistent(id) => format!("@{}", show(id)),
        Kind::Record(Record { callee, args, items, pairs, state }) => {
            let state = state.map(show).unwrap_or_default();
            format!("{}({}|{}|{}|{state})", show(callee), all(args), all(items), all(pairs))
        }
    }
}

#[test]
fn numbers_read_in_every_encoding() {
    assert_eq!(shown(b"(I01\nI00\nI-7\nL8L\nF1e-3\nF-inf\nt."), "[true false -7 8 0.001 -inf]");
    assert_eq!(shown(b"(K\xffM\xff\xffJ\xff\xff\xff\xff\x88Nt."), "[255 65535 -1 true None]");
    assert_eq!(shown(b"(\x8a\x00\x8a\x01\xfe\x8b\x02\0\0\0\x00\x01t."), "[0 -2 256]");
    assert_eq!(shown(b"\x8a\x09\0\0\0\0\0\0\0\0\x01."), "18446744073709551616L");
    assert_eq!(shown(b"G\x3f\xf8\0\0\0\0\0\0."), "1.5");
}

#[test]
fn text_and_bytes_read_in_every_encoding() {
    assert_eq!(shown(b"(Va\nS'b'\nU\x01cT\x01\0\0\0dX\x01\0\0\0et."), "['a' 'b' 'c' 'd' 'e']");
    assert_eq!(shown(b"\x8c\x02\xc3\xa9\x8d\x01\0\0\0\0\0\0\0f\x86."), "['é' 'f']");
    assert_eq!(shown(b"(C\x01\x07U\x01\xffB\x01\0\0\0\x09t."), "[([7], 3) ([255], 6) ([9], 12)]");
}

#[test]
fn a_container_filled_after_it_was_memoized_is_full_everywhere() {
    assert_eq!(shown(b"]q\x05K\x01a(K\x02K\x03eh\x05\x86."), "[[1 2 3] [1 2 3]]");
    assert_eq!(shown(b"\x80\x04\x8f\x94(K\x01\x90h\x00\x86."), "[[1] [1]]");
    assert_eq!(shown(b"(dp1\nK\x01K\x02s(K\x03K\x04ug1\n\x86."), "[{1 2 3 4} {1 2 3 4}]");
}

#[test]
fn calls_become_records_that_accept_anything() {
    assert_eq!(shown(b"cm\nf\nK\x01\x85RK\x02aK\x03K\x04sK\x05b."), "m.f(1|2|3 4|5)");
    assert_eq!(shown(b"\x8c\x01m\x8c\x01C\x93)}\x92."), "m.C([] {}|||)");
    assert_eq!(shown(b"(K\x01im\nC\n(\x82\x07K\x02o\x86."), "[m.C(1|||) extension.7(2|||)]");
    assert_eq!(shown(b"Pa\nK\x01Q\x86."), "[@'a' @1]");
}

#[test]
fn a_state_setter_keeps_its_state() {
    assert_eq!(shown(b"cm\nC\n)Rq\x00cm\nset\nh\x00K\x09\x86R0."), "m.C(|||9)");
}

#[test]
fn bad_pickles_say_what_and_where() {
    for (pickle, kind, words) in [
        (&b"N\xff"[..], ErrorKind::Malformed, "at byte 1 of the pickle: 0xff is not an opcode"),
        (b"N(\x85.", ErrorKind::Malformed, "more than the stack holds"),
        (b"h\x03.", ErrorKind::Malformed, "memo entry 3"),
        (b"Nr\xff\xff\xff\x7f.", ErrorKind::Malformed, "memo entry 2147483647"),
        (b"}(Nu.", ErrorKind::Malformed, "a key has no value"),
        (b")Na.", ErrorKind::Malformed, "not a list"),
        (b"Ix\n.", ErrorKind::Malformed, "not a number"),
        (b"\x8e\xff\xff\xff\xff\xff\xff\xff\xff", ErrorKind::Truncated, "cut short"),
        (b"cmodule", ErrorKind::Truncated, "cut short"),
        (b"\x80\x06N.", ErrorKind::Unsupported, "protocol 6"),
    ] {
        let error = load_within(pickle, &Limits::default()).err().unwrap();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    }
}

#[test]
fn memory_is_bounded_whatever_grows() {
    let limits = Limits { header_bytes: 3000, ..Limits::default() };
    for opcode in [EMPTY_LIST, MARK, DUP, MEMOIZE, TUPLE1] {
        let pickle = [&[NONE][..], &[opcode; 1000], b"N."].concat();
        let error = load_within(&pickle, &limits).err().unwrap();
        assert!(error.to_string().contains("`header_bytes`"), "{error}");
    }
}

#[test]
fn depth_costs_no_stack() {
    let pickle = [&[NONE][..], &[TUPLE1; 200_000], b"."].concat();
    let graph = load_within(&pickle, &Limits::default()).unwrap();
    assert_eq!(graph.root().sequence().map(Items::len), Some(1));
}
