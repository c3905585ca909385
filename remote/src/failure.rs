//! Why a request failed, and whether to try it again.
//!
//! The errors of other crates may hold URLs and headers, so only their redacted text is kept.

use std::time::Duration;
use std::{fmt, io, iter};

use http::StatusCode;
use tensorfile::{Error, ErrorKind, Result};

use crate::options::Options;

/// The most time that one request waits because the server asked it to.
const LONGEST_WAIT: Duration = Duration::from_secs(120);

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// The server replied with this status.
    Status(StatusCode),
    /// No connection could be made.
    Unreachable,
    /// No request was sent, because the user asked to stay offline.
    Offline,
    /// The connection broke.
    Broken,
    /// The server sent nothing for the length of the timeout.
    Stalled,
    /// Something that another attempt would not change.
    Final(ErrorKind),
}

/// The failure of one attempt. Its message holds no secret.
#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub cause: Cause,
    pub message: String,
    /// How long the server asked us to wait.
    pub retry_after: Option<Duration>,
    /// The region that S3 says the bucket is in.
    pub region: Option<String>,
    /// The server is away, and another program's copy of the folder lacks the file. Unless our cache
    /// has it, it counts as absent, so that the search for a model goes on to other names.
    pub seems_absent: bool,
}

impl Failure {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self {
            cause,
            message: message.into(),
            retry_after: None,
            region: None,
            seems_absent: false,
        }
    }

    pub fn of_kind(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::new(Cause::Final(kind), message)
    }

    pub fn offline() -> Self {
        Self::new(Cause::Offline, "it is not on this machine, and offline mode forbids requests")
    }

    /// A reply that breaks the protocol.
    pub fn bad_reply(what: impl fmt::Display) -> Self {
        Self::of_kind(ErrorKind::Io, format!("the server's reply is wrong: {what}"))
    }

    pub fn changed(how: impl fmt::Display) -> Self {
        let message = format!("the file changed on the server after it was opened: {how}");
        Self::of_kind(ErrorKind::Conflict, message)
    }

    /// Takes the text of another crate's error, with its causes.
    pub fn from_chain(cause: Cause, error: &(dyn std::error::Error + 'static)) -> Self {
        let mut message = String::new();
        for text in chain(error).map(ToString::to_string) {
            if !message.contains(&text) {
                message += if message.is_empty() { "" } else { ": " };
                message += &text;
            }
        }
        Self::new(cause, redact_urls(&message))
    }

    pub fn status(&self) -> Option<u16> {
        match self.cause {
            Cause::Status(status) => Some(status.as_u16()),
            _ => None,
        }
    }

    pub fn is_refusal(&self) -> bool {
        matches!(self.status(), Some(401 | 403))
    }

    pub fn is_not_found(&self) -> bool {
        matches!(self.status(), Some(404 | 410))
            || self.cause == Cause::Final(ErrorKind::FileNotFound)
    }

    /// Whether the server could not be asked, so that a copy on this machine should serve.
    pub fn is_unreachable(&self) -> bool {
        matches!(self.cause, Cause::Unreachable | Cause::Offline | Cause::Stalled)
    }

    /// Adds what the user can do about it.
    pub fn advising(mut self, advice: &str) -> Self {
        self.message = format!("{}; {advice}", self.message.trim_end_matches('.'));
        self
    }

    /// Makes `error` `FileNotFound` if its file [seems absent](Self::seems_absent).
    pub fn into_not_found(error: Error) -> Error {
        match Self::behind(&error).filter(|failure| failure.seems_absent) {
            Some(failure) => Error::new(ErrorKind::FileNotFound, &failure.message),
            None => error,
        }
    }

    /// The failure that `error` was made from, if it is of kind `Io`.
    pub fn behind(error: &Error) -> Option<&Self> {
        error.io_error()?.get_ref()?.downcast_ref()
    }

    pub fn is_unsupported(&self) -> bool {
        self.cause == Cause::Final(ErrorKind::Unsupported)
    }

    pub fn is_transient(&self) -> bool {
        matches!(self.cause, Cause::Unreachable | Cause::Broken | Cause::Stalled)
            || matches!(self.status(), Some(408 | 429 | 500 | 502..=504 | 506..))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let kind = match failure.cause {
            _ if failure.is_not_found() => {
                return Self::new(ErrorKind::FileNotFound, failure.message);
            }
            _ if failure.is_refusal() => io::ErrorKind::PermissionDenied,
            Cause::Final(ErrorKind::Io) | Cause::Status(_) => io::ErrorKind::Other,
            Cause::Final(kind) => return Self::new(kind, failure.message),
            Cause::Unreachable | Cause::Offline => io::ErrorKind::NotConnected,
            Cause::Broken => io::ErrorKind::ConnectionAborted,
            Cause::Stalled => io::ErrorKind::TimedOut,
        };
        io::Error::new(kind, failure).into()
    }
}

