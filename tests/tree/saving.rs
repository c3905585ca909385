use std::fs;
use std::path::Path;

use tensorfile::ErrorKind::{InvalidInput, LimitExceeded, Unsupported};
use tensorfile::tree::{Key, Tree};
use tensorfile::{DType, Edit, SaveOptions, Store, Tensor, bf16};

use crate::random::Trees;
use crate::{assert_identical, assert_refused, nested, vector};

/// [`checkpoint`], as version 1 of the saved shape has it. Never make this file anew.
const VERSION_1: &[u8] = include_bytes!("fixtures/version-1.safetensors");

fn checkpoint() -> Tree<'static> {
    let embedding = vector(&[0.5f32, -1.5, 2.0]);
    let bias = vector(&[bf16::ONE, bf16::NEG_ONE]);
    let step = Tensor::from_vec(vec![7f64], &[]).unwrap();
    let keys = [Key::None, true.into(), 0.5.into(), b"\xff"[..].into(), u128::MAX.into()];
    Tree::from([
        ("model", Tree::from([("fc.bias", bias), ("wte", embedding.clone()), ("head", embedding)])),
        ("state", Tree::from([(0, Tree::from([("step", step)]))])),
        ("betas", Tree::tuple([0.9, 0.999])),
        ("floats", Tree::list([f64::INFINITY, -0.0, 1.0, f64::from_bits(0xfff8_0000_0000_0123)])),
        ("ints", Tree::list([Tree::from(-1), i128::MIN.into(), u128::MAX.into()])),
        ("plain", Tree::list([Tree::None, false.into(), "é\n\"".into(), vec![0, 255].into()])),
        ("empty", Tree::list([Tree::List(Default::default()), Tree::Map(Default::default())])),
        ("keys", keys.into_iter().zip(0..).collect()),
    ])
}

fn reopened(options: &SaveOptions, path: &Path, tree: &Tree<'_>) -> Store {
    options.save_tree(path, tree).unwrap();
    Store::open_unmapped(path).unwrap()
}

#[test]
fn version_1_still_opens() {
    assert_identical(&Store::from_bytes(VERSION_1).unwrap().tree().unwrap(), &checkpoint());
}

#[test]
fn a_newer_version_is_refused_by_name_and_its_tensors_still_open() {
    let (mut bytes, version) = (VERSION_1.to_vec(), br#"\"version\":1"#);
    let at = bytes.windows(version.len()).position(|text| text == version).unwrap();
    bytes[at + version.len() - 1] = b'2';
    let store = Store::from_bytes(bytes).unwrap();
    assert_refused(store.tree(), Unsupported, "tree is of version 2");
    assert_eq!(store.tensor("state.0.step").unwrap().to_vec::<f64>().unwrap(), [7.0]);
}

#[test]
fn edits_of_every_kind_keep_the_tree_around_their_tensors() {
    let [a, b, c, d] = [1f32, 2.0, 3.0, 4.0].map(|value| vector(&[value]));
    let before = Tree::from([
        ("pair", Tree::tuple([a, b.clone()])),
        ("model", Tree::from([("old", c.clone())])),
        ("step", 7.into()),
    ]);
    let after = Tree::from([
        ("pair", Tree::tuple([Tree::None, b])),
        ("model", Tree::from([("fc.new", c)])),
        ("step", 7.into()),
        ("added", d.clone()),
    ]);
    for (shard_size, in_place) in [(100, false), (100, true), (4, false)] {
        let folder = tempfile::tempdir().unwrap();
        SaveOptions::new().max_shard_size(shard_size).save_tree(&folder, &before).unwrap();
        let edit = if in_place { Edit::open_in_place(&folder) } else { Edit::open(&folder) };
        let mut edit = edit.unwrap();
        // This empties the first shard, which is the one that holds the shape.
        edit.remove("pair.0").unwrap();
        edit.rename("model.old", "model.fc.new").unwrap();
        edit.set("added", d.as_tensor().unwrap());
        edit.commit().unwrap();
        assert_identical(&Store::open_unmapped(folder.path()).unwrap().tree().unwrap(), &after);
    }
}

#[test]
fn no_damage_to_the_header_panics() {
    let header = 8..VERSION_1.windows(3).position(|text| text == b"}  ").unwrap();
    let (mut rng, mut opened) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..2000 {
        let mut bytes = VERSION_1.to_vec();
        bytes[rng.usize(header.clone())] = *rng.choice(b"[]{},:.-019aef ").unwrap();
        let Ok(store) = Store::from_bytes(bytes) else { continue };
        if let Ok(tree) = store.tree() {
            assert_eq!(tree.leaves().filter_map(Tree::as_tensor).count(), store.len());
            opened += 1;
        }
    }
    assert!(opened > 100);
}

#[test]
fn any_tree_comes_back_as_it_was() {
    let folder = tempfile::tempdir().unwrap();
    let dtypes = &[DType::F32, DType::BF16, DType::I64, DType::U8, DType::F8E4M3, DType::C64];
    let trees = (0..60).map(|seed| Trees { dtypes, tuples: true }.make(seed));
    let trees: Vec<_> = trees.filter(|tree| tree.named_tensors().is_ok()).collect();
    assert!(trees.len() > 40);
    for tree in trees.into_iter().chain([checkpoint(), Tree::None, nested(100, vector(&[1u8]))]) {
        let store = reopened(&SaveOptions::new(), &folder.path().join("t.safetensors"), &tree);
        let loaded = store.load_tree(None).unwrap();
        assert_eq!((&store.tree().unwrap(), &loaded), (&tree, &tree));
        let structure = |tree: &Tree<'_>| tree.flatten(Tree::is_leaf).unwrap().1;
        assert_identical(&structure(&loaded), &structure(&tree));
        assert!(store.metadata().is_empty());
    }
}

#[test]
fn the_reference_reader_sees_dotted_names() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("t.safetensors");
    SaveOptions::new().duplicate_tied(true).save_tree(&path, &checkpoint()).unwrap();
    let bytes = fs::read(&path).unwrap();
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let mut names = file.names();
    names.sort_unstable();
    assert_eq!(names, ["model.fc.bias", "model.head", "model.wte", "state.0.step"]);
    assert_eq!(file.tensor("state.0.step").unwrap().data(), 7f64.to_le_bytes());
}

