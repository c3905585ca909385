use tensorfile::{ErrorKind, Progress, SaveOptions, Value, ops};

use crate::{Folder, damage, vector};

#[test]
fn checksums_are_added_once_and_never_renewed() {
    let (folder, silent) = (Folder::new(), Progress::default());
    let path = folder.path("a.safetensors");
    let tensors = [("a", vector([1u8])), ("b", vector([2u8]))];
    SaveOptions::new().checksums(false).save(&path, tensors).unwrap();
    assert_eq!(ops::checksum(&path, &silent).unwrap(), 2);
    damage(&path, "b");
    assert_eq!(ops::checksum(&path, &silent).unwrap(), 0);

    let store = folder.open("a.safetensors");
    assert_eq!(ops::tensor_for(&store, "a").unwrap().to_vec::<u8>().unwrap(), [1]);
    assert_eq!(ops::tensor_for(&store, "b").unwrap_err().kind(), ErrorKind::Damaged);
}

#[test]
fn text_takes_the_type_of_the_old_value() {
    let cases: [(&str, Value); 5] = [
        ("True", true.into()),
        ("-inf", f32::NEG_INFINITY.into()),
        (" 7", " 7".into()),
        (r#"["a,b", "c"]"#, vec!["a,b", "c"].into()),
        (r#"[0.5, "Infinity"]"#, vec![0.5, f64::INFINITY].into()),
    ];
    for (text, value) in cases {
        assert_eq!(ops::parse_like(text, &value).unwrap(), value);
    }
    let misfits: [(&str, Value); 4] =
        [("256", 0u8.into()), ("1e39", 0f32.into()), ("1.5", 0i32.into()), ("1", vec![1u8].into())];
    for (text, like) in misfits {
        assert_eq!(ops::parse_like(text, &like).unwrap_err().kind(), ErrorKind::InvalidValue);
    }
}
