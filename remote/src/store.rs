//! Files in an [`ObjectStore`]: a cloud's, or the caller's own.

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use http::StatusCode;
use object_store::client::{HttpError, HttpErrorKind};
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};
use once_cell::race::OnceBox;
use tensorfile::{ErrorKind, FolderEntry};

use crate::cloud::{Cloud, Connected, is_region};
use crate::failure::{Cause, Failure, chain, redact_urls, unless_stalled};
use crate::folder::{Backend, Found, join};
use crate::origin::{Body, Origin, Reply, Validators};
use crate::runtime::PerProcess;

/// The objects under one prefix.
pub(crate) struct Bucket {
    pub store: Store,
    pub prefix: String,
    /// What the URL names under that prefix.
    pub name: String,
    pub timeout: Duration,
    pub offline: bool,
}

pub(crate) enum Store {
    Given(Arc<dyn ObjectStore>),
    Cloud {
        cloud: Cloud,
        /// Where S3 said that the bucket is, when a request went to the wrong region.
        region: OnceBox<String>,
        /// For the configured region, and for that one.
        stores: PerProcess<[OnceLock<Result<Connected, Failure>>; 2]>,
    },
}

impl Store {
    pub fn of_cloud(cloud: Cloud) -> Self {
        Self::Cloud { cloud, region: OnceBox::new(), stores: PerProcess::new() }
    }

    pub fn url(&self) -> String {
        match self {
            Self::Given(store) => redact_urls(&store.to_string()),
            Self::Cloud { cloud, .. } => cloud.url(),
        }
    }

    /// Makes a request with credentials, and again if the bucket turns out to be in another region.
    async fn call<T, F>(&self, request: impl Fn(Arc<dyn ObjectStore>) -> F) -> Result<T, Failure>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let (cloud, region, stores) = match self {
            Self::Given(store) => return Ok(request(Arc::clone(store)).await?),
            Self::Cloud { cloud, region, stores } => (cloud, region, stores),
        };
        loop {
            let known = region.get().map(|region| &**region);
            let connected =
                stores.get()[usize::from(known.is_some())].get_or_init(|| cloud.connect(known));
            let Connected { store, sign_in } = connected.as_ref().map_err(Failure::clone)?;
            if let Some(sign_in) = sign_in {
                sign_in().await.map_err(|error| without_credentials(error.into()))?;
            }
            let failure = match request(Arc::clone(store)).await {
                Ok(value) => return Ok(value),
                Err(error) => Failure::from(error),
            };
            match failure.region.as_deref().filter(|named| known.is_none() && is_region(named)) {
                Some(named) if matches!(failure.status(), Some(301 | 400)) => {
                    region.get_or_init(|| Box::new(named.to_owned()));
                }
                _ => return Err(cloud.explain(failure)),
            }
        }
    }
}

/// A status from the service that gives credentials says nothing about the file.
fn without_credentials(failure: Failure) -> Failure {
    let is_final = failure.status().is_some() && !failure.is_transient();
    let cause = if is_final { Cause::Final(ErrorKind::Io) } else { failure.cause };
    Failure::new(cause, format!("cannot get credentials: {failure}"))
}

impl Bucket {
    fn path(&self, name: &str) -> Result<Path, Failure> {
        // A caller's own store does not use our client, which would refuse.
        if self.offline {
            return Err(Failure::offline());
        }
        Path::parse(join(&self.prefix, name))
            .map_err(|error| Failure::from_chain(Cause::Final(ErrorKind::InvalidInput), &error))
    }

    /// Whether a listing shows that `name` is no file. S3 refuses a missing key, instead of saying
    /// so, to anyone who may not list the whole bucket.
    async fn is_listed_as_absent(&self, name: &str) -> bool {
        let list =
            async |folder| self.list(folder).await.ok().flatten().filter(|it| !it.is_empty());
        let (folder, file) = name.rsplit_once('/').unwrap_or(("", name));
        if name != self.name {
            return list(folder)
                .await
                .is_some_and(|entries| entries.iter().all(|it| it.name() != file));
        }
        let has_extension =
            file.rsplit_once('.').is_some_and(|(_, end)| end.chars().all(char::is_alphabetic));
        !has_extension && list(name).await.is_some()
    }
}

#[async_trait]
impl Backend for Bucket {
    fn location(&self) -> String {
        join(&self.store.url(), &self.prefix)
    }