#[test]
fn shards_keep_the_tree_and_its_ties() {
    let folder = tempfile::tempdir().unwrap();
    let store = reopened(&SaveOptions::new().max_shard_size(8), folder.path(), &checkpoint());
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 4, "three shards and their index");
    assert_identical(&store.tree().unwrap(), &checkpoint());

    let model = &store.load_tree(Some(DType::F16)).unwrap()["model"];
    let [wte, head] = ["wte", "head"].map(|key| model[key].as_tensor().unwrap());
    assert_eq!((wte.dtype(), wte.as_ptr()), (DType::F16, head.as_ptr()));
}

#[test]
fn a_flat_map_keeps_its_order_in_every_format() {
    let folder = tempfile::tempdir().unwrap();
    let flat =
        Tree::from([("z.a", vector(&[1i8])), ("z.b", vector(&[2f64])), ("a", vector(&[3f32]))]);
    for name in ["t.safetensors", "t.npz", "t.gguf"] {
        let store = reopened(&SaveOptions::new(), &folder.path().join(name), &flat);
        assert_identical(&store.tree().unwrap(), &flat);
    }
    let store = reopened(&SaveOptions::new(), &folder.path().join("t.npy"), &flat["a"]);
    assert_eq!(store.tree().unwrap(), Tree::from([("data", flat["a"].clone())]));
}

#[test]
fn a_store_with_no_saved_shape_is_a_flat_map() {
    let folder = tempfile::tempdir().unwrap();
    let (path, tree) = (folder.path().join("t.safetensors"), checkpoint());
    tensorfile::save(&path, tree.named_tensors().unwrap()).unwrap();
    let flat: Tree<'_> =
        tree.named_tensors().unwrap().into_iter().map(|(n, t)| (n, t.clone())).collect();
    assert_eq!(Store::open_unmapped(&path).unwrap().tree().unwrap(), flat);
}

#[test]
fn what_could_not_come_back_is_not_written() {
    let folder = tempfile::tempdir().unwrap();
    let save = |name, tree| SaveOptions::new().save_tree(folder.path().join(name), &tree);
    let clash = Tree::from([("a.0", vector(&[1u8])), ("a", Tree::list([vector(&[2u8])]))]);
    assert_refused(save("t.safetensors", clash), InvalidInput, "both be named");
    assert_refused(save("t.safetensors", nested(101, 1.into())), LimitExceeded, "`nesting`");
    assert_refused(save("t.npz", checkpoint()), Unsupported, "cannot hold the shape of a tree");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}
