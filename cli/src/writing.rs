//! The flags of the commands that write a model.

use clap::Args;

use crate::parse;

#[derive(Args)]
#[command(next_help_heading = "Writing")]
pub struct Writing {
    /// Write safetensors in shards of at most this size, such as 5GB or 500MiB
    #[arg(long, value_name = "N", value_parser = parse::size)]
    pub max_shard_size: Option<u64>,
    /// Fail rather than replace a model of the same name
    #[arg(long)]
    pub no_clobber: bool,
    /// Copy no side files from a folder, and leave config.json alone
    #[arg(long)]
    pub weights_only: bool,
    /// Replace the source itself even if it has bytes that were not read, which are then lost
    #[arg(long)]
    pub drop_unread: bool,
}
