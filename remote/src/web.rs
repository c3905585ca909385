//! `http://` and `https://`.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{self, HeaderValue};
use http::{Method, StatusCode};
use percent_encoding::percent_decode_str;
use reqwest::{Request, Response};
use sha2::{Digest, Sha256};
use tensorfile::{ErrorKind, FolderEntry};
use url::Url;

use crate::client::{Client, authorization, body, header, redirect_target, redirected};
use crate::failure::Failure;
use crate::folder::{Backend, Found};
use crate::options::Options;
use crate::origin::{Body, Origin, Reply, Validators};
use crate::runtime::PerProcess;

/// The folder that a URL is in, or that it names if it ends with a slash.
pub(crate) struct Site {
    client: Arc<Client>,
    /// Without its user and password. A signature covers its exact spelling.
    url: Url,
    /// What the folder calls `url`.
    name: String,
    authorization: Option<HeaderValue>,
}

impl Site {
    pub fn new(mut url: Url, options: &Options) -> Result<Self, Failure> {
        let authorization = match options.get("token").or(options.get("bearer_token")) {
            Some(token) => Some(authorization("Bearer", token)?),
            None if url.username().is_empty() && url.password().is_none() => None,
            None => {
                let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
                let pair: Vec<u8> = percent_decode_str(&pair).collect();
                Some(authorization("Basic", &BASE64_STANDARD.encode(pair))?)
            }
        };
        let _always_ok = (url.set_username(""), url.set_password(None));
        let (client, name) = (Client::new(options), last_segment(&url));
        Ok(Self { client, url, name, authorization })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The query goes to every file, since it may be a token for the whole folder.
    fn url_of(&self, name: &str) -> Url {
        let mut url = self.url.clone();
        if name != self.name {
            url.path_segments_mut().expect("HTTP URLs have a path").pop().extend(name.split('/'));
        }
        url
    }

    fn request(&self, url: Url) -> Request {
        let mut request = Request::new(Method::GET, url);
        request
            .headers_mut()
            .extend(self.authorization.clone().map(|it| (header::AUTHORIZATION, it)));
        request
    }

    fn explain(&self, name: &str, failure: Failure) -> Failure {
        // A bucket that may not be listed refuses names that it lacks, and a signed URL opens one
        // file only. Neither should fail a model for a side file that it can do without. A
        // client with no access at all is still refused its weights.
        let is_optional = [".json", ".txt", ".md", ".model", ".jinja", "LICENSE"]
            .iter()
            .any(|end| name.ends_with(end));
        if failure.status() == Some(403) && is_optional && name != self.name {
            return Failure::of_kind(ErrorKind::FileNotFound, failure.message);
        }
        match (failure.is_refusal(), &self.authorization, self.url.query()) {
            (true, None, None) => failure.advising(
                "no credentials were sent: give the option token, or a user and password in the URL",
            ),
            (true, None, Some(_)) => failure.advising("if the URL is signed, it may have expired"),
            _ => failure,
        }
    }
}

/// The file's name. It stays encoded if it would otherwise not be one name.
fn last_segment(url: &Url) -> String {
    let raw = url.path().rsplit('/').next().unwrap_or_default();
    let is_one_name =
        |name: &str| !name.contains(|c: char| matches!(c, '/' | '\\') || c.is_control());
    let decoded = percent_decode_str(raw).decode_utf8().ok().filter(|name| is_one_name(name));
    decoded.as_deref().unwrap_or(raw).to_owned()
}

/// The URL with no user, password or query.
pub(crate) fn without_secrets(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

/// Whether a query's key belongs to a signature, and so says nothing about which file is meant.
fn is_signing_key(key: &str) -> bool {
    const KEYS: &str = "awsaccesskeyid expires googleaccessid key-pair-id policy signature \
        se sig sip ske skoid sks skt sktid skv sp spr sr srt ss st sv";
    let key = key.to_ascii_lowercase();
    key.starts_with("x-amz-") || key.starts_with("x-goog-") || KEYS.split(' ').any(|it| it == key)
}

#[async_trait]
impl Backend for Site {
    fn location(&self) -> String {
        let url = without_secrets(&self.url);
        url.rsplit_once('/').map_or(&*url, |(folder, _)| folder).to_owned()
    }

    /// The rest of the query may choose the file, and may be secret, so it is hashed.
    fn identity(&self, name: &str) -> String {
        let url = self.url_of(name);
        let pairs = url.query().into_iter().flat_map(|query| query.split('&'));
        let rest: Vec<_> =
            pairs.filter(|pair| !is_signing_key(pair.split('=').next().unwrap_or(pair))).collect();
        if rest.is_empty() {
            return without_secrets(&url);
        }
        format!("{}#{}", without_secrets(&url), hex::encode(&Sha256::digest(rest.join("&"))[..16]))
    }

    async fn find(self: Arc<Self>, name: &str) -> Result<Found, Failure> {
        let file = WebFile { site: self, name: name.to_owned(), target: PerProcess::new() };
        Ok(Found::Remote(Box::new(file)))
    }

    async fn list(&self, _name: &str) -> Result<Option<Vec<FolderEntry>>, Failure> {
        Ok(None)
    }
}

struct WebFile {
    site: Arc<Site>,
    name: String,
    /// Where the URL last redirected to. Going there directly saves a request for each range.
    target: PerProcess<Mutex<Option<Url>>>,
}

impl WebFile {
    async fn send(&self, request: impl Fn() -> Request) -> Result<Response, Failure> {
        let client = &self.site.client;
        let target = || self.target.get().lock().unwrap_or_else(PoisonError::into_inner);
        let known = target().clone();
        if let Some(known) = known {
            match client.fetch(redirected(request(), known)).await {
                // It may have been signed, and have expired.
                Err(failure) if matches!(failure.status(), Some(400..=404 | 410)) => {
                    *target() = None
                }
                outcome => return outcome,
            }
        }
        let adds_slash =
            |reply: &Response, to: &Url| to.path().strip_suffix('/') == Some(reply.url().path());
        let (response, secrets) =
            client.follow(request(), |reply, to| !adds_slash(reply, to)).await?;
        if redirect_target(&response)?.is_some() {
            return Err(Failure::of_kind(ErrorKind::FileNotFound, "it is a folder"));
        }
        let response = client.check(response, &secrets).await?;
        if response.url() != request().url() {
            *target() = Some(response.url().clone());
        }
        Ok(response)
    }
}

#[async_trait]
impl Origin for WebFile {
    async fn get(&self, range: Range<u64>, pinned: Option<&Validators>) -> Result<Reply, Failure> {
        let request = || ranged(self.site.request(self.site.url_of(&self.name)), &range, pinned);
        let reply = reply(self.send(request).await, pinned.is_none());
        reply.map_err(|failure| self.site.explain(&self.name, failure))
    }

    fn identity(&self) -> String {
        self.site.identity(&self.name)
    }
}

pub(crate) fn ranged(
    mut request: Request,
    range: &Range<u64>,
    pinned: Option<&Validators>,
) -> Request {
    let bytes = format!("bytes={}-{}", range.start, range.end - 1);
    let values =
        [(header::RANGE, Some(&*bytes)), (header::IF_MATCH, pinned.and_then(Validators::if_match))];
    let headers = values
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?.parse::<HeaderValue>().ok()?)));
    request.headers_mut().extend(headers);
    request
}

