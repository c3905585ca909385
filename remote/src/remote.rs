//! [`Remote`]: a URL and its options.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use object_store::ObjectStore;
use tensorfile::{Error, ErrorKind, Folder, Result, Source};
use url::Url;

use crate::cache::{Cache, CachedFolder, Setting};
use crate::cloud::{Cloud, Provider};
use crate::folder::{Backend, RemoteFolder, join};
use crate::hub::{Hub, Repo};
use crate::options::Options;
use crate::session::Session;
use crate::store::{Bucket, Store};
use crate::web::{Site, without_secrets};

/// Whether `text` starts with a scheme that [`Remote::new`] knows, and `://`.
///
/// ```
/// assert!(tensorfile_remote::is_url("s3://models/llama"));
/// assert!(!tensorfile_remote::is_url("ftp://host/model.gguf"));
/// ```
pub fn is_url(text: &str) -> bool {
    let schemes = ["http", "https", "s3", "gs", "az", "hf"];
    text.split_once("://")
        .is_some_and(|(scheme, _)| schemes.iter().any(|it| it.eq_ignore_ascii_case(scheme)))
}

/// A file, an index or a model's folder on another machine, and how to reach it.
///
/// It makes no request: opening its [`source`](Self::source) does. It prints as its URL, with no
/// password or query.
#[derive(Clone)]
pub struct Remote {
    place: Place,
    options: Options,
}

#[derive(Clone)]
enum Place {
    Web(Url),
    Hub { repo: Repo, path: String },
    Cloud { provider: Provider, bucket: String, path: String },
    Given { store: Arc<dyn ObjectStore>, path: String },
}

impl Remote {
    /// Takes a URL of one of [the schemes](crate#urls). The `TENSORFILE_*` variables are read now.
    pub fn new(url: impl AsRef<str>) -> Result<Self> {
        // A malformed URL cannot be rid of its secrets, so it is not repeated.
        let invalid =
            |why: &str| Error::new(ErrorKind::InvalidInput, format!("the URL is not valid: {why}"));
        let (url, mut options) = (url.as_ref(), Options::from_env()?);
        let Some((scheme, rest)) = url.split_once("://").filter(|_| is_url(url)) else {
            return Err(invalid(
                "it must start with http://, https://, s3://, gs://, az:// or hf://",
            ));
        };
        let scheme = scheme.to_ascii_lowercase();
        if scheme.starts_with("http") {
            let url = Url::parse(url).map_err(|error| invalid(&error.to_string()))?;
            return Ok(Self { place: Place::Web(url), options });
        }
        let rest = match rest.split_once('?').filter(|(_, query)| query.contains('=')) {
            Some((rest, signature)) if scheme == "az" => {
                options.set("sas_key", signature).map(|()| rest)?
            }
            Some(_) => return Err(invalid("only HTTP and Azure URLs may have a query")),
            None => rest,
        };
        let place = match Provider::ALL.into_iter().find(|provider| provider.scheme() == scheme) {
            Some(provider) => {
                let (bucket, path) = rest.split_once('/').unwrap_or((rest, ""));
                let is_allowed = |c: char| {
                    c.is_ascii_alphanumeric()
                        || "-._".contains(c)
                        || (scheme == "az" && "@$".contains(c))
                };
                if !bucket.chars().all(is_allowed) || bucket.trim_matches('.').is_empty() {
                    return Err(invalid("it must name a bucket, and credentials go in options"));
                }
                Place::Cloud { provider, bucket: bucket.to_owned(), path: checked(path)? }
            }
            None => {
                let (repo, path) = Repo::parse(rest).map_err(invalid)?;
                Place::Hub { repo, path: checked(path)? }
            }
        };
        Ok(Self { place, options })
    }

    /// Takes a file or a prefix in your own store, which brings its own credentials and client.
    ///
    /// Its futures run on this crate's runtime. Its connections cannot be made afresh in a forked
    /// child, so make the store after the fork.
    pub fn with_store(store: Arc<dyn ObjectStore>, path: impl AsRef<str>) -> Result<Self> {
        let path = checked(path.as_ref().trim_start_matches('/'))?;
        Ok(Self { place: Place::Given { store, path }, options: Options::from_env()? })
    }

    /// Sets any of [the options](crate#options) as text. A key that no scheme has is an error, and
    /// one that only another scheme has is ignored.
    pub fn option(mut self, key: impl AsRef<str>, value: impl AsRef<str>) -> Result<Self> {
        self.options.set(key.as_ref(), value.as_ref()).map(|()| self)
    }

