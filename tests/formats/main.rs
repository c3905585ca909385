//! Formats other than safetensors, through the public API and with no reference library.

mod checkpoints;
mod onnx;
mod refusals;
mod unread;
mod update;
mod versions;

type Outcome = Result<(), Box<dyn std::error::Error>>;
