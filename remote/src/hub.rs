//! `hf://`: a repository on the Hugging Face Hub, at one commit.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{env, fs};

use async_trait::async_trait;
use http::Method;
use http::header::{self, HeaderMap, HeaderValue};
use once_cell::race::OnceBox;
use percent_encoding::percent_decode_str;
use reqwest::{Request, Response};
use serde::Deserialize;
use tensorfile::{ErrorKind, FolderEntry};
use tokio::sync::Mutex;
use url::Url;

use crate::blob::LocalFile;
use crate::client::{Client, authorization, body, header, redirect_target};
use crate::failure::{Cause, Failure};
use crate::folder::{Backend, Found, join};
use crate::options::{Options, parse_flag, variable};
use crate::origin::{Origin, Reply, Validators};
use crate::runtime::PerProcess;
use crate::web::{ranged, reply, without_secrets};

/// The most that is read of one folder's listing.
const LISTING_LEN: u64 = 64 << 20;
const LISTING_PAGES: usize = 1000;

/// A signed URL that is younger than this, and has never worked, was not refused for its age.
const FRESH: Duration = Duration::from_secs(10);

/// `[TYPE/]OWNER/NAME[@REVISION]`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Repo {
    /// `models`, `datasets` or `spaces`.
    kind: &'static str,
    owner: String,
    name: String,
    revision: Option<String>,
}

impl Repo {
    /// Parses what follows `hf://`, and returns the path within the repository too.
    pub fn parse(text: &str) -> Result<(Self, &str), &'static str> {
        const FORM: &str = "it must be hf://[datasets/]OWNER/NAME[@REVISION][/PATH]";
        if text.starts_with("buckets/") {
            return Err("the Hub's buckets are not supported, only its repositories");
        }
        let typed = |kind| Some((kind, text.strip_prefix(kind)?.strip_prefix('/')?));
        let (kind, text) = ["models", "datasets", "spaces"]
            .into_iter()
            .find_map(typed)
            .unwrap_or(("models", text));
        let (owner, text) = text.split_once('/').ok_or(FORM)?;
        let (name, text) = text.split_at(text.find(['@', '/']).unwrap_or(text.len()));
        let (revision, path) = match text.strip_prefix('@') {
            Some(text) => {
                let has_slashes = text.starts_with("refs/pr/") || text.starts_with("refs/convert/");
                let end = text.match_indices('/').nth(if has_slashes { 2 } else { 0 });
                let (revision, path) = text.split_at(end.map_or(text.len(), |(at, _)| at));
                (Some(percent_decode_str(revision).decode_utf8_lossy().into_owned()), path)
            }
            None => (None, text),
        };
        // These become parts of paths in the local cache.
        let is_name =
            |part: &str| !matches!(part, "" | "." | "..") && !part.contains(['\\', ':', '/']);
        let is_revision = |revision: &str| revision.split('/').all(is_name);
        if !(is_name(owner) && is_name(name) && revision.as_deref().is_none_or(is_revision))
            || owner.contains('@')
        {
            return Err(FORM);
        }
        let repo = Self { kind, owner: owner.to_owned(), name: name.to_owned(), revision };
        Ok((repo, path.strip_prefix('/').unwrap_or(path)))
    }

    pub fn url(&self) -> String {
        let revision = match &self.revision {
            Some(it) if it.starts_with("refs/pr/") || it.starts_with("refs/convert/") => {
                format!("@{it}")
            }
            Some(it) => format!("@{}", it.replace('/', "%2F")),
            None => String::new(),
        };
        format!("hf://{}{revision}", self.segments().collect::<Vec<_>>().join("/"))
    }

    fn segments(&self) -> impl Iterator<Item = &str> {
        [self.kind, &self.owner, &self.name].into_iter().skip(usize::from(self.kind == "models"))
    }

    fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or("main")
    }
}

pub(crate) struct Hub {
    client: Arc<Client>,
    endpoint: Url,
    token: Option<HeaderValue>,
    repo: Repo,
    prefix: String,
    /// The repository's folder in the Hugging Face cache, which is only ever read.
    cached: Option<PathBuf>,
    /// The first commit that the revision was seen to mean. Every file comes from it.
    commit: OnceBox<String>,
    /// Whether the Hugging Face cache is standing in for the Hub.
    is_away: AtomicBool,
}

