use super::write::*;
use super::*;

fn values(catalog: &Catalog) -> Vec<String> {
    catalog.metadata.iter().map(|(key, value)| format!("{key} = {value}")).collect()
}

/// A module, kept in the memo before its state so that its children can refer to it.
pub fn module(slot: u8, children: &[(&str, Code)], attributes: &[(&str, Code)]) -> Code {
    let parameter = call("torch._utils._rebuild_parameter", &[tensor(), boolean(true), none()]);
    let own = [
        ("training", boolean(true)),
        ("_modules", dict(children)),
        ("_parameters", dict(&[("w", parameter), ("bias", none())])),
        ("_buffers", dict(&[])),
        ("_forward_hooks", mapping(&[int(0), global("mine.hook")])),
    ];
    with_state(keep(slot, call("mine.Net", &[])), dict(&[attributes, &own].concat()))
}

#[test]
fn keys_of_any_type_become_names() {
    assert_eq!(names(&read(&tensor())), ["data"]);
    assert_eq!(names(&read(&dict(&[("", dict(&[("a", tensor())]))]))), [".a"]);
    let keys = [int(-1), none(), ints(&[1, 2]), call("mine.Split", &[text("train")]), tensor()];
    let pairs: Vec<_> = keys.into_iter().flat_map(|key| [key, tensor()]).collect();
    assert_eq!(names(&read(&mapping(&pairs))), ["-1", "None", "[1,2]", "train", "4", "4.key"]);
}

#[test]
fn a_name_wanted_twice_loses_nothing() {
    let sparse = call("torch._utils._rebuild_sparse_tensor", &[]);
    let catalog = read(&dict(&[
        ("a.b", sparse),
        ("a.b#2", tensor()),
        ("a", dict(&[("b", tensor()), ("c", int(1))])),
        ("a.c", int(2)),
    ]));
    assert_eq!(names(&catalog), ["a.b#2", "a.b#3"]);
    assert_eq!(catalog.unreadable().map(|(name, _)| name).collect::<Vec<_>>(), ["a.b"]);
    assert_eq!(values(&catalog), ["a.c = 1", "a.c#2 = 2"]);
}

#[test]
fn modules_are_named_as_in_their_state_dicts() {
    let children = [("a", module(1, &[], &[("width", int(4))])), ("b", kept(1))];
    let catalog = read(&module(0, &children, &[("_cache", tensor())]));
    assert_eq!(names(&catalog), ["w", "a.w", "b.w", "_cache"]);
    assert_eq!(values(&catalog), ["a.width = 4", "b.width = 4"]);
}

#[test]
fn references_back_and_across_cost_no_module_its_name() {
    let b = module(2, &[], &[("parent", kept(0))]);
    let a = module(1, &[], &[("peers", list(&[b]))]);
    let root = module(0, &[("a", a), ("b", kept(2))], &[]);
    let catalog = read(&dict(&[("net", root), ("again", kept(0))]));
    let within = |name| ["w", "a.w", "a.peers.0.w", "b.w"].map(|rest| format!("{name}.{rest}"));
    assert_eq!(names(&catalog), [within("net"), within("again")].concat());
}

#[test]
fn tensors_are_found_in_every_part_of_an_unknown_object() {
    let filled = [call("mine.C", &[tensor(), int(1)]), text("key"), tensor(), b"s".into()].concat();
    let slots = tuple(&[dict(&[("plain", tensor())]), dict(&[("slot", tensor())])]);
    let method = [call("mine.bind", &[tensor()]), b")R".into()].concat();
    let catalog = read(&dict(&[("x", with_state(filled, slots)), ("y", method)]));
    assert_eq!(names(&catalog), ["x.0", "x.key", "x.plain", "x.slot", "y.__func__"]);
}

#[test]
fn plain_values_do_not_flood_the_metadata() {
    let config = with_state(call("argparse.Namespace", &[]), dict(&[("depth", int(2))]));
    let step = dict(&[("loss", float(0.5))]);
    let vocabulary: Vec<_> = (0..1001).flat_map(|id| [text(&format!("t{id}")), int(id)]).collect();
    let catalog = read(&dict(&[
        ("mixed", list(&[float(f64::NAN), none(), text("\""), ints(&[1]), list(&[])])),
        ("groups", list(std::slice::from_ref(&step))),
        ("config", keep(0, config)),
        ("same", kept(0)),
        ("nothing", none()),
        ("log", list(&vec![step; 101])),
        ("vocabulary", mapping(&vocabulary)),
    ]));
    let values = values(&catalog);
    let short = [r#"mixed = ["NaN",null,"\"",[1],[]]"#, "groups.0.loss = 0.5", "config.depth = 2"];
    assert_eq!(values[..3], short);
    assert_eq!(values[3], format!("log = [{}]", vec![r#"{"loss":0.5}"#; 101].join(",")));
    assert!(values[4].starts_with(r#"vocabulary = {"t0":0,"t1":1,"#));
    assert_eq!(values.len(), 5);
}
