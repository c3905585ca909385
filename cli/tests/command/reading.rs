//! `ls`, `show` and `cat`, and the ways to name their input.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::process::Stdio;

use serde_json::json;
use tensorfile::dataset::{Appender, Column, Rows, Schema};
use tensorfile::{Metadata, SaveOptions};

use crate::{Shell, assert_has, vector};

#[test]
fn ls_prints_a_table() {
    let wanted = "\
safetensors: 2 tensors, 8 elements, 26 B

name    dtype  shape   size
weight  f32    [2, 3]  24 B
steps   u8     [2]      2 B
";
    assert_eq!(Shell::new().text(0, "ls model.safetensors"), wanted);
}

#[test]
fn the_json_listing_says_where_the_bytes_are() {
    let shell = Shell::new();
    let listing = shell.json(0, "ls .");
    let steps = &listing["tensors"][1];
    assert_eq!((&listing["format"], &listing["metadata"]), (&json!("safetensors"), &json!({})));
    assert_eq!(
        [&steps["name"], &steps["dtype"], &steps["shape"]],
        [&json!("steps"), &json!("u8"), &json!([2])]
    );
    let file = fs::read(shell.path(steps["file"].as_str().unwrap())).unwrap();
    assert_eq!(file[steps["offset"].as_u64().unwrap() as usize..], [7, 8]);
}

#[test]
fn large_metadata_is_abbreviated_only_in_the_table() {
    let shell = Shell::new();
    let mut metadata = Metadata::from_iter([("ids", (0..50_000u32).collect::<Vec<_>>())]);
    metadata.insert("template", "é".repeat(5000));
    SaveOptions::new()
        .metadata(metadata)
        .save(shell.path("a.gguf"), [("w", vector([1i8]))])
        .unwrap();
    let table = shell.text(0, "ls a.gguf");
    assert_has(&table, "[0, 1, 2, 3, 4, 5, ...] (50,000 values)");
    assert!(table.len() < 1000);
    assert_eq!(shell.json(0, "ls a.gguf")["metadata"]["ids"][49_999], 49_999);
}

#[test]
fn names_and_metadata_cannot_drive_a_terminal() {
    let (shell, name) = (Shell::new(), "a\x1b[2J\r\u{9b}\x7f\u{202e}\"");
    let (options, tensor) =
        (SaveOptions::new().metadata(Metadata::from_iter([(name, name)])), vector([f32::NAN]));
    options.save(shell.path("a.safetensors"), [(name, &tensor), ("tied", &tensor)]).unwrap();
    shell.save("one.npz", [(name, tensor.clone())]);
    shell.save("bad.npz", [(name, tensor)]);
    shell.rewrite("bad.npz", |bytes| {
        let at = bytes.windows(3).position(|text| text == b"<f4").unwrap();
        bytes[at..][..3].copy_from_slice(b"\x1b[m");
    });
    let schema = Schema::new([Column::text(name)]).unwrap();
    let mut appender = Appender::create(shell.path("rows"), &schema).unwrap();
    appender.append([(name, Rows::Text(vec![name]))]).unwrap();
    appender.commit_with_state(name).unwrap();
    for line in [
        "ls a.safetensors",
        "ls a.safetensors --json",
        "show a.safetensors",
        "show one.npz",
        "cat a.safetensors",
        "cat a.safetensors absent",
        "verify a.safetensors --finite",
        "diff a.safetensors model.safetensors --metadata",
        "cache a.safetensors",
        "convert a.safetensors a.npz",
        "verify a.safetensors --json",
        "diff a.safetensors model.safetensors --metadata --json",
        "cache a.safetensors --json",
        "edit a.safetensors --remove absent",
        "edit a.safetensors --remove-meta absent",
        "ls bad.npz",
        "ls bad.npz --json",
        "show bad.npz",
        "verify bad.npz",
        "diff bad.npz one.npz",
        "convert bad.npz b.safetensors",
        "ls rows",
        "show rows",
        "verify rows --json",
    ] {
        let output = shell.command(line).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_has(&text, "[2J");
        assert!(text.chars().all(|c| c == '\n' || c == ' ' || c.is_ascii_graphic()), "{text:?}");
        if line.ends_with("--json") {
            serde_json::from_str::<serde_json::Value>(&text).unwrap();
        }
    }
    assert_eq!(shell.json(0, "ls a.safetensors")["metadata"][name], name);
}

