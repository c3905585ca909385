//! A file of any size for each parser whose work grows with its input. The benchmark `scaling` uses
//! these too.

use std::fs;
use std::io::Write;
use std::path::Path;

use serde_json::json;
use tensorfile::dataset::{Appender, Column, Schema};
use tensorfile::tree::{Tree, UnpackOptions};
use tensorfile::{Array, DType, Format, Limits, Metadata, OpenOptions, SaveOptions, Store, Tensor};

type Written = Result<(), Box<dyn std::error::Error>>;

pub struct Sample {
    pub name: &'static str,
    /// How many of them a large file of this kind has today.
    pub usual: usize,
    pub write: fn(&Path, usize) -> Written,
    /// Parses it, and counts them.
    pub parse: fn(&Path, Limits) -> tensorfile::Result<usize>,
}

pub const SAMPLES: &[Sample] = &[
    of_tensors("safetensors: tensors", |path, count| write_safetensors(path, 0..count, "")),
    of_tensors("safetensors with spaces: tensors", |path, count| {
        write_safetensors(path, 0..count, " ")
    }),
    of_tensors("safetensors with checksums: tensors", |path, count| {
        save(path, Format::Safetensors, count)
    }),
    of_tensors("GGUF: tensors", |path, count| save(path, Format::Gguf, count)),
    of_tensors("npz: tensors", |path, count| save(path, Format::Npz, count)),
    of_tensors("PyTorch: tensors", write_checkpoint),
    of_tensors("legacy PyTorch: tensors", write_legacy_checkpoint),
    of_tensors("PyTorch's tar form: tensors", write_tar_checkpoint),
    of_tensors("pickle: arrays", |path, count| Ok(fs::write(path, pickled_arrays(count))?)),
    of_tensors("ONNX: tensors", write_onnx),
    Sample {
        name: "ONNX typed field: varints",
        usual: 1_000_000,
        write: write_onnx_varints,
        parse: |path, limits| {
            let store = open(path, limits)?;
            Ok(store
                .tensor(&name(0).repeat(10))?
                .to_vec::<i64>()?
                .iter()
                .filter(|&&n| n == 300)
                .count())
        },
    },
    of_tensors("npy: arrays", |path, count| {
        save(path, Format::Npy, 1)?;
        Ok(fs::write(path, fs::read(path)?.repeat(count))?)
    }),
    Sample {
        name: "sparse PyTorch tensor: entries",
        usual: 100_000,
        write: write_sparse_checkpoint,
        parse: |path, limits| {
            let elements = open(path, limits)?.tensor("data")?.to_vec::<f32>()?;
            Ok(elements.iter().sum::<f32>() as usize)
        },
    },
    Sample {
        name: "shard index: shards of 200 tensors",
        usual: 500,
        write: write_shards,
        parse: |path, limits| Ok(open(path, limits)?.len() / SHARD_TENSORS),
    },
    Sample {
        name: "fp8 model, dequantized: weights",
        usual: 50_000,
        write: write_fp8_model,
        parse: |path, limits| {
            Ok(OpenOptions::new().limits(limits).dequantize(true).open_unmapped(path)?.len())
        },
    },
    Sample {
        name: "safetensors metadata: keys",
        usual: 100_000,
        write: |path, count| {
            save_metadata(path, Format::Safetensors, (0..count).map(|n| (name(n), "\n")).collect())
        },
        parse: |path, limits| Ok(open(path, limits)?.metadata().len()),
    },
    Sample {
        name: "GGUF metadata: tokens",
        usual: 250_000,
        write: |path, count| {
            let tokens = Array::from_texts((0..count).map(name));
            save_metadata(path, Format::Gguf, Metadata::from_iter([("tokens", tokens)]))
        },
        parse: |path, limits| {
            let store = open(path, limits)?;
            Ok(store.metadata().get("tokens").and_then(|it| it.as_array()).map_or(0, Array::len))
        },
    },
    Sample {
        name: "npy: fields of a record",
        usual: 100_000,
        write: write_record,
        parse: |path, limits| Ok(open(path, limits)?.tensor("data")?.byte_len()),
    },
    Sample {
        name: "journal: extents",
        usual: 100_000,
        write: write_journal,
        parse: |path, limits| Ok(open(path, limits)?.tensor("data")?.len()),
    },
    Sample {
        name: "saved tree: values",
        usual: 100_000,
        write: |path, count| {
            Ok(SaveOptions::new().save_tree(path, &(0..count).map(|n| (name(n), 0.5)).collect())?)
        },
        parse: |path, limits| Ok(open(path, limits)?.tree()?.leaves().count()),
    },
    Sample {
        name: "packed tree: tensors",
        usual: 100_000,
        write: |path, count| {
            let message = tensors(count).collect::<Tree>().pack()?.to_vec()?;
            let len = message.len();
            Ok(tensorfile::save(path, [("data", Tensor::from_vec(message, &[len])?)])?)
        },
        parse: |path, limits| {
            let message = open(path, Limits::default())?.tensor("data")?.view::<u8>()?;
            Ok(UnpackOptions::new().limits(limits).unpack(&message)?.leaves().count())
        },
    },
    Sample {
        name: "Arrow: batches",
        usual: 100_000,
        write: write_arrow,
        parse: |path, limits| {
            Ok(OpenOptions::new().limits(limits).open_dataset_unmapped(path)?.len())
        },
    },
    Sample {
        name: "dataset: columns",
        usual: 500,
        write: |path, count| {
            let columns = (0..count).map(|n| Column::fixed(name(n), DType::U8, &[1]));
            Ok(Appender::create(path, &Schema::new(columns)?).map(drop)?)
        },
        parse: |path, limits| {
            let dataset = OpenOptions::new().limits(limits).open_dataset_unmapped(path)?;
            Ok(dataset.schema().columns().len())
        },
    },
    Sample {
        name: "dataset: parts",
        usual: 500,
        write: write_parts,
        parse: |path, limits| {
            Ok(OpenOptions::new().limits(limits).open_dataset_unmapped(path)?.len())
        },
    },
];

