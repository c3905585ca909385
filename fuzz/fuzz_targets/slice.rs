//! NumPy's syntax for slices, applied to plain, packed, quantized and empty tensors.

#![no_main]

use tensorfile::{DType, Subscript, TensorRef};
use tensorfile_fuzz::{show, use_tensor};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Some(subscripts) = show(Subscript::parse_all(text)) else { return };
    let bytes: [u8; 136] = std::array::from_fn(|position| position as u8);
    let tensors: [(DType, &[usize]); 4] = [
        (DType::I16, &[2, 17, 2]),
        (DType::F4, &[34, 8]),
        (DType::Q8_0, &[2, 64]),
        (DType::F64, &[]),
    ];
    let empty = TensorRef::from_vec(Vec::<f32>::new(), &[3, 0]).unwrap();
    show(empty.subscript(&subscripts)).inspect(use_tensor);
    for (dtype, shape) in tensors {
        let flat = TensorRef::from_buffer(&bytes, dtype, 0, Some(shape.iter().product()));
        let tensor = flat.unwrap().reshape(shape).unwrap();
        show(tensor.subscript(&subscripts)).inspect(use_tensor);
    }
});
