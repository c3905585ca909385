//! Files in an [`ObjectStore`].

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use http::StatusCode;
use object_store::client::{HttpError, HttpErrorKind};
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};
use tensorfile::ErrorKind;

use crate::failure::{Cause, Failure, chain, redact_urls, unless_stalled};
use crate::origin::{Body, Origin, Reply, Validators};

pub(crate) struct StoreFile {
    pub store: Arc<dyn ObjectStore>,
    pub path: Path,
    pub timeout: Duration,
}

#[async_trait]
impl Origin for StoreFile {
    async fn get(&self, range: Range<u64>, pinned: Option<&Validators>) -> Result<Reply, Failure> {
        let if_match = pinned.and_then(Validators::if_match).map(str::to_owned);
        let options = GetOptions { if_match, range: Some(range.into()), ..GetOptions::default() };
        let get = async { Ok(self.store.get_opts(&self.path, options).await?) };
        let result = match unless_stalled(self.timeout, get).await {
            Ok(result) => result,
            Err(failure) if pinned.is_none() => match self.store.head(&self.path).await {
                Ok(meta) if meta.size == 0 => {
                    let (validators, body) = (validators(&meta), Body::empty());
                    return Ok(Reply { range: None, len: Some(0), validators, body });
                }
                _ => return Err(failure),
            },
            Err(failure) => return Err(failure),
        };
        Ok(Reply {
            range: Some(result.range.clone()),
            len: Some(result.meta.size),
            validators: validators(&result.meta),
            body: Body(Box::pin(result.into_stream().map_err(Failure::from))),
        })
    }

    fn identity(&self) -> String {
        redact_urls(&format!("{}/{}", self.store, self.path))
    }
}

fn validators(meta: &ObjectMeta) -> Validators {
    let is_dated = meta.last_modified.timestamp() != 0;
    Validators {
        etag: meta.e_tag.clone(),
        modified: is_dated.then(|| meta.last_modified.to_rfc3339()),
    }
}

impl From<object_store::Error> for Failure {
    fn from(error: object_store::Error) -> Self {
        use object_store::Error::*;
        if let Some(ours) = chain(&error).find_map(|cause| cause.downcast_ref::<Self>()) {
            return ours.clone();
        }
        let http = chain(&error).find_map(|cause| cause.downcast_ref().map(HttpError::kind));
        let cause = match (&error, http) {
            (NotFound { .. }, _) => Cause::Status(StatusCode::NOT_FOUND),
            (Precondition { .. }, _) => Cause::Status(StatusCode::PRECONDITION_FAILED),
            (PermissionDenied { .. }, _) => Cause::Status(StatusCode::FORBIDDEN),
            (Unauthenticated { .. }, _) => Cause::Status(StatusCode::UNAUTHORIZED),
            (NotSupported { .. } | NotImplemented { .. }, _) => {
                Cause::Final(ErrorKind::Unsupported)
            }
            (_, Some(HttpErrorKind::Connect)) => Cause::Unreachable,
            (_, Some(HttpErrorKind::Timeout)) => Cause::Stalled,
            (_, Some(_)) => Cause::Broken,
            (_, None) => Cause::Final(ErrorKind::Io),
        };
        Self::from_chain(cause, &error)
    }
}