#[test]
fn cat_slices_and_converts() {
    let shell = Shell::new();
    assert_eq!(shell.bytes("cat model.safetensors weight --slice 0,1"), 1f32.to_le_bytes());
    assert_eq!(
        shell.bytes("cat model.safetensors weight --slice -1,::-1 --dtype uint8"),
        [5, 4, 3]
    );
    assert_eq!(shell.bytes("cat model.safetensors steps --no-mmap"), [7, 8]);
    assert_has(&shell.error("cat model.safetensors"), "there are 2 tensors");
    assert_has(&shell.error("cat model.safetensors wieght"), "did you mean \"weight\"");
    assert_has(&shell.error("cat model.safetensors weight --slice 2"), "length 2");
}

#[test]
fn show_prints_values_figures_and_a_histogram() {
    let shell = Shell::new();
    shell.save("a.npy", [("data", vector([1.0, 1.0, f32::NAN, 4.0, f32::INFINITY]))]);
    let wanted = "\
data: f32 [5], 20 B

[1.0, 1.0, NaN, 4.0, inf]

min    1
max    4
mean   2
std    1.41421
zeros  0
NaN    1
Inf    1

from  count
   1      2  ##################################################
 2.5      1  #########################
";
    assert_eq!(shell.text(0, "show a.npy --bins 2"), wanted);
    assert_has(&shell.text(0, "show model.safetensors weight --slice :,1"), "[1.0, 4.0]");
    let summary = shell.text(0, "show model.safetensors");
    assert_has(&summary, "steps   u8     [2]       7    8   7.5      0.5      0    0    0");
}

#[test]
fn a_dash_is_standard_input() {
    let shell = Shell::new();
    let vectors = [2, 0, 0, 0, 5, 6, 2, 0, 0, 0, 7, 8];
    let mut cat = shell.command("cat - --stdin-name a.bvecs");
    let mut cat = cat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    cat.stdin.take().unwrap().write_all(&vectors).unwrap();
    assert_eq!(cat.wait_with_output().unwrap().stdout, [5, 6, 7, 8]);

    fs::write(shell.path("bare"), [1, 2, 3]).unwrap();
    for (consumed, wanted) in [(0, &[1, 2, 3][..]), (1, &[2, 3])] {
        let mut file = File::open(shell.path("bare")).unwrap();
        file.seek_relative(consumed).unwrap();
        let output = shell.command("cat - --raw-dtype u8").stdin(file).output().unwrap();
        assert_eq!(output.stdout, wanted);
    }
    assert_has(&shell.error("diff - -"), "standard input");
    assert_has(&shell.error("edit - --remove w"), "standard input");
}

#[test]
fn flags_describe_a_headerless_file() {
    let shell = Shell::new();
    fs::write(shell.path("bare"), [99, 0, 1, 0, 2, 0, 3, 0, 4]).unwrap();
    let flags = "--raw-dtype u16 --raw-shape 2,2 --raw-offset 1 --raw-byte-order big";
    assert_eq!(shell.bytes(&format!("cat bare --slice :,1 {flags}")), [2, 0, 4, 0]);
    assert_has(&shell.error("ls bare --raw-shape 9"), "--raw-dtype");
}

#[test]
fn limits_can_be_changed() {
    let shell = Shell::new();
    assert_has(&shell.error("ls model.safetensors --limit tensors=1"), "`tensors`");
    shell.expect(0, "ls model.safetensors --limit tensors=2 --limit header-bytes=1MiB");
    assert_has(&shell.error("ls model.safetensors --limit size=1"), "inflated_bytes");
}

#[test]
fn a_closed_pipe_is_quiet_and_keeps_the_verdict() {
    let shell = Shell::new();
    shell.save("a.npy", [("data", vector(vec![0u8; 200_000]))]);
    let lines = [
        (0, "cat a.npy"),
        (0, "ls a.npy --json"),
        (0, "show a.npy"),
        (0, "completions bash"),
        (1, "diff a.npy ."),
    ];
    for (status, line) in lines {
        let (_, writer) = io::pipe().unwrap();
        let output = shell.command(line).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), output.stderr), (Some(status), vec![]), "{line}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_not_quiet() {
    for line in ["cat model.safetensors steps", "ls model.safetensors"] {
        let full = File::options().write(true).open("/dev/full").unwrap();
        let output = Shell::new().command(line).stdout(full).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert_has(&String::from_utf8(output.stderr).unwrap(), "No space");
    }
}

#[test]
fn no_lock_reads_a_file_that_is_open_for_update() {
    let shell = Shell::new();
    let _writer = tensorfile::StoreMut::open_unmapped(shell.path("model.safetensors")).unwrap();
    assert_has(&shell.error("cat model.safetensors steps"), "open for update");
    assert_eq!(shell.bytes("cat model.safetensors steps --no-lock"), [7, 8]);
}
