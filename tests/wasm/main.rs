//! The library on WebAssembly, which has no files, maps, threads or clock, and 32-bit addresses.
//! `scripts/platforms wasm` runs this in Node.

use std::io;

use tensorfile::dataset::{Appender, Column, Dataset, Schema};
use tensorfile::tree::{SharedTensor, Tree};
use tensorfile::{DType, Edit, Fallback, OpenOptions, Result, Source, Store, Tensor, bf16};

#[link(wasm_import_module = "host")]
unsafe extern "C" {
    safe fn print(start: *const u8, len: usize);
}

fn say(line: &str) {
    print(line.as_ptr(), line.len());
}

macro_rules! run {
    ($($test:ident),+ $(,)?) => {$(
        $test().unwrap();
        say(concat!("test ", stringify!($test), " ... ok"));
    )+};
}

fn main() {
    std::panic::set_hook(Box::new(|panic| say(&panic.to_string())));
    run!(
        a_stream_is_copied_and_read,
        a_copy_can_be_written,
        a_large_job_needs_no_threads,
        a_tree_is_packed_and_unpacked,
        sizes_past_32_bits_are_refused,
        what_needs_a_system_is_an_error,
    );
}

/// A safetensors file with one tensor, `w`, whose elements are 0 to 5 if it has six.
fn file(shape: &str) -> Vec<u8> {
    let header = format!(r#"{{"w":{{"dtype":"F32","shape":{shape},"data_offsets":[0,24]}}}}"#);
    let elements = [0f32, 1.0, 2.0, 3.0, 4.0, 5.0].map(f32::to_le_bytes);
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), elements.as_flattened()].concat()
}

fn a_stream_is_copied_and_read() -> Result<()> {
    // SAFETY: there is no file that could change.
    let store = unsafe { Store::open(Source::reader(&file("[2,3]")[..]))? };
    assert_eq!(store.fallback(), Some(Fallback::Stream));
    let w = store.tensor("w")?;
    assert_eq!(w.select(0, 1)?.view::<f32>()?[..], [3.0, 4.0, 5.0]);
    assert_eq!(w.select(1, 2)?.to_vec::<bf16>()?, [2.0, 5.0].map(bf16::from_f32));
    Ok(())
}

fn a_copy_can_be_written() -> Result<()> {
    let options = OpenOptions::new().copy_on_write(true);
    // SAFETY: there is no file that could change.
    let mut store = unsafe { options.open_mut(Source::bytes(file("[2,3]")))? };
    store.tensor_mut("w")?.view_mut::<f32>()?[[1, 0]] = 9.0;
    assert_eq!(store.tensor("w")?.to_vec::<f32>()?, [0.0, 1.0, 2.0, 9.0, 4.0, 5.0]);
    Ok(())
}

fn a_large_job_needs_no_threads() -> Result<()> {
    const SIDE: u32 = 1024;
    tensorfile::set_threads(4);
    let square = Tensor::from_vec((0..SIDE * SIDE).collect(), &[SIDE as usize; 2])?;
    let turned = square.permute(&[1, 0])?.to_vec::<f64>()?;
    assert!(turned.into_iter().eq((0..SIDE * SIDE).map(|i| f64::from(i % SIDE * SIDE + i / SIDE))));
    Ok(())
}

fn a_tree_is_packed_and_unpacked() -> Result<()> {
    let tokens = Tensor::from_vec(vec![5u16, 1, 9], &[3])?;
    let sample = Tree::from([("tokens", Tree::from(tokens)), ("source", "wiki".into())]);
    assert_eq!(Tree::unpack(&sample.pack()?.to_vec()?)?, sample);
    Ok(())
}

/// Cut to 32 bits, each of these shapes would fit the file's 24 bytes.
fn sizes_past_32_bits_are_refused() -> Result<()> {
    for shape in ["[4294967302]", "[2,2147483651]", "[1073741830]"] {
        assert!(Store::from_bytes(file(shape)).is_err(), "{shape}");
    }
    Ok(())
}

fn what_needs_a_system_is_an_error() -> Result<()> {
    let schema = Schema::new([Column::text("review")])?;
    let errors = [
        Store::open_unmapped("/model.safetensors").err(),
        Edit::open("/model.safetensors").err(),
        tensorfile::save("/model.safetensors", [("w", Tensor::from_vec(vec![1u8], &[1])?)]).err(),
        Dataset::open_unmapped("/reviews").err(),
        Appender::create("/reviews", &schema).err(),
        SharedTensor::create(DType::U8, &[1]).err(),
    ];
    for error in errors {
        let error = error.expect("the call should have failed");
        assert_eq!(
            error.io_error().map(io::Error::kind),
            Some(io::ErrorKind::Unsupported),
            "{error}"
        );
    }
    Ok(())
}