const SHARD_TENSORS: usize = 200;

const fn of_tensors(name: &'static str, write: fn(&Path, usize) -> Written) -> Sample {
    Sample { name, usual: 100_000, write, parse: |path, limits| Ok(open(path, limits)?.len()) }
}

fn open(path: &Path, limits: Limits) -> tensorfile::Result<Store> {
    // SAFETY: the file is our own, and is not changed once it is written.
    unsafe { OpenOptions::new().limits(limits).open(path) }
}

fn name(number: usize) -> String {
    format!("layers.{number}.weight")
}

fn tensors(count: usize) -> impl Iterator<Item = (String, Tensor)> {
    let tensor = Tensor::from_vec(vec![1f32], &[1, 1]).expect("the shape fits");
    (0..count).map(move |number| (name(number), tensor.clone()))
}

fn save(path: &Path, format: Format, count: usize) -> Written {
    Ok(SaveOptions::new().format(format).duplicate_tied(true).save(path, tensors(count))?)
}

fn save_metadata(path: &Path, format: Format, metadata: Metadata) -> Written {
    Ok(SaveOptions::new().format(format).metadata(metadata).save(path, tensors(1))?)
}

fn safetensors(entries: &str, data_len: usize) -> Vec<u8> {
    let header = format!("{{{entries}}}");
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![1; data_len]].concat()
}