/// What the Hub says of a file.
struct Resolved {
    url: Url,
    hash: Option<String>,
    len: Option<u64>,
}

impl Hub {
    pub fn new(repo: Repo, prefix: String, options: &Options) -> Result<Self, Failure> {
        let is_set = |name| variable(name).as_deref().and_then(parse_flag) == Some(true);
        let endpoint =
            options.get("hf_endpoint").map(str::to_owned).or_else(|| variable("HF_ENDPOINT"));
        let endpoint = Url::parse(endpoint.as_deref().unwrap_or("https://huggingface.co")).ok();
        let endpoint =
            endpoint.filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(|| {
                Failure::of_kind(ErrorKind::InvalidInput, "the Hub's endpoint is not an HTTP URL")
            })?;
        let token = options.get("hf_token").or(options.get("token")).map(str::to_owned);
        let token =
            token.or_else(|| usual_token().filter(|_| !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN")));
        let token = token.filter(|token| !token.trim().is_empty());
        let cache = path_in("HF_HUB_CACHE").or_else(|| path_in("HUGGINGFACE_HUB_CACHE"));
        let cache = cache.or_else(|| Some(home()?.join("hub")));
        let offline = options.offline || is_set("HF_HUB_OFFLINE");
        let hub = Self {
            client: Client::new(&Options { offline, ..options.clone() }),
            endpoint,
            token: token.map(|token| authorization("Bearer", &token)).transpose()?,
            cached: cache.map(|cache| cache.join([repo.kind, &repo.owner, &repo.name].join("--"))),
            repo,
            prefix,
            commit: OnceBox::new(),
            is_away: AtomicBool::new(false),
        };
        hub.pin(hub.repo.revision());
        Ok(hub)
    }

    fn revision(&self) -> &str {
        self.commit().unwrap_or(self.repo.revision())
    }

    fn url<'s>(&self, segments: impl IntoIterator<Item = &'s str>, path: &'s str) -> Url {
        let mut url = self.endpoint.clone();
        let segments = segments.into_iter().chain(path.split_terminator('/'));
        url.path_segments_mut().expect("HTTP URLs have a path").pop_if_empty().extend(segments);
        url
    }

    /// The token goes to the Hub alone.
    fn request(&self, method: Method, url: Url) -> Request {
        let token = self.token.clone().filter(|_| url.origin() == self.endpoint.origin());
        let mut request = Request::new(method, url);
        request.headers_mut().extend(token.map(|token| (header::AUTHORIZATION, token)));
        request
    }

    fn explain(&self, failure: Failure) -> Failure {
        match (failure.is_refusal(), &self.token) {
            (false, _) => failure,
            (true, Some(_)) => failure.advising("check the repository's name, and that the token may read it"),
            (true, None) => failure.advising(
                "no token was sent: if the repository is private or gated, set HF_TOKEN, log in with \
                 `hf auth login`, or give the option token",
            ),
        }
    }

    async fn resolve(&self, path: &str) -> Result<Resolved, Failure> {
        let resolve_url =
            |revision| self.url(self.repo.segments().chain(["resolve", revision]), path);
        // A repository that was renamed redirects within the Hub, before it says anything of the file.
        let is_renamed = |reply: &Response, target: &Url| {
            target.origin() == self.endpoint.origin()
                && !reply.headers().contains_key("x-linked-etag")
        };
        let (response, secrets) = loop {
            let (was_pinned, url) = (self.commit.get().is_some(), resolve_url(self.revision()));
            let (response, secrets) =
                self.client.follow(self.request(Method::HEAD, url), is_renamed).await?;
            match header(response.headers(), "x-repo-commit").is_none_or(|commit| self.pin(commit))
            {
                true => break (response, secrets),
                false if was_pinned => return Err(Failure::changed("the Hub gave another commit")),
                // Another file pinned a commit meanwhile, and the branch has moved.
                false => {}
            }
        };
        let (target, headers) = (redirect_target(&response)?, response.headers().clone());
        let mut len = header(&headers, "x-linked-size");
        if target.is_none() {
            self.client.check(response, &secrets).await.map_err(|failure| self.explain(failure))?;
            len = len.or(header(&headers, header::CONTENT_LENGTH));
        }
        let etag = header(&headers, "x-linked-etag");
        let etag = etag.or(header(&headers, header::ETAG).filter(|_| target.is_none()));
        Ok(Resolved {
            url: target.unwrap_or_else(|| resolve_url(self.revision())),
            hash: etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"').to_owned()),
            len: len.and_then(|len| len.parse().ok()),
        })
    }

    /// Tells a file from all others but its own versions.
    fn file_identity(&self, path: &str) -> String {
        without_secrets(&self.url(self.repo.segments(), path))
    }

    /// Where the Hugging Face cache has `path`, at the pinned commit.
    fn snapshot_path(&self, path: &str) -> Option<PathBuf> {
        // On Windows a name with a drive would replace the whole path.
        let commit = self.commit.get().filter(|_| !(cfg!(windows) && path.contains(':')))?;
        Some(self.cached.as_ref()?.join("snapshots").join(commit).join(path))
    }

    fn local(&self, file: Option<PathBuf>, path: &str, len: Option<u64>) -> Option<Found> {
        let version = format!("{} {}", self.file_identity(path), self.revision());
        let file = LocalFile::open(file?, version).ok()?;
        len.is_none_or(|len| len == file.len).then_some(Found::Local(file))
    }

    /// The pinned commit, or else the one that the Hugging Face cache last saw the revision at, if
    /// that cache has a snapshot of it.
    fn cached_commit(&self) -> Option<String> {
        let repo = self.cached.as_ref()?;
        let last_seen = || fs::read_to_string(repo.join("refs").join(self.repo.revision())).ok();
        let commit = self.commit().map(str::to_owned).or_else(last_seen)?.trim().to_owned();
        (is_commit(&commit) && repo.join("snapshots").join(&commit).is_dir()).then_some(commit)
    }

    /// The path in that snapshot, which stands in for the Hub from now on.
    fn offline_path(&self, path: &str) -> Option<PathBuf> {
        self.cached_commit().filter(|commit| self.pin(commit))?;
        self.is_away.store(true, Relaxed);
        self.snapshot_path(path)
    }

    /// Spares each further file the wait for a Hub that could not be reached.
    fn check_not_away(&self) -> Result<(), Failure> {
        let message = "it is not on this machine, and the Hub is unreachable or offline mode is on";
        if self.is_away.load(Relaxed) { Err(Failure::new(Cause::Offline, message)) } else { Ok(()) }
    }

    /// `None` if the endpoint, which may be a plain mirror, has no tree API.
    async fn tree(&self, path: &str) -> Result<Option<Vec<FolderEntry>>, Failure> {
        #[derive(Deserialize)]
        struct Entry {
            r#type: String,
            path: String,
            #[serde(default)]
            size: u64,
        }

        let Repo { kind, owner, name, .. } = &self.repo;
        let mut url = self.url(["api", kind, owner, name, "tree", self.revision()], path);
        let (mut entries, mut budget) = (Vec::new(), LISTING_LEN);
        for _ in 0..LISTING_PAGES {
            let (response, secrets) =
                self.client.follow(self.request(Method::GET, url), |_, _| true).await?;
            let code = header(response.headers(), "x-error-code").map(str::to_owned);
            let response = match (self.client.check(response, &secrets).await, code.as_deref()) {
                (Ok(response), _) => response,
                (Err(_), Some("EntryNotFound")) => return Ok(Some(Vec::new())),
                (Err(failure), None) if !failure.is_transient() => return Ok(None),
                (Err(failure), _) => return Err(self.explain(failure)),
            };
            let next =
                next_page(response.headers()).and_then(|next| response.url().join(next).ok());
            let json = body(response).take(budget, self.client.timeout()).await?;
            budget = budget.saturating_sub(json.len() as u64);
            let Ok(page) = serde_json::from_slice::<Vec<Entry>>(&json) else { return Ok(None) };
            entries.extend(page.into_iter().map(|entry| {
                let name = entry.path.rsplit('/').next().unwrap_or_default();
                match &*entry.r#type {
                    "directory" => FolderEntry::folder(name),
                    _ => FolderEntry::file(name, entry.size),
                }
            }));
            let Some(next) = next else { return Ok(Some(entries)) };
            url = next;
        }
        Ok(None)
    }
}