/// An error and its causes.
pub(crate) fn chain<'e>(
    error: &'e (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'e (dyn std::error::Error + 'static)> {
    iter::successors(Some(error), |error| error.source())
}

/// Removes the user, the password and the query from whatever looks like a URL in `text`.
pub(crate) fn redact_urls(text: &str) -> String {
    let redact = |word: &str| {
        let end = &word[word.trim_end().len()..];
        let word = word.trim_end();
        let word = match word.split_once('?') {
            Some((before, query)) if before.contains('/') || query.contains('=') => before,
            _ => word,
        };
        let Some((scheme, rest)) = word.split_once("://") else { return format!("{word}{end}") };
        let authority = rest.split('/').next().unwrap_or(rest);
        format!("{scheme}://{}{end}", &rest[authority.rfind('@').map_or(0, |at| at + 1)..])
    };
    text.split_inclusive(char::is_whitespace).map(redact).collect()
}

/// The attempts at one request.
pub(crate) struct Retry {
    limit: u32,
    timeout: Duration,
    failures: u32,
    has_stalled: bool,
    has_fallback: bool,
    waited: Duration,
}

impl Retry {
    pub fn new(options: &Options) -> Self {
        let (limit, timeout) = (options.retries, options.timeout);
        let (has_stalled, has_fallback) = (false, false);
        Self { limit, timeout, failures: 0, has_stalled, has_fallback, waited: Duration::ZERO }
    }

    /// With a local copy to fall back on, a server that cannot be reached gets one more attempt.
    pub fn with_fallback(self, has_fallback: bool) -> Self {
        Self { has_fallback, ..self }
    }

    /// Repeats `attempt` until it succeeds, or there is no point in going on.
    pub async fn run<T, F>(mut self, mut attempt: impl FnMut() -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(failure) => self.back_off(failure).await?,
            }
        }
    }

    /// Forgets the failures so far, because the transfer is getting somewhere.
    pub fn reset(&mut self) {
        self.failures = 0;
    }

    /// Sleeps until the next attempt is due, or gives the failure back if there is to be none.
    pub async fn back_off(&mut self, mut failure: Failure) -> Result<(), Failure> {
        if !failure.is_transient() {
            return Err(failure);
        }
        self.failures += 1;
        // Each stall costs a whole timeout, so only one is forgiven.
        let stalled_again =
            failure.cause == Cause::Stalled && std::mem::replace(&mut self.has_stalled, true);
        let falls_back =
            self.has_fallback && failure.cause == Cause::Unreachable && self.failures > 1;
        if self.failures > self.limit || stalled_again || falls_back {
            if self.failures > 1 {
                failure.message += &format!(" (tried {} times)", self.failures);
            }
            return Err(failure);
        }
        let asked = failure.retry_after.unwrap_or_default();
        self.waited = self.waited.saturating_add(asked);
        if self.waited > LONGEST_WAIT.max(self.timeout) {
            return Err(failure.advising(&format!("it asks for a wait of {} s", asked.as_secs())));
        }
        let backoff = (FIRST_BACKOFF * (1 << (self.failures - 1).min(10))).min(LONGEST_BACKOFF);
        // The jitter keeps connections that failed together from coming back together.
        let pause = asked + backoff.mul_f64(0.5 + fastrand::f64() / 2.0);
        log::info!("{failure}; trying again in {pause:.1?}");
        tokio::time::sleep(pause).await;
        Ok(())
    }
}

/// Fails if `step`, such as getting a reply's headers or its next bytes, takes `timeout`.
pub(crate) async fn unless_stalled<T>(
    timeout: Duration,
    step: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    tokio::time::timeout(timeout, step).await.unwrap_or_else(|_| {
        let message = format!("timed out: the server sent nothing for {timeout:?}");
        Err(Failure::new(Cause::Stalled, message))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_lose_their_secrets() {
        let text = "GET https://me:pw@host:1/a@b?sig=s3cret failed\nfor /a?x=1, why? unknown";
        assert_eq!(redact_urls(text), "GET https://host:1/a@b failed\nfor /a why? unknown");
    }
}
