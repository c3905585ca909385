//! `bf16` to `f32`, from memory into a buffer.

use std::cell::RefCell;
use std::path::Path;

use half::slice::HalfFloatSliceExt;
use tensorfile::{TensorRef, bf16};

use crate::files::{self, MIB};
use crate::race::{Clock, Race, Result};

const ELEMENTS: usize = 64 * MIB;

pub fn run(_: &Path) -> Result {
    let narrow: Vec<bf16> =
        files::random_floats(ELEMENTS).into_iter().map(bf16::from_f32).collect();
    let (tensor, out) = (TensorRef::from_slice(&narrow, &[ELEMENTS])?, vec![0f32; ELEMENTS]);
    let out = RefCell::new(out);
    let turn = |clock: &mut Clock, widen: &dyn Fn(&mut [f32]) -> Result| {
        let out = &mut *out.borrow_mut();
        out.fill(f32::NAN);
        clock.time(|| widen(out))?;
        Ok(files::sum(bytemuck::cast_slice(out)))
    };
    let by_us = |out: &mut [f32]| Ok(tensor.read_into(out)?);
    let by_half = |out: &mut [f32]| {
        narrow.convert_to_f32_slice(out);
        Ok(())
    };

    // `half` has no threads, so it also meets us on one.
    for (threads, note, target) in [(1, ", on one thread", None), (0, "", Some(1.5))] {
        tensorfile::set_threads(threads);
        Race::new(&format!("bf16 to f32 in Rust, 64 Mi elements{note}"), |c| turn(c, &by_us))
            .against("half", target, |clock| turn(clock, &by_half))
            .run(11)?;
    }
    Ok(())
}