#[async_trait]
impl Backend for Hub {
    fn location(&self) -> String {
        join(&self.repo.url(), &self.prefix)
    }

    fn identity(&self, name: &str) -> String {
        format!("{}@{}", self.file_identity(&join(&self.prefix, name)), self.repo.revision())
    }

    fn is_offline(&self) -> bool {
        variable("HF_HUB_OFFLINE").as_deref().and_then(parse_flag) == Some(true)
    }

    fn commit(&self) -> Option<&str> {
        self.commit.get().map(|commit| &**commit)
    }

    fn pin(&self, commit: &str) -> bool {
        !is_commit(commit) || self.commit.get_or_init(|| Box::new(commit.to_owned())) == commit
    }

    async fn find(self: Arc<Self>, name: &str) -> Result<Found, Failure> {
        let path = join(&self.prefix, name);
        let in_snapshot = |len| self.local(self.snapshot_path(&path), &path, len);
        if let Some(found) = in_snapshot(None) {
            return Ok(found);
        }
        self.check_not_away()?;
        let Resolved { url, hash, len } = self.resolve(&path).await?;
        // An earlier commit may have brought the same content.
        let blob = self.cached.as_ref().zip(hash.as_deref().filter(|hash| is_hex(hash)));
        let blob = blob.map(|(repo, hash)| repo.join("blobs").join(hash));
        if let Some(found) = in_snapshot(len).or_else(|| self.local(blob, &path, len)) {
            return Ok(found);
        }
        let first = Link::new(url, true);
        Ok(Found::Remote(Box::new(HubFile {
            hub: self,
            path,
            hash,
            len,
            first,
            latest: PerProcess::new(),
        })))
    }

