//! Opening what the user named, and choosing a tensor from it.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::Path;
use std::time::Duration;

use clap::Args;
use tensorfile::{
    ByteOrder, DType, Edit, Error, ErrorKind, Fallback, Headerless, Limits, OpenOptions, Source,
    Store, Subscript, Tensor, ops,
};

use crate::outcome::{Failure, Outcome, warn};
use crate::parse::{self, Limit, Shape};
use crate::progress::fetching_bar;
use crate::url::Url;

/// The flags of every command that opens a file.
#[derive(Args)]
#[command(next_help_heading = "Opening")]
pub struct Access {
    /// Change a limit: header_bytes, tensors, rank, nesting, inflated_bytes or broadcast_elements
    #[arg(long, value_name = "NAME=N", value_parser = parse::limit)]
    limit: Vec<Limit>,
    /// Wait for a file that is locked, instead of failing
    #[arg(long)]
    wait: bool,
    /// Wait for a file that is locked, and fail after this long
    #[arg(long, value_name = "SECONDS", value_parser = parse::seconds)]
    lock_timeout: Option<Duration>,
    /// Take no lock on what is read, and heed none
    #[arg(long, conflicts_with_all = ["wait", "lock_timeout"])]
    no_lock: bool,
    /// Read this variant of a folder's weights, such as fp16
    #[arg(long, value_name = "NAME")]
    variant: Option<String>,
}

impl Access {
    pub fn begin_edit(&self, path: &Path, in_place: bool) -> Outcome<Edit<'static>> {
        let (options, path) = (self.options(), require_path(path)?);
        Ok(if in_place { options.edit_in_place(path)? } else { options.edit(path)? })
    }

    /// How long to wait for a lock, if at all.
    pub fn lock_timeout(&self) -> Option<Duration> {
        self.lock_timeout.or(self.wait.then_some(Duration::MAX))
    }

    fn options(&self) -> OpenOptions {
        let mut limits = Limits::default();
        self.limit.iter().for_each(|limit| limit.apply(&mut limits));
        let options = OpenOptions::new().limits(limits);
        let options = self.lock_timeout().into_iter().fold(options, OpenOptions::lock_timeout);
        let options = self.variant.iter().fold(options, OpenOptions::variant);
        // SAFETY: the manual asks whoever passes the flag to keep all writers away.
        if self.no_lock { unsafe { options.without_locks() } } else { options }
    }
}

/// The flags of every command that reads tensors.
#[derive(Args)]
#[command(next_help_heading = "Opening")]
pub struct Opening {
    #[command(flatten)]
    pub access: Access,
    /// Read the file instead of mapping it
    #[arg(long)]
    no_mmap: bool,
    /// Decode a quantized model's weights, by the scheme in its config.json
    #[arg(long)]
    dequantize: bool,
    /// A file name for standard input, for formats such as .fvecs that only a name can tell
    #[arg(long, value_name = "NAME")]
    stdin_name: Option<OsString>,
    /// Take the file to be bare elements of this dtype, with no header
    #[arg(long, value_name = "T")]
    raw_dtype: Option<DType>,
    /// Their shape, such as 1000,128 [default: one axis, to the end of the file]
    #[arg(long, value_name = "SHAPE", requires = "raw_dtype", value_parser = parse::shape)]
    raw_shape: Option<Shape>,
    /// The bytes to skip before them
    #[arg(long, value_name = "N", requires = "raw_dtype", value_parser = parse::size)]
    raw_offset: Option<u64>,
    /// Their byte order, little or big [default: little]
    #[arg(long, value_name = "ORDER", requires = "raw_dtype", value_parser = parse::byte_order)]
    raw_byte_order: Option<ByteOrder>,
    #[command(flatten)]
    fetching: Fetching,
}

#[derive(Args)]
#[command(next_help_heading = "URLs")]
struct Fetching {
    /// Send no request, and read only what the cache holds
    #[arg(long)]
    offline: bool,
    /// Keep nothing that is fetched on the disk
    #[arg(long, conflicts_with = "offline")]
    no_cache: bool,
    /// Let a cloud's instance metadata service give credentials
    #[arg(long)]
    instance_credentials: bool,
    /// Set an option such as endpoint, region or timeout; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse::pair)]
    storage_option: Vec<(String, String)>,
}

