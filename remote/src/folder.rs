//! A [`Folder`] over any of the schemes.

use std::sync::Arc;

use async_trait::async_trait;
use tensorfile::{Blob, Folder, FolderEntry, Result};

use crate::blob::LocalFile;
use crate::failure::Failure;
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

    /// The commit that every file must come from, if the scheme has commits and one is known.
    fn commit(&self) -> Option<&str> {
        None
    }

    /// Takes `commit` for that one, if none is known yet. Says whether it is in force.
    fn pin_commit(&self, _commit: &str) -> bool {
        true
    }

    async fn find(self: Arc<Self>, name: &str) -> Result<Found, Failure>;

    /// As [`Folder::list`].
    async fn list(&self, name: &str) -> Result<Option<Vec<FolderEntry>>, Failure>;

    /// Looks in another program's cache, once retries have not reached the server.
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

/// Its files are read straight from the server, with no cache.
pub(crate) struct RemoteFolder {
    pub session: Arc<Session>,
    pub backend: Arc<dyn Backend>,
}

impl RemoteFolder {
    /// Pins a file's version, with one GET of its first `head_len` bytes.
    pub fn pin(&self, name: &str, head_len: u64) -> Result<Opened> {
        let (session, backend, name) =
            (Arc::clone(&self.session), Arc::clone(&self.backend), name.to_owned());
        self.session.block_on(async move {
            let found = match session.retry().run(|| Arc::clone(&backend).find(&name)).await {
                Err(failure) if failure.is_unreachable() => backend.find_offline(&name, failure),
                found => found,
            };
            Ok(match found? {
                Found::Remote(origin) => {
                    Opened::Remote(Object::open(session, origin, head_len).await?)
                }
                Found::Local(file) => Opened::Local(file),
            })
        })
    }
}

impl Folder for RemoteFolder {
    fn location(&self) -> String {
        self.backend.location()
    }

    fn open(&self, name: &str) -> Result<Arc<dyn Blob>> {
        Ok(match self.pin(name, HEAD_LEN)? {
            Opened::Remote(object) => Arc::new(object),
            Opened::Local(file) => Arc::new(file),
        })
    }

    fn list(&self, name: &str) -> Result<Option<Vec<FolderEntry>>> {
        let (retry, backend, name) =
            (self.session.retry(), Arc::clone(&self.backend), name.to_owned());
        self.session.block_on(async move {
            Ok(match retry.run(|| backend.list(&name)).await {
                Err(failure) if failure.is_unreachable() => {
                    Some(backend.list_offline(&name).ok_or(failure)?)
                }
                listed => listed?,
            })
        })
    }
}

/// Joins two paths, either of which may be empty.
pub(crate) fn join(first: &str, second: &str) -> String {
    let slash = if first.is_empty() || second.is_empty() { "" } else { "/" };
    format!("{first}{slash}{second}")
}