    fn identity(&self, name: &str) -> String {
        let url = join(&self.location(), name);
        match &self.store {
            Store::Cloud { cloud, .. } => {
                cloud.server().map_or(url.clone(), |server| format!("{url}#{server}"))
            }
            Store::Given(_) => url,
        }
    }

    async fn find(self: Arc<Self>, name: &str) -> Result<Found, Failure> {
        Ok(Found::Remote(Box::new(StoreFile {
            path: self.path(name)?,
            name: name.to_owned(),
            bucket: self,
        })))
    }

    async fn list(&self, name: &str) -> Result<Option<Vec<FolderEntry>>, Failure> {
        let path = &self.path(name)?;
        let list =
            self.store.call(|store| async move { store.list_with_delimiter(Some(path)).await });
        // It may take many requests, each of which has a timeout of its own if the store is ours.
        let listed = match unless_stalled(self.timeout.saturating_mul(2), list).await {
            Ok(listed) => listed,
            // The right to read does not bring the right to list.
            Err(failure) if failure.is_refusal() || failure.is_unsupported() => return Ok(None),
            Err(failure) => return Err(failure),
        };
        // Some tools mark a folder with an empty object of the same name.
        let files = listed.objects.iter().filter(|file| file.location != *path);
        let files =
            files.filter_map(|file| Some(FolderEntry::file(file.location.filename()?, file.size)));
        let folders =
            listed.common_prefixes.iter().filter_map(Path::filename).map(FolderEntry::folder);
        Ok(Some(files.chain(folders).collect()))
    }
}

struct StoreFile {
    bucket: Arc<Bucket>,
    path: Path,
    name: String,
}

impl StoreFile {
    async fn request(
        &self,
        range: Option<Range<u64>>,
        pinned: Option<&Validators>,
    ) -> Result<Reply, Failure> {
        let if_match = pinned.and_then(Validators::if_match).map(str::to_owned);
        let options =
            &GetOptions { if_match, range: range.clone().map(Into::into), ..GetOptions::default() };
        let get = |store: Arc<dyn ObjectStore>| async move {
            store.get_opts(&self.path, options.clone()).await
        };
        let result = unless_stalled(self.bucket.timeout, self.bucket.store.call(get)).await?;
        Ok(Reply {
            range: range.map(|_| result.range.clone()),
            len: Some(result.meta.size),
            validators: self.validators(&result.meta),
            body: Body(Box::pin(result.into_stream().map_err(Failure::from))),
        })
    }

    /// The reply for an empty file, of which no range can be had.
    async fn if_empty(&self) -> Option<Reply> {
        let head = self.bucket.store.call(|store| async move { store.head(&self.path).await });
        let meta =
            unless_stalled(self.bucket.timeout, head).await.ok().filter(|meta| meta.size == 0)?;
        Some(Reply {
            range: None,
            len: Some(0),
            validators: self.validators(&meta),
            body: Body::empty(),
        })
    }

    fn validators(&self, meta: &ObjectMeta) -> Validators {
        // The ETags of a caller's store may be mere counters, which another store repeats.
        let needs_date = meta.e_tag.is_none() || matches!(self.bucket.store, Store::Given(_));
        let date = Some(meta.last_modified).filter(|date| needs_date && date.timestamp() != 0);
        Validators { etag: meta.e_tag.clone(), modified: date.map(|date| date.to_rfc3339()) }
    }
}

#[async_trait]
impl Origin for StoreFile {
    async fn get(&self, range: Range<u64>, pinned: Option<&Validators>) -> Result<Reply, Failure> {
        let failure = match self.request(Some(range), pinned).await {
            Err(failure) if failure.is_unsupported() => return self.request(None, pinned).await,
            Err(failure) if pinned.is_none() => failure,
            reply => return reply,
        };
        if failure.status() == Some(403) && self.bucket.is_listed_as_absent(&self.name).await {
            return Err(Failure::of_kind(ErrorKind::FileNotFound, "there is no such file"));
        }
        let may_be_empty = match self.bucket.store {
            Store::Given(_) => failure.cause == Cause::Final(ErrorKind::Io),
            Store::Cloud { .. } => failure.status() == Some(416),
        };
        if may_be_empty { self.if_empty().await.ok_or(failure) } else { Err(failure) }
    }

    fn identity(&self) -> String {
        self.bucket.identity(&self.name)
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
