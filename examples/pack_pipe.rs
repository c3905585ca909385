//! Sends a tree to another process through a pipe. Its large tensor goes as a name, and the other
//! process doubles it in shared memory.
//!
//! ```sh
//! cargo run --example pack_pipe
//! ```
//!
//! Either end can be a Python program that uses `portal`. With an argument, this plays one end over
//! its standard input and output, where each message follows its length as a little-endian `u64`:
//!
//! - `ask` sends the sample, and checks what comes back;
//! - `answer` doubles the shared tensors of each tree, and sends the tree back;
//! - `show` prints each tree's tensors.

use std::error::Error;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use tensorfile::tree::{SharedTensor, Tree, UnpackOptions};
use tensorfile::{DType, Tensor};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let (input, output) = (io::stdin().lock(), io::stdout().lock());
    match std::env::args().nth(1).as_deref() {
        Some("ask") => ask(input, output),
        Some("answer") => answer(input, output),
        Some("show") => show(input),
        Some(_) => Err("usage: pack_pipe [ask | answer | show]".into()),
        None => {
            let mut command = Command::new(std::env::current_exe()?);
            let mut child =
                command.arg("answer").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
            let (from, to) = child.stdout.take().zip(child.stdin.take()).ok_or("no pipes")?;
            let asked = ask(BufReader::new(from), to);
            child.wait()?;
            asked
        }
    }
}

fn ask(mut input: impl BufRead, output: impl Write) -> Result<()> {
    let ramp: Vec<f32> = (0..256 * 256).map(|n| n as f32).collect();
    let image = SharedTensor::create(DType::F32, &[256, 256])?;
    image.copy_from(&Tensor::from_vec(ramp.clone(), &[256, 256])?)?;
    let sample = Tree::from([
        ("image", Tree::from(image.clone())),
        ("box", Tensor::from_vec(vec![1i16, 2, 3, 4], &[2, 2])?.transpose(0, 1)?.into()),
        ("caption", "a café".into()),
        ("digest", vec![0xde, 0xad].into()),
        (
            "extra",
            Tree::list([Tree::from(-7), u64::MAX.into(), 0.25.into(), true.into(), Tree::None]),
        ),
    ]);
    let sent = send(&sample, output)?;

    let reply = receive(&mut input)?.ok_or("the other end did not reply")?;
    let doubled: Vec<f32> = ramp.iter().map(|value| value * 2.0).collect();
    if reply != sample || image.as_tensor().to_vec::<f32>()? != doubled {
        return Err(format!("the reply is wrong: {reply:?}").into());
    }
    eprintln!("sent {sent} bytes, and the other process doubled {}", image.byte_len());
    Ok(())
}

fn answer(mut input: impl BufRead, mut output: impl Write) -> Result<()> {
    while let Some(tree) = receive(&mut input)? {
        for leaf in tree.leaves() {
            if let Tree::Shared(shared) = leaf {
                let doubled = shared.as_tensor().to_vec::<f64>()?.iter().map(|v| v * 2.0).collect();
                shared.copy_from(&Tensor::from_vec::<f64>(doubled, shared.shape())?)?;
            }
        }
        send(&tree, &mut output)?;
    }
    Ok(())
}

fn show(mut input: impl BufRead) -> Result<()> {
    while let Some(tree) = receive(&mut input)? {
        for (name, tensor) in tree.named_tensors()? {
            let (dtype, shape, values) = (tensor.dtype(), tensor.shape(), tensor.to_vec::<f64>()?);
            println!("{name}\t{dtype}\t{shape:?}\t{values:?}");
        }
    }
    Ok(())
}

fn send(tree: &Tree<'_>, mut output: impl Write) -> Result<u64> {
    let packed = tree.pack()?;
    output.write_all(&packed.byte_len().to_le_bytes())?;
    packed.write_to(&mut output)?;
    output.flush()?;
    Ok(packed.byte_len())
}

/// `None` once the other end has closed the pipe.
fn receive(input: &mut impl BufRead) -> Result<Option<Tree<'static>>> {
    if input.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let (mut len, mut message) = ([0; 8], Vec::new());
    input.read_exact(&mut len)?;
    input.take(u64::from_le_bytes(len)).read_to_end(&mut message)?;
    // SAFETY: the other end is a program of ours, and does not shrink the memory that it shares.
    let options = unsafe { UnpackOptions::new().plain_scalars(true).attach_shared() };
    Ok(Some(options.unpack_owner(message)?))
}