    async fn list(&self, name: &str) -> Result<Option<Vec<FolderEntry>>, Failure> {
        self.check_not_away()?;
        self.tree(&join(&self.prefix, name)).await
    }

    fn has_offline_copy(&self) -> bool {
        self.cached_commit().is_some()
    }

    fn find_offline(&self, name: &str, failure: Failure) -> Result<Found, Failure> {
        let path = join(&self.prefix, name);
        let Some(file) = self.offline_path(&path) else { return Err(failure) };
        self.local(Some(file), &path, None).ok_or(Failure { seems_absent: true, ..failure })
    }

    fn list_offline(&self, name: &str) -> Option<Vec<FolderEntry>> {
        let entries = fs::read_dir(self.offline_path(&join(&self.prefix, name))?).ok()?.flatten();
        let entries = entries.filter_map(|entry| {
            let (name, found) =
                (entry.file_name().into_string().ok()?, fs::metadata(entry.path()).ok()?);
            Some(if found.is_dir() {
                FolderEntry::folder(name)
            } else {
                FolderEntry::file(name, found.len())
            })
        });
        Some(entries.collect())
    }
}

struct HubFile {
    hub: Arc<Hub>,
    path: String,
    hash: Option<String>,
    len: Option<u64>,
    first: Arc<Link>,
    /// What has replaced `first`. It is locked while the file is resolved again, so that is done once.
    latest: PerProcess<Mutex<Option<Arc<Link>>>>,
}

/// Where the bytes are, which is usually a signed URL on another host.
struct Link {
    url: Url,
    made: Instant,
    /// Whether a refusal would be a surprise, and so worth a new link.
    is_trusted: AtomicBool,
    /// Another link may lead to another server, with other ETags, so each has its own.
    validators: OnceBox<Validators>,
}

impl Link {
    fn new(url: Url, is_trusted: bool) -> Arc<Self> {
        let (made, validators) = (Instant::now(), OnceBox::new());
        Arc::new(Self { url, made, is_trusted: is_trusted.into(), validators })
    }
}

