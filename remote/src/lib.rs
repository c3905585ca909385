//! Opens [`tensorfile`] stores and datasets that live on another machine.
//!
//! Opening reads headers alone. A tensor, or a slice of its rows, is fetched when it is read, over
//! many connections. Nothing is ever written to a URL.
//!
//! ```no_run
//! use tensorfile::Store;
//! use tensorfile_remote::Remote;
//!
//! let remote = Remote::new("s3://models/llama/")?.option("region", "eu-west-1")?;
//! let store = Store::open_unmapped(remote.source()?)?;
//! let rows = store.tensor("lm_head.weight")?.slice(0, 0..8)?.to_vec::<f32>()?;
//! # Ok::<(), tensorfile::Error>(())
//! ```
//!
//! Calls block. The requests run on a private runtime, so they work inside any tokio runtime, and in
//! a forked child, which makes its own connections.
//!
//! # URLs
//!
//! A URL names a file, a shard index, or a model's folder.
//!
//! | URL | Credentials, unless options give them | Tested against |
//! | --- | --- | --- |
//! | `http://`, `https://` | a user and password in the URL, or a signed query | nginx |
//! | `s3://BUCKET/KEY` | `AWS_*` variables; keys in the profile `AWS_PROFILE` of `~/.aws` | SeaweedFS |
//! | `gs://BUCKET/KEY` | `GOOGLE_*` variables; gcloud's application default login | a stand-in, unsigned |
//! | `az://CONTAINER/KEY` | `AZURE_*` variables, such as the connection string; a SAS as the query | a stand-in, unsigned |
//! | `hf://[datasets/]OWNER/NAME[@REVISION][/PATH]` | `HF_TOKEN`, or the token file | a stand-in that `huggingface_hub` accepts |
//!
//! No real cloud, and not the real Hub, has been tried. Nor has signing for Google or Azure.
//!
//! - HTTP has no listing, so a folder is searched for the usual names. The query goes to every file.
//! - S3's endpoint is `AWS_ENDPOINT_URL`, and may be plain HTTP. A bucket's region is found from S3's
//!   reply. Profiles that use single sign-on or assume a role are not read.
//! - The Hub is at `HF_ENDPOINT`. A file in the Hugging Face cache (`HF_HOME`, `HF_HUB_CACHE`) is used
//!   from there, also if the Hub cannot be reached or `HF_HUB_OFFLINE` is set. That cache is never
//!   written.
//! - `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY` apply to all but this machine's own addresses.
//!   `SSL_CERT_FILE` replaces the system's certificates.
//!
//! # Options
//!
//! [`Remote::option`] takes these as text. The first seven have a variable too: the key in capitals
//! after `TENSORFILE_`, as in `TENSORFILE_TIMEOUT`.
//!
//! | Key | Default | Meaning |
//! | --- | --- | --- |
//! | `connections` | 32 | the most requests under way at once |
//! | `timeout` | 20 | the seconds for which a server may send nothing |
//! | `retries` | 6 | how often a request is made again |
//! | `instance_credentials` | false | with no other credentials, ask the instance's or the container's metadata service; otherwise requests go unsigned |
//! | `offline` | false | make no request |
//! | `cache` | `tensorfile` in the user's cache folder | the folder of the [`Cache`], in which fetched bytes are kept and mapped, or `off` |
//! | `cache_limit` | 100GB | the most that the cache keeps; a larger file is not cached |
//! | `token` | | the bearer token for the Hub or an HTTP server |
//! | `hf_token`, `hf_endpoint` | | for the Hub alone |
//! | `profile` | | the AWS profile |
//! | `access_key_id`, `secret_access_key`, `region`, `endpoint`, `skip_signature` and so on | | `object_store`'s keys for [S3](object_store::aws::AmazonS3ConfigKey), [Google](object_store::gcp::GoogleConfigKey) and [Azure](object_store::azure::AzureConfigKey) |
//! | `proxy_url`, `proxy_excludes`, `user_agent`, `allow_invalid_certificates` | | for the HTTP client, which ignores `object_store`'s other client keys |
//!
//! # Failures
//!
//! - A store is one version. Each file's ETag, or else its date, is pinned when it is opened, and on
//!   the Hub one commit is pinned for all files. A change is a
//!   [`Conflict`](tensorfile::ErrorKind::Conflict). If a server gives neither ETag nor date, only a
//!   change of length can be seen.
//! - Statuses 408, 429 and 5xx, and broken connections, are retried after 0.1 s, then twice as long
//!   each time. `Retry-After` is obeyed for up to two minutes in all. A broken body resumes where it
//!   stopped. A stall is retried once. The error then gives the status and the server's explanation.
//! - A missing file is [`FileNotFound`](tensorfile::ErrorKind::FileNotFound). Other failures are
//!   [`Io`](tensorfile::ErrorKind::Io), with an `io::Error` such as `PermissionDenied` or `TimedOut`.
//! - A server that ignores ranges is downloaded once, as far as needed, into a temporary file.
//! - No error or log has a token, a password or a query. No credential follows a redirect to another
//!   host or port, and a redirect from HTTPS to HTTP is refused.

mod blob;
mod cache;
mod client;
mod cloud;
mod failure;
mod folder;
mod hub;
mod object;
mod options;
mod origin;
mod remote;
mod runtime;
mod session;
mod store;
mod web;

pub use cache::{Cache, CachedFile};
pub use object_store;
pub use remote::{Remote, is_url};