fn write_safetensors(path: &Path, numbers: std::ops::Range<usize>, space: &str) -> Written {
    let entry = |(position, number)| {
        let (name, start, end) = (name(number), 4 * position, 4 * position + 4);
        format!(r#""{name}":{space}{{"dtype":"F32","shape":[1,1],"data_offsets":[{start},{end}]}}"#)
    };
    let entries: Vec<String> = numbers.enumerate().map(entry).collect();
    Ok(fs::write(path, safetensors(&entries.join(","), 4 * entries.len()))?)
}

fn write_fp8_model(folder: &Path, count: usize) -> Written {
    fs::create_dir(folder)?;
    let scheme = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    fs::write(folder.join("config.json"), json!({"quantization_config": scheme}).to_string())?;
    let entries = |number: usize| {
        let (name, [start, middle, end]) = (name(number), [0, 4, 8].map(|at| 8 * number + at));
        format!(
            r#""{name}":{{"dtype":"F8_E4M3","shape":[2,2],"data_offsets":[{start},{middle}]}},
            "{name}_scale_inv":{{"dtype":"F32","shape":[1,1],"data_offsets":[{middle},{end}]}}"#
        )
    };
    let entries: Vec<String> = (0..count).map(entries).collect();
    Ok(fs::write(folder.join("model.safetensors"), safetensors(&entries.join(","), 8 * count))?)
}

fn write_shards(folder: &Path, count: usize) -> Written {
    fs::create_dir(folder)?;
    let mut weights = serde_json::Map::new();
    for shard in 0..count {
        let file = format!("model-{:05}-of-{count:05}.safetensors", shard + 1);
        let numbers = shard * SHARD_TENSORS..(shard + 1) * SHARD_TENSORS;
        write_safetensors(&folder.join(&file), numbers.clone(), "")?;
        weights.extend(numbers.map(|number| (name(number), json!(file))));
    }
    let index = json!({ "weight_map": weights }).to_string();
    Ok(fs::write(folder.join("model.safetensors.index.json"), index)?)
}

fn pickled_text(text: &str) -> Vec<u8> {
    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
}

/// A dict of tensors, each with a storage of its own. As in PyTorch's, classes are named once.
fn pickled_tensors(count: usize) -> Vec<u8> {
    let mut pickle = b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\nq\x000Vstorage\nq\x010\
        ctorch\nFloatStorage\nq\x020Vcpu\nq\x030ccollections\nOrderedDict\nq\x040}"
        .to_vec();
    for number in 0..count {
        pickle.extend(pickled_text(&name(number)));
        pickle.extend(b"h\x00((h\x01h\x02");
        pickle.extend(pickled_text(&number.to_string()));
        pickle.extend(b"h\x03K\x01tQK\x00K\x01K\x01\x86K\x01K\x01\x86\x89h\x04)RtRs");
    }
    pickle.push(b'.');
    pickle
}

fn write_checkpoint(path: &Path, count: usize) -> Written {
    let mut zip = rawzip::ZipArchiveWriter::new(Vec::new());
    let storages = (0..count).map(|number| (format!("model/data/{number}"), vec![0; 4]));
    for (name, bytes) in storages.chain([("model/data.pkl".into(), pickled_tensors(count))]) {
        let (mut member, config) = zip.new_file(&*name).start()?;
        let mut writer = config.wrap(&mut member);
        writer.write_all(&bytes)?;
        let (_, descriptor) = writer.finish()?;
        member.finish(descriptor)?;
    }
    Ok(fs::write(path, zip.finish()?)?)
}

const LEGACY_START: &[u8] =
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.M\xe9\x03.}.";

fn write_legacy_checkpoint(path: &Path, count: usize) -> Written {
    let keys: Vec<u8> = (0..count).flat_map(|number| pickled_text(&number.to_string())).collect();
    let storages = [&1u64.to_le_bytes()[..], &[0; 4]].concat().repeat(count);
    Ok(fs::write(
        path,
        [LEGACY_START, &pickled_tensors(count), b"(", &keys, b"l.", &storages].concat(),
    )?)
}