impl HubFile {
    async fn get_at(
        &self,
        link: &Link,
        range: &Range<u64>,
        is_first: bool,
    ) -> Result<Reply, Failure> {
        let request = ranged(self.hub.request(Method::GET, link.url.clone()), range, None);
        let mut reply = reply(self.hub.client.fetch(request).await, is_first)?;
        link.is_trusted.store(true, Relaxed);
        link.validators
            .get_or_init(|| Box::new(reply.validators.clone()))
            .check(&reply.validators)?;
        if let Some((linked, served)) = self.len.zip(reply.len).filter(|(a, b)| a != b) {
            return Err(Failure::changed(format_args!(
                "the Hub gave {linked} bytes and serves {served}"
            )));
        }
        if self.hash.is_some() {
            reply.validators = Validators::default();
        }
        Ok(Reply { len: reply.len.or(self.len), ..reply })
    }

    async fn renew(&self, expired: &Arc<Link>) -> Result<Arc<Link>, Failure> {
        let mut latest = self.latest.get().lock().await;
        if let Some(newer) = latest.as_ref().filter(|latest| !Arc::ptr_eq(latest, expired)) {
            return Ok(Arc::clone(newer));
        }
        let resolved = self.hub.resolve(&self.path).await?;
        if resolved.hash != self.hash {
            return Err(Failure::changed("the Hub gave another hash"));
        }
        Ok(Arc::clone(latest.insert(Link::new(resolved.url, false))))
    }
}

#[async_trait]
impl Origin for HubFile {
    async fn get(&self, range: Range<u64>, pinned: Option<&Validators>) -> Result<Reply, Failure> {
        let link = Arc::clone(self.latest.get().lock().await.as_ref().unwrap_or(&self.first));
        let may_have_expired = |failure: &Failure| {
            matches!(failure.status(), Some(400 | 401 | 403 | 410))
                && (link.is_trusted.load(Relaxed) || link.made.elapsed() > FRESH)
        };
        match self.get_at(&link, &range, pinned.is_none()).await {
            Err(failure) if may_have_expired(&failure) => {
                self.get_at(&*self.renew(&link).await?, &range, pinned.is_none()).await
            }
            reply => reply,
        }
    }

    fn identity(&self) -> String {
        self.hub.file_identity(&self.path)
    }

    fn content_hash(&self) -> Option<&str> {
        self.hash.as_deref()
    }
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && is_hex(text)
}

fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Reads `Link: <URL>; rel="next"`.
fn next_page(headers: &HeaderMap) -> Option<&str> {
    let mut links =
        header(headers, header::LINK)?.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, parameters)| parameters.contains(r#"rel="next""#)).map(|(url, _)| url)
}

/// A path from a variable, in which `huggingface_hub` expands a leading `~`.
fn path_in(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    let expanded =
        path.strip_prefix("~").ok().zip(env::home_dir()).map(|(rest, home)| home.join(rest));
    Some(expanded.unwrap_or(path))
}

fn home() -> Option<PathBuf> {
    let caches = || path_in("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path_in("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

fn usual_token() -> Option<String> {
    let file = || path_in("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")));
    let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN"));
    token.or_else(|| fs::read_to_string(file()?).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn revisions_may_have_slashes() {
        for (text, kind, revision, path) in [
            ("a/b", "models", "main", ""),
            ("a/b/c@d/e", "models", "main", "c@d/e"),
            ("datasets/a/b@v1/c", "datasets", "v1", "c"),
            ("a/b@refs/pr/7/c/d", "models", "refs/pr/7", "c/d"),
            ("a/b@refs/convert/parquet", "models", "refs/convert/parquet", ""),
            ("a/b@fix%2Ftypo/c", "models", "fix/typo", "c"),
        ] {
            let (repo, found) = Repo::parse(text).unwrap();
            assert_eq!((repo.kind, repo.revision(), found), (kind, revision, path));
            assert_eq!(join(&repo.url(), path), format!("hf://{text}"));
        }
        for text in ["", "a", "a/", "a/..", "a/b@", "a/b@..%2F..", "me:token@a/b", "buckets/a/b"] {
            assert!(Repo::parse(text).is_err(), "{text}");
        }
    }
}
