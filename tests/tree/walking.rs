use tensorfile::ErrorKind::{InvalidInput, LimitExceeded, ShapeMismatch};
use tensorfile::tree::{Int, Key, Map, Tree};
use tensorfile::{ByteOrder, DType, Tensor, TensorRef};

use crate::random::Trees;
use crate::{assert_identical, assert_refused, nested, vector};

fn sum(trees: &[&Tree<'_>]) -> tensorfile::Result<Tree<'static>> {
    Tree::map_many(trees, Tree::is_leaf, |leaves| {
        Ok(leaves.iter().map(|leaf| leaf.as_int::<i64>().unwrap()).sum::<i64>().into())
    })
}

#[test]
fn unflatten_undoes_flatten() {
    for seed in 0..100 {
        let tree = Trees { dtypes: DType::ALL, tuples: true }.make(seed);
        let (leaves, structure) = tree.flatten(Tree::is_leaf).unwrap();
        assert!(structure.leaves().all(|leaf| *leaf == Tree::None));
        assert!(
            tree.leaves().map(std::ptr::from_ref).eq(leaves.iter().map(|&leaf| leaf as *const _))
        );
        assert_identical(&structure.unflatten(leaves.into_iter().cloned()).unwrap(), &tree);
        assert_identical(&tree.clone(), &tree);
    }
}

#[test]
fn leaves_come_depth_first_in_the_order_given() {
    let tree = Tree::from([("z", Tree::list([Tree::tuple([1, 2]), 3.into()])), ("a", 4.into())]);
    assert!(tree.leaves().map(|leaf| leaf.as_int::<u8>().unwrap()).eq(1..=4));

    let (leaves, structure) = tree.flatten(|node| matches!(node, Tree::Tuple(_))).unwrap();
    assert_eq!(format!("{leaves:?}"), "[Tuple[1, 2], 3, 4]");
    assert_eq!(format!("{structure:?}"), r#"{"z": [None, None], "a": None}"#);
    assert_refused(structure.unflatten([1, 2]), ShapeMismatch, "3 leaves, but only 2");
    assert_refused(structure.unflatten(0..), ShapeMismatch, "3 leaves, but more");
}

#[test]
fn several_trees_are_matched_by_key() {
    let a = Tree::from([("x", Tree::list([1, 2])), ("y", 3.into())]);
    let b = Tree::from([("y", 30.into()), ("x", Tree::list([10, 20]))]);
    let expected = Tree::from([("x", Tree::list([12, 24])), ("y", 36.into())]);
    assert_identical(&sum(&[&a, &b, &a]).unwrap(), &expected);
    assert_refused(sum(&[]), InvalidInput, "no trees");
}

#[test]
fn a_mismatch_names_its_path() {
    let around = |inner: Tree<'static>| Tree::from([("layers", Tree::list([0.into(), inner]))]);
    let (one, two) = (Tree::from([("w", 1)]), Tree::from([("w", 1), ("b", 2)]));
    for (a, b, words) in [
        (Tree::list([1]), Tree::list([1, 2]), "tree 0 has a list of 1, but tree 1 has a list of 2"),
        (Tree::list([1]), Tree::tuple([1]), "tree 0 has a list of 1, but tree 1 has a tuple of 1"),
        (1.into(), one.clone(), "tree 0 has a leaf, but tree 1 has a map of 1"),
        (one.clone(), 1.into(), "tree 0 has a map of 1, but tree 1 has a leaf"),
        (two.clone(), one.clone(), r#"tree 0 has the key "b", but tree 1 does not"#),
        (one, two, r#"tree 1 has the key "b", but tree 0 does not"#),
    ] {
        let words = format!(r#"at tree["layers"][1]: {words}"#);
        assert_refused(sum(&[&around(a), &around(b)]), ShapeMismatch, &words);
    }
}

#[test]
fn what_counts_as_a_leaf_need_not_match_inside() {
    let a = Tree::list([Tree::tuple([1]), 1.into()]);
    let b = Tree::list([Tree::tuple([1, 2, 3]), Tree::tuple([4])]);
    let is_tuple = |node: &Tree<'_>| matches!(node, Tree::Tuple(_));
    assert_eq!(Tree::map_many(&[&a, &b], is_tuple, |found| Ok(found[1].clone())).unwrap(), b);
}

#[test]
fn equality_goes_by_bits_and_not_by_layout() {
    let matrix = Tensor::from_vec(vec![1u16, 2, 3, 4], &[2, 2]).unwrap();
    let swapped = [1u16, 3, 2, 4].map(u16::to_be);
    let other = TensorRef::from_slice(&swapped, &[2, 2]).unwrap().with_byte_order(ByteOrder::Big);
    assert_eq!(Tree::from(other.transpose(0, 1).unwrap()), Tree::from(matrix.clone()));
    assert_eq!(Tree::from([("a", 1), ("b", 2)]), Tree::from([("b", 2u8), ("a", 1)]));

    let distinct = [
        Tree::None,
        false.into(),
        0.into(),
        (-1).into(),
        u128::MAX.into(),
        0.0.into(),
        (-0.0).into(),
        f64::NAN.into(),
        "".into(),
        Vec::new().into(),
        vector(&[1u16, 2, 3, 4]),
        vector(&[1u16, 2, 3, 5]),
        vector(&[1i16, 2, 3, 4]),
        vector(&[f32::NAN]),
        matrix.into(),
        Tree::list([0]),
        Tree::list([0, 0]),
        Tree::tuple([0]),
        Tree::from([(0, 0)]),
        Tree::from([(0, 1)]),
        Tree::from([("0", 0)]),
        Tree::from([(0, 0), (1, 0)]),
    ];
    for (i, a) in distinct.iter().enumerate() {
        for (j, b) in distinct.iter().enumerate() {
            assert_eq!(a == b, i == j, "{a:?} and {b:?}");
        }
    }
}

#[test]
fn a_map_keeps_the_first_place_and_the_last_value() {
    for len in [3, 16, 17, 1000] {
        let mut map: Map<'_> = (0..len).rev().map(|key| (key, "old")).collect();
        for key in 0..len {
            assert_eq!(map.insert(key, key), Some("old".into()));
        }
        assert!(map.iter().map(|(_, value)| value.as_int::<i32>().unwrap()).eq((0..len).rev()));
        assert_eq!((map.get(&len.into()), map.get(&"0".into())), (None, None));
    }
}

#[test]
fn integers_span_both_128_bit_types() {
    assert_eq!(i128::MIN.to_string().parse::<Int>().unwrap().get(), Some(i128::MIN));
    assert_eq!(u128::MAX.to_string().parse::<Int>().unwrap().get(), Some(u128::MAX));
    assert_eq!((Int::from(u128::MAX).get::<i128>(), Int::from(-1).get::<u128>()), (None, None));
    assert_eq!("-0".parse::<Int>().unwrap(), Int::from(0u8));
    assert!(format!("-{}", u128::MAX).parse::<Int>().is_err());
}

#[test]
fn two_paths_may_not_give_one_name() {
    let w = || vector(&[0f32]);
    let dotted = Tree::from([("a.0", w()), ("a", Tree::list([w()]))]);
    let words = r#"tree["a.0"] and tree["a"][0] would both be named "a.0""#;
    assert_refused(dotted.named_tensors(), InvalidInput, words);
    let typed = Tree::from([(Key::from(1), w()), ("1".into(), w())]);
    assert_refused(typed.named_tensors(), InvalidInput, r#"tree[1] and tree["1"]"#);
    // A plain value has no name to clash with.
    assert!(Tree::from([(Key::from(1), w()), ("1".into(), 5.into())]).named_tensors().is_ok());
}

#[test]
fn no_depth_overflows_the_stack() {
    let deep = nested(100_000, 1.into());
    assert!(deep == deep.clone() && deep != nested(100_000, 2.into()));
    assert_eq!(deep.leaves().count(), 1);
    assert!(format!("{deep:?}").contains(".."));
    assert_refused(deep.map(|_| Ok(Tree::None)), LimitExceeded, "`nesting`");
    assert_refused(deep.named_tensors(), LimitExceeded, "`nesting`");
    assert_refused(deep.pack(), LimitExceeded, "`nesting`");
}
