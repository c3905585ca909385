//! One GET of one file, whatever the protocol.

use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;

use crate::failure::{Failure, unless_stalled};

/// Where a file's bytes come from. It neither retries nor checks the reply: `Object` does.
#[async_trait]
pub(crate) trait Origin: Send + Sync {
    /// Asks for `range`, which is not empty. Only the first request, which has no version
    /// `pinned`, may reach past the end.
    async fn get(&self, range: Range<u64>, pinned: Option<&Validators>) -> Result<Reply, Failure>;

    /// Tells this file from all others, with no secret in it.
    fn identity(&self) -> String;

    /// A hash of the content, if the server gave one before any GET.
    fn content_hash(&self) -> Option<&str> {
        None
    }
}

pub(crate) struct Reply {
    /// The part of the file that the body holds. `None` if the server sends all of it.
    pub range: Option<Range<u64>>,
    /// The length of the whole file.
    pub len: Option<u64>,
    pub validators: Validators,
    pub body: Body,
}

pub(crate) struct Body(pub BoxStream<'static, Result<Bytes, Failure>>);

impl Body {
    pub fn empty() -> Self {
        Self(Box::pin(futures_util::stream::empty()))
    }

    pub async fn next(&mut self, timeout: Duration) -> Result<Option<Bytes>, Failure> {
        unless_stalled(timeout, self.0.try_next()).await
    }

    /// Reads to the end, or until it has at least `limit` bytes.
    pub async fn take(&mut self, limit: u64, timeout: Duration) -> Result<Vec<u8>, Failure> {
        let mut bytes = Vec::new();
        self.read_into(&mut bytes, limit, timeout).await.map(|()| bytes)
    }

    /// Like [`take`](Self::take), but keeps what came before a failure.
    pub async fn read_into(
        &mut self,
        bytes: &mut Vec<u8>,
        limit: u64,
        timeout: Duration,
    ) -> Result<(), Failure> {
        while (bytes.len() as u64) < limit
            && let Some(chunk) = self.next(timeout).await?
        {
            bytes.extend_from_slice(&chunk);
        }
        Ok(())
    }
}

/// What a reply says about the version of its file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Validators {
    pub etag: Option<String>,
    pub modified: Option<String>,
}

impl Validators {
    /// The ETag, unless it is weak: `If-Match` never matches a weak one.
    pub fn if_match(&self) -> Option<&str> {
        self.etag.as_deref().filter(|etag| !etag.starts_with("W/"))
    }

    /// Fails with `Conflict` if a `later` reply is of another version.
    pub fn check(&self, later: &Self) -> Result<(), Failure> {
        // Proxies weaken the ETag of some replies and not of others.
        let strong = |etag: &str| etag.trim_start_matches("W/").to_owned();
        match ((&self.etag, &later.etag), (&self.modified, &later.modified)) {
            ((Some(old), Some(new)), _) if strong(old) != strong(new) => {
                Err(Failure::changed(format_args!("its ETag was {old} and is {new}")))
            }
            (_, (Some(old), Some(new))) if old != new => {
                Err(Failure::changed(format_args!("it was dated {old} and is dated {new}")))
            }
            _ => Ok(()),
        }
    }
}