/// A vector of ones, whose indices go down.
fn write_sparse_checkpoint(path: &Path, count: usize) -> Written {
    let tensor = |class, key, shape: &str, strides| {
        format!(
            "ctorch._utils\n_rebuild_tensor_v2\n((Vstorage\nctorch\n{class}Storage\nV{key}\nVcpu\n\
             I{count}\ntQI0\n({shape}I{count}\nt({strides}ttR"
        )
    };
    let (indices, values) = (tensor("Long", 0, "I1\n", "I1\nI1\n"), tensor("Float", 1, "", "I1\n"));
    let pickles = format!(
        "ctorch._utils\n_rebuild_sparse_tensor\n(ctorch.serialization\n_get_layout\n\
         (Vtorch.sparse_coo\ntR({indices}{values}(I{count}\ntttR.(V0\nV1\nl."
    );
    let len = (count as u64).to_le_bytes();
    let indices: Vec<u8> = (0..count as u64).rev().flat_map(u64::to_le_bytes).collect();
    let values = 1f32.to_le_bytes().repeat(count);
    Ok(fs::write(path, [LEGACY_START, pickles.as_bytes(), &len, &indices, &len, &values].concat())?)
}

fn write_tar_checkpoint(path: &Path, count: usize) -> Written {
    let (mut pickle, mut tensors) = (b"}".to_vec(), format!("I{count}\n.").into_bytes());
    let mut storages = tensors.clone();
    for number in 0..count {
        let key = count + number;
        pickle.extend(format!("V{}\nV{key}\nQs", name(number)).bytes());
        tensors.extend(format!("(I{key}\nI{number}\nctorch\nFloatTensor\nt.").bytes());
        tensors.extend([2u64, 1, 1, 1, 1, 0].into_iter().flat_map(u64::to_le_bytes));
        storages.extend(format!("(I{number}\nVcpu\nctorch\nFloatStorage\nt.").bytes());
        storages.extend(1u64.to_le_bytes().into_iter().chain([0; 4]));
    }
    pickle.push(b'.');
    storages.extend(b"].");
    let members = [b"}.".to_vec(), pickle, tensors, storages];
    let mut tar = Vec::new();
    for (name, bytes) in ["sys_info", "pickle", "tensors", "storages"].into_iter().zip(members) {
        tar.extend(format!("{name:\0<124}{:\0<133o}{:\0<255}", bytes.len(), "ustar").bytes());
        tar.extend(bytes);
        tar.resize(tar.len().next_multiple_of(512), 0);
    }
    Ok(fs::write(path, tar)?)
}

/// A dict of NumPy arrays, which share their dtype.
fn pickled_arrays(count: usize) -> Vec<u8> {
    let mut pickle = b"\x80\x03cnumpy._core.multiarray\n_reconstruct\nq\x000\
        cnumpy\ndtype\nVf4\n\x85RK\x03V<\n\x86bq\x010}"
        .to_vec();
    for number in 0..count {
        pickle.extend(pickled_text(&name(number)));
        pickle.extend(b"h\x00)R(K\x01K\x01\x85h\x01\x89C\x04\0\0\0\0tbs");
    }
    pickle.push(b'.');
    pickle
}

fn varint(number: usize) -> Vec<u8> {
    match number {
        ..0x80 => vec![number as u8],
        _ => [vec![number as u8 | 0x80], varint(number >> 7)].concat(),
    }
}

fn protobuf_field(number: u8, bytes: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2], &varint(bytes.len())[..], bytes].concat()
}

fn write_onnx_graph(path: &Path, graph: &[u8]) -> Written {
    Ok(fs::write(path, [b"\x08\x09", &protobuf_field(7, graph)[..]].concat())?)
}

