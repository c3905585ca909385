//! The commands on a dataset's folder.

use serde_json::json;
use tensorfile::DType;
use tensorfile::dataset::{Appender, Column, Rows, Schema};

use crate::{Shell, assert_has, vector};

/// Adds `whole`, and `parts` with the same rows in two parts.
fn with_datasets() -> Shell {
    let shell = Shell::new();
    let schema = Schema::new([Column::text("word"), Column::fixed("x", DType::F32, &[])]).unwrap();
    let mut whole = Appender::create(shell.path("whole"), &schema).unwrap();
    for (part, word, x) in [("0", "ab", 1.5), ("1", "c", f32::INFINITY)] {
        let mut part = Appender::create_part(shell.path("parts"), part, &schema).unwrap();
        for appender in [&mut whole, &mut part] {
            appender.append([("word", Rows::Text(vec![word])), ("x", vector([x]).into())]).unwrap();
            appender.commit().unwrap();
        }
    }
    shell
}

#[test]
fn a_dataset_reads_as_its_columns() {
    let shell = with_datasets();
    for name in ["whole", "whole/dataset.json", "parts"] {
        let listing = shell.json(0, &format!("ls {name}"));
        assert_eq!(listing["format"], "dataset");
        assert_eq!(listing["tensors"][2]["shape"], json!([2]));
        assert_eq!(shell.bytes(&format!("cat {name} word")), b"abc");
        assert_eq!(
            shell.bytes(&format!("cat {name} word.offsets --dtype u8 --no-mmap")),
            [0, 2, 3]
        );
        assert_has(&shell.text(0, &format!("show {name} x")), "[1.5, inf]");
        assert_eq!(shell.text(0, &format!("verify {name}")), "3 tensors: 3 sound\n");
        assert_has(&shell.text(1, &format!("verify {name} --finite")), "\"x\": 0 NaN, 1 Inf");
        shell.expect(0, &format!("convert {name} a.safetensors"));
        shell.expect(0, "diff whole a.safetensors --metadata");
    }
}

#[test]
#[cfg(unix)]
fn the_cache_takes_one_part_at_a_time() {
    let shell = with_datasets();
    assert_has(&shell.error("cache parts"), "name one");
    assert_has(&shell.text(0, "cache parts/part-1 --warm"), "(100%)");
}

#[test]
fn damage_names_its_column_and_its_part() {
    let shell = with_datasets();
    shell.rewrite("parts/part-1/x.npy", |bytes| *bytes.last_mut().unwrap() ^= 1);
    assert_has(&shell.text(1, "verify parts"), "x.npy: tensor \"x\": it is damaged");
    assert_has(&shell.text(1, "verify parts"), "part-1");
    assert_has(&shell.error("convert parts a.safetensors"), "damaged");

    shell.rewrite("whole/x.npy", |bytes| bytes.truncate(bytes.len() - 1));
    assert_has(&shell.text(1, "verify whole"), "cut short");
    assert_has(&shell.error("repair whole"), "cut short");

    std::fs::remove_file(shell.path("whole/dataset.json")).unwrap();
    assert_has(&shell.text(1, "verify whole"), "dataset.json");
}

#[test]
fn damaged_offsets_are_not_given_a_fresh_checksum() {
    let shell = with_datasets();
    shell.rewrite("parts/part-0/word.offsets.npy", |bytes| {
        let last = bytes.len() - 8;
        bytes[last] ^= 1;
    });
    assert_has(&shell.text(1, "verify parts"), "word.offsets.npy");
    shell.error("convert parts a.safetensors");
}

#[test]
fn an_uncommitted_tail_is_noted_and_repaired() {
    let shell = with_datasets();
    shell.rewrite("parts/part-0/x.npy", |bytes| bytes.extend([7; 6]));
    assert_has(&shell.text(0, "verify parts"), "6 uncommitted bytes");
    assert_has(&shell.text(0, "repair parts"), "cut 6 uncommitted bytes");
    assert_eq!(shell.text(0, "verify parts"), "3 tensors: 3 sound\n");
}