    /// Sets several options, as [`option`](Self::option) does.
    pub fn options(
        self,
        pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Result<Self> {
        pairs.into_iter().try_fold(self, |remote, (key, value)| remote.option(key, value))
    }

    /// The bearer token for the Hub or an HTTP server. It goes to no other host or port.
    #[must_use]
    pub fn token(mut self, token: impl Into<String>) -> Self {
        let key = if matches!(self.place, Place::Hub { .. }) { "hf_token" } else { "bearer_token" };
        self.options.pairs.push((key.to_owned(), token.into()));
        self
    }

    /// Whether a cloud's metadata service is asked for this machine's credentials when there are no
    /// others. By default it is not, and requests go unsigned.
    #[must_use]
    pub fn instance_credentials(mut self, allowed: bool) -> Self {
        self.options.instance_credentials = allowed;
        self
    }

    /// The most requests under way at once, for all files together. The default is 32.
    #[must_use]
    pub fn connections(mut self, count: usize) -> Self {
        self.options.connections = count.clamp(1, 1024);
        self
    }

    /// How long a server may send nothing. The default is 20 s. A slow transfer has no time limit.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = timeout;
        self
    }

    /// How often a request that failed is made again. The default is 6.
    #[must_use]
    pub fn retries(mut self, count: u32) -> Self {
        self.options.retries = count;
        self
    }

    /// Whether to make no request, and use only the copies on this machine.
    #[must_use]
    pub fn offline(mut self, offline: bool) -> Self {
        self.options.offline = offline;
        self
    }

    /// Where fetched bytes are kept and mapped. The default is [`Cache::from_env`]. With `None`, each
    /// read goes to the server, and views copy.
    #[must_use]
    pub fn cache(mut self, cache: impl Into<Option<Cache>>) -> Self {
        self.options.cache = cache.into().map_or(Setting::Off, Setting::In);
        self
    }

    /// The most bytes that the cache keeps, but for files that are open. The default is 100 GB. A
    /// file that is larger than this is not cached.
    #[must_use]
    pub fn cache_limit(mut self, bytes: u64) -> Self {
        self.options.cache_limit = bytes;
        self
    }

    /// Calls `report` with the bytes fetched and wanted so far, by all reads of one source.
    ///
    /// Each thread that waits calls it about every 50 ms, and when its wait ends. If it breaks, that
    /// wait fails with [`Cancelled`](ErrorKind::Cancelled), and the store can still be used.
    #[must_use]
    pub fn progress(
        mut self,
        report: impl Fn(u64, u64) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Self {
        self.options.progress = Some(Arc::new(report));
        self
    }

    /// What to give to [`Store::open`](tensorfile::Store::open) and its kin. This reads credentials
    /// from variables and files, and makes no request.
    ///
    /// Each source has its own connections, and pins its own version.
    pub fn source(&self) -> Result<Source<'static>> {
        self.folder().map(|(folder, name)| Source::in_folder(folder, name))
    }

    /// The folder that the URL is in, and its name there, for reading files as plain bytes. The name
    /// is empty if the URL ends with a slash, or is a whole bucket or repository.
    pub fn folder(&self) -> Result<(Arc<dyn Folder>, String)> {
        let (backend, name) =
            self.backend().map_err(|error| error.in_file(self.to_string().as_ref()))?;
        let folder = RemoteFolder { session: Session::new(self.options.clone()), backend };
        Ok((Arc::new(CachedFolder::new(folder)), name))
    }

    fn backend(&self) -> Result<(Arc<dyn Backend>, String)> {
        let split = |path: &str| {
            let (prefix, name) = path.rsplit_once('/').unwrap_or(("", path));
            (prefix.to_owned(), name.to_owned())
        };
        let (store, path) = match &self.place {
            Place::Web(url) => {
                let site = Site::new(url.clone(), &self.options)?;
                let name = site.name().to_owned();
                return Ok((Arc::new(site), name));
            }
            Place::Hub { repo, path } => {
                let (prefix, name) = split(path);
                return Ok((Arc::new(Hub::new(repo.clone(), prefix, &self.options)?), name));
            }
            Place::Cloud { provider, bucket, path } => {
                (Store::of_cloud(Cloud::new(*provider, bucket.clone(), &self.options)?), path)
            }
            Place::Given { store, path } => (Store::Given(Arc::clone(store)), path),
        };
        let (prefix, name) = split(path);
        let Options { timeout, offline, .. } = self.options;
        Ok((Arc::new(Bucket { store, prefix, name: name.clone(), timeout, offline }), name))
    }
}

/// A path within a bucket or a repository. It is taken as it is, with no percent-decoding.
fn checked(path: &str) -> Result<String> {
    if path.split_terminator('/').any(|part| matches!(part, "" | "." | "..")) {
        let message = "the path is not valid: it has an empty part, a . or a ..";
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    Ok(path.to_owned())
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&match &self.place {
            Place::Web(url) => without_secrets(url),
            Place::Hub { repo, path } => join(&repo.url(), path),
            Place::Cloud { provider, bucket, path } => {
                join(&format!("{}://{bucket}", provider.scheme()), path)
            }
            Place::Given { store, path } => join(&Store::Given(Arc::clone(store)).url(), path),
        })
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Remote({self})")
    }
}
