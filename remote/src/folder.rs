//! A [`Folder`] over any of the schemes.

use std::sync::Arc;

use async_trait::async_trait;
use tensorfile::{Blob, Folder, FolderEntry, Result};

use crate::blob::LocalFile;
use crate::failure::{Failure, Retry};
use crate::object::{HEAD_LEN, Object};
use crate::origin::Origin;
use crate::session::Session;

/// A folder as one scheme sees it. Names are relative to it. It does not retry.
#[async_trait]
pub(crate) trait Backend: Send + Sync {
    /// The folder's URL, with no secret in it.
    fn location(&self) -> String;

    /// Tells what `name` asks for from all else, whatever its version, with no secret or request.
    fn identity(&self, name: &str) -> String;

    /// Whether a variable of this scheme's own forbids requests.
    fn is_offline(&self) -> bool {
        false
    }

    /// The commit that every file comes from, if the scheme has commits and one is pinned.
    fn commit(&self) -> Option<&str> {
        None
    }

    /// Pins `commit` unless another is pinned, and says whether files may come from it.
    fn pin(&self, _commit: &str) -> bool {
        true
    }

    async fn find(self: Arc<Self>, name: &str) -> Result<Found, Failure>;

    /// As [`Folder::list`].
    async fn list(&self, name: &str) -> Result<Option<Vec<FolderEntry>>, Failure>;

    /// Whether another program's cache has the folder.
    fn has_offline_copy(&self) -> bool {
        false
    }

    /// Looks in that cache, when the server cannot be reached.
    fn find_offline(&self, _name: &str, failure: Failure) -> Result<Found, Failure> {
        Err(failure)
    }

    /// Lists that cache.
    fn list_offline(&self, _name: &str) -> Option<Vec<FolderEntry>> {
        None
    }
}

pub(crate) enum Found {
    Remote(Box<dyn Origin>),
    Local(LocalFile),
}

pub(crate) enum Opened {
    Remote(Object),
    /// The Hugging Face cache has it.
    Local(LocalFile),
}

/// Its files are read straight from the server, with no cache. Clones share their connections.
#[derive(Clone)]
pub(crate) struct RemoteFolder {
    pub session: Arc<Session>,
    pub backend: Arc<dyn Backend>,
}

impl RemoteFolder {
    /// Pins a file's version, with one GET of its first `head_len` bytes. `is_cached` says that the
    /// caller has an answer to fall back on, which comes before any in another program's cache.
    pub fn pin(&self, name: &str, head_len: u64, is_cached: bool) -> Result<Opened> {
        let (folder, name) = (self.clone(), name.to_owned());
        self.session.block_on(async move {
            let _connection = folder.session.connection().await;
            Ok(folder.pin_on_connection(&name, head_len, is_cached).await?)
        })
    }

    /// Like [`pin`](Self::pin), for a task that holds a connection.
    pub async fn pin_on_connection(
        &self,
        name: &str,
        head_len: u64,
        is_cached: bool,
    ) -> Result<Opened, Failure> {
        let find = || Arc::clone(&self.backend).find(name);
        let found = match self.retry(is_cached).run(find).await {
            Err(failure) if failure.is_unreachable() && !is_cached => {
                self.backend.find_offline(name, failure)
            }
            found => found,
        };
        Ok(match found? {
            Found::Remote(origin) => {
                let (session, retry) = (Arc::clone(&self.session), self.session.retry());
                let retry = retry.with_fallback(is_cached);
                Opened::Remote(Object::open(session, origin, head_len, retry).await?)
            }
            Found::Local(file) => Opened::Local(file),
        })
    }

    /// As [`Folder::list`], with `is_cached` as for [`pin`](Self::pin).
    pub fn entries(&self, name: &str, is_cached: bool) -> Result<Option<Vec<FolderEntry>>> {
        let (retry, backend, name) =
            (self.retry(is_cached), Arc::clone(&self.backend), name.to_owned());
        self.session.block_on(async move {
            Ok(match retry.run(|| backend.list(&name)).await {
                Err(failure) if failure.is_unreachable() && !is_cached => {
                    Some(backend.list_offline(&name).ok_or(failure)?)
                }
                listed => listed?,
            })
        })
    }

    fn retry(&self, is_cached: bool) -> Retry {
        self.session.retry().with_fallback(is_cached || self.backend.has_offline_copy())
    }
}

impl Folder for RemoteFolder {
    fn location(&self) -> String {
        self.backend.location()
    }

    fn open(&self, name: &str) -> Result<Arc<dyn Blob>> {
        Ok(match self.pin(name, HEAD_LEN, false)? {
            Opened::Remote(object) => Arc::new(object),
            Opened::Local(file) => Arc::new(file),
        })
    }

    fn list(&self, name: &str) -> Result<Option<Vec<FolderEntry>>> {
        self.entries(name, false)
    }
}

/// Joins two paths, either of which may be empty.
pub(crate) fn join(first: &str, second: &str) -> String {
    let slash = if first.is_empty() || second.is_empty() { "" } else { "/" };
    format!("{first}{slash}{second}")
}
