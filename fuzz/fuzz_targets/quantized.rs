//! A `config.json`, and the tensors of a sound file beside it. Each is a line such as
//! `a.g_idx i32 4 2 = 1 0`: a name, a dtype, a shape, and perhaps values to repeat. The dtype `text`
//! stands for the bytes of the input's last part.

#![no_main]

use tensorfile::{DType, Tensor};
use tensorfile_fuzz::{Folder, options, parts, show, use_store};

fn tensor<'l>(line: &'l str, text: &[u8]) -> Option<(&'l str, Tensor)> {
    let (spec, values) = line.split_once('=').unwrap_or((line, "1 2 3"));
    let mut words = spec.split_whitespace();
    let (name, dtype) = (words.next()?, words.next()?);
    if dtype == "text" {
        return Some((name, Tensor::from_vec(text.to_vec(), &[text.len()]).ok()?));
    }
    let shape: Vec<usize> = words.map(|len| len.parse().ok()).collect::<Option<_>>()?;
    let len = shape.iter().try_fold(1usize, |len, &axis| len.checked_mul(axis))?;
    let values: Vec<i64> = values.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    let values = values.into_iter().cycle().take(len.min(1 << 12)).collect();
    Some((
        name,
        Tensor::from_vec(values, &shape).ok()?.to_dtype(dtype.parse::<DType>().ok()?).ok()?,
    ))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [config, lines, text] = parts(input);
    let lines = String::from_utf8_lossy(lines);
    let folder = Folder::with(&[("config.json", config)]);
    let path = folder.join("model.safetensors");
    if tensorfile::save(&path, lines.lines().filter_map(|line| tensor(line, text))).is_err() {
        return;
    }
    show(options().open_unmapped(&path).and_then(|store| store.quantization()));
    if let Some(store) = show(options().dequantize(true).open_unmapped(&path)) {
        use_store(&store);
    }
});