/// Initializers with raw data, and constants with typed fields, by turns.
fn write_onnx(path: &Path, count: usize) -> Written {
    let entry = |number: usize| {
        let name = name(number).into_bytes();
        if number.is_multiple_of(2) {
            let tensor = b"\x08\x01\x08\x01\x10\x01\x4a\x04\0\0\0\0";
            return protobuf_field(5, &[tensor, &protobuf_field(8, &name)[..]].concat());
        }
        let tensor = protobuf_field(5, b"\x08\x01\x08\x01\x10\x07\x3a\x01\x05");
        let value = protobuf_field(5, &[protobuf_field(1, b"value"), tensor].concat());
        let node = [protobuf_field(2, &name), protobuf_field(4, b"Constant"), value];
        protobuf_field(1, &node.concat())
    };
    write_onnx_graph(path, &Vec::from_iter((0..count).flat_map(entry)))
}

fn write_onnx_varints(path: &Path, count: usize) -> Written {
    let (name, numbers) = (name(0).repeat(10), varint(300).repeat(count));
    let (name, numbers) = (protobuf_field(8, name.as_bytes()), protobuf_field(7, &numbers));
    let tensor = [b"\x10\x07\x08".to_vec(), varint(count), name, numbers].concat();
    write_onnx_graph(path, &protobuf_field(5, &tensor))
}

fn write_record(path: &Path, count: usize) -> Written {
    let fields: String = (0..count).map(|number| format!("('f{number}', '|u1'), ")).collect();
    let header = format!("{{'descr': [{fields}], 'fortran_order': False, 'shape': (1,)}}");
    let len = (header.len() as u32).to_le_bytes();
    let file = [b"\x93NUMPY\x02\x00", &len[..], header.as_bytes(), &vec![0; count]].concat();
    Ok(fs::write(path, file)?)
}

/// A committed edit that writes each byte of a tensor apart, laid out as in `docs/editing.md`.
fn write_journal(path: &Path, count: usize) -> Written {
    const NONCE: usize = 1;
    const TRAILER_LEN: usize = 72;
    let sealed = |mut bytes: Vec<u8>, numbers: &[usize]| {
        bytes.extend(numbers.iter().flat_map(|&number| (number as u64).to_le_bytes()));
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    };
    let entry = format!(r#""data":{{"dtype":"U8","shape":[{count}],"data_offsets":[0,{count}]}}"#);
    let mut file = safetensors(&entry, count);
    let len = file.len();
    let extents = (len - count..len).rev().flat_map(|start| [start, 1]);
    file.extend(sealed(vec![2; count], &extents.chain([NONCE]).collect::<Vec<_>>()));
    file.resize((file.len() + TRAILER_LEN).next_multiple_of(512) - TRAILER_LEN, 0);
    file.extend(sealed(Vec::new(), &[len, len, len, count, count, NONCE]));
    file.extend(b"\x01\0\0\0tensorfile redo\n");
    Ok(fs::write(path, file)?)
}

/// Repeats the batch of a stream that pyarrow wrote, which has one row of a list, a bool and text.
fn write_arrow(path: &Path, count: usize) -> Written {
    let stream = include_bytes!("one_row.arrow");
    let schema_len = u32::from_le_bytes(stream[4..8].try_into()?) as usize;
    let (schema, rest) = stream.split_at(8 + schema_len);
    let (batch, end) = rest.split_at(rest.len() - 8);
    Ok(fs::write(path, [schema, &batch.repeat(count), end].concat())?)
}

/// Each part has one row.
fn write_parts(folder: &Path, count: usize) -> Written {
    let schema = Schema::new([Column::fixed("x", DType::U8, &[])])?;
    let mut appender = Appender::create_part(folder, "0", &schema)?;
    appender.append([("x", Tensor::from_vec(vec![7u8], &[1])?)])?;
    appender.commit()?;
    for number in 1..count {
        let part = folder.join(format!("part-{number}"));
        fs::create_dir(&part)?;
        for name in ["dataset.json", "x.npy"] {
            fs::copy(folder.join("part-0").join(name), part.join(name))?;
        }
    }
    Ok(())
}