/// Reads the answer to a request for a range.
pub(crate) fn reply(answer: Result<Response, Failure>, is_first: bool) -> Result<Reply, Failure> {
    let response = match answer {
        // Only an empty file has no first byte.
        Err(failure) if is_first && failure.status() == Some(416) => {
            let (validators, body) = (Validators::default(), Body::empty());
            return Ok(Reply { range: None, len: Some(0), validators, body });
        }
        answer => answer?,
    };
    let text = |name| header(response.headers(), name).map(str::to_owned);
    let etag = text(header::ETAG);
    // Mirrors of one file agree on its ETag more often than on its date.
    let validators =
        Validators { modified: text(header::LAST_MODIFIED).filter(|_| etag.is_none()), etag };
    let (range, len) = match response.status() {
        StatusCode::OK => (None, response.content_length()),
        StatusCode::PARTIAL_CONTENT => {
            let parsed = text(header::CONTENT_RANGE).as_deref().and_then(content_range);
            let (range, len) =
                parsed.ok_or_else(|| Failure::bad_reply("it has no valid Content-Range"))?;
            if response.content_length().is_some_and(|sent| sent != range.end - range.start) {
                return Err(Failure::bad_reply(
                    "its Content-Length does not match its Content-Range",
                ));
            }
            (Some(range), len)
        }
        status => return Err(Failure::bad_reply(format_args!("its status is {status}"))),
    };
    Ok(Reply { range, len, validators, body: body(response) })
}

/// Parses `bytes 0-9/100`, or `bytes 0-9/*`.
fn content_range(text: &str) -> Option<(Range<u64>, Option<u64>)> {
    let (range, len) = text.trim().strip_prefix("bytes")?.trim_start().split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let range = first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?;
    let len = if len == "*" { None } else { Some(len.parse().ok()?) };
    (!range.is_empty()).then_some((range, len))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn site(url: &str) -> Site {
        Site::new(url.parse().unwrap(), &Options::default()).unwrap()
    }

    #[test]
    fn siblings_are_encoded_and_keep_the_query() {
        let site = site("http://me:pw@host/a/b%20c%2b.json?sig=1");
        assert_eq!((&*site.location(), site.name()), ("http://host/a", "b c+.json"));
        assert_eq!(site.url_of("b c+.json").as_str(), "http://host/a/b%20c%2b.json?sig=1");
        assert_eq!(site.url_of("d/5%?#").as_str(), "http://host/a/d/5%25%3F%23?sig=1");
    }

    #[test]
    fn a_new_signature_names_the_same_file_and_another_query_does_not() {
        let identity = |query| site(&format!("http://host/a?{query}")).identity("a");
        assert_eq!(identity("X-Amz-Signature=1&Expires=2"), "http://host/a");
        assert_eq!(identity("id=first&sig=1"), identity("id=first&sig=2"));
        assert_ne!(identity("id=first"), identity("id=second"));
        assert!(!identity("id=first").contains("first"));
    }
}