impl Fetching {
    fn source(&self, url: Url) -> tensorfile::Result<Source<'static>> {
        let flags = [
            self.offline.then_some(("offline", "true")),
            self.no_cache.then_some(("cache", "false")),
            self.instance_credentials.then_some(("instance_credentials", "true")),
        ];
        let flags = flags.into_iter().flatten().map(|(key, value)| (key.into(), value.into()));
        url.with_options(self.storage_option.iter().cloned().chain(flags)).source(fetching_bar())
    }
}

impl Opening {
    /// What `path` names: a local path, a URL or standard input.
    pub fn source(&self, path: &Path) -> tensorfile::Result<Source<'static>> {
        match Url::parse(path) {
            Some(url) => self.fetching.source(url),
            None if is_stdin(path) => self.stdin(),
            None => Ok(path.into()),
        }
    }

    /// Opens a file, a model or a dataset.
    pub fn open(&self, path: &Path) -> Outcome<Store> {
        Ok(self.open_with(self.source(path)?, &self.options())?)
    }

    pub fn open_with(
        &self,
        source: Source<'_>,
        options: &OpenOptions,
    ) -> tensorfile::Result<Store> {
        let store = self.attempt(source, options)?;
        if let (Some(Fallback::InterruptedEdit), Some(path)) = (store.fallback(), store.path()) {
            warn(format_args!("an edit of {} was interrupted; run `repair`", path.display()));
        }
        Ok(store)
    }

    /// Like [`open_with`](Self::open_with), but warns of nothing.
    pub fn attempt(&self, source: Source<'_>, options: &OpenOptions) -> tensorfile::Result<Store> {
        match self.no_mmap {
            true => ops::open_unmapped(source, options),
            // SAFETY: a command cannot know what other programs do. The manual asks the user to
            // keep them from changing the file, or else to pass `--no-mmap`.
            false => unsafe { ops::open(source, options) },
        }
    }

    pub fn options(&self) -> OpenOptions {
        let options = self.access.options().dequantize(self.dequantize);
        let Some(dtype) = self.raw_dtype else { return options };
        let elements = Headerless::new(dtype)
            .offset(self.raw_offset.unwrap_or(0))
            .byte_order(self.raw_byte_order.unwrap_or(ByteOrder::Little));
        options.headerless(match &self.raw_shape {
            Some(Shape(shape)) => elements.shape(shape),
            None => elements,
        })
    }

    fn stdin(&self) -> tensorfile::Result<Source<'static>> {
        if io::stdin().is_terminal() {
            let message = "`-` is standard input, which is a terminal; pipe a file in";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let source = redirected_file().map_or_else(|| Source::reader(io::stdin()), Source::file);
        Ok(match &self.stdin_name {
            Some(name) => source.named(name),
            None => source,
        })
    }
}

pub fn is_stdin(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// For what is changed or written, which a stream or a URL cannot be.
pub fn require_path(path: &Path) -> Outcome<&Path> {
    Url::refuse_writing(path)?;
    match is_stdin(path) {
        true => Err(Failure::new("`-` is standard input, which can only be read; name a file")),
        false => Ok(path),
    }
}

/// The file behind `< FILE`, which need not be read into memory, unless some of it is consumed.
#[cfg(unix)]
fn redirected_file() -> Option<std::fs::File> {
    use std::io::Seek;
    use std::os::fd::AsFd;

    let mut file = std::fs::File::from(io::stdin().as_fd().try_clone_to_owned().ok()?);
    (file.stream_position().ok()? == 0).then_some(file)
}

#[cfg(not(unix))]
fn redirected_file() -> Option<std::fs::File> {
    None
}

/// The arguments that pick one tensor, or a part of one.
#[derive(Args)]
pub struct Choice {
    /// The tensor; needless if there is only one
    pub name: Option<String>,
    /// A part of the tensor, in NumPy's syntax, such as 0,2:10:2,...
    #[arg(long, value_name = "S", allow_hyphen_values = true)]
    pub slice: Option<String>,
}

impl Choice {
    pub fn take<'a>(&'a self, store: &'a Store) -> Outcome<(&'a str, Tensor)> {
        let name = match &self.name {
            Some(name) => name,
            None => ops::only_name(store)?,
        };
        let tensor = store.tensor(name)?;
        match &self.slice {
            Some(slice) => Ok((name, tensor.subscript(&Subscript::parse_all(slice)?)?)),
            None => Ok((name, tensor)),
        }
    }
}
