//! Which text is a URL, and how one is opened. The Python package follows the same rules.

use std::ffi::OsStr;
use std::fmt;
use std::ops::ControlFlow;
use std::path::Path;

use tensorfile::{Error, ErrorKind, Result, Source};

/// A build that reads no URLs knows them too, so that it can say so.
const SCHEMES: [&str; 6] = ["http", "https", "s3", "gs", "az", "hf"];

/// A URL that a user gave, with the options for it. It prints with no secret.
#[derive(Clone)]
pub struct Url {
    text: String,
    options: Vec<(String, String)>,
}

impl Url {
    /// `None` unless `text` starts with a known scheme and `://`, and no local path has that name.
    pub fn parse(text: impl AsRef<OsStr>) -> Option<Self> {
        let text = text.as_ref().to_str()?;
        let (scheme, _) = text.split_once("://")?;
        let is_known = SCHEMES.iter().any(|known| known.eq_ignore_ascii_case(scheme));
        (is_known && Path::new(text).symlink_metadata().is_err())
            .then(|| Self { text: text.to_owned(), options: Vec::new() })
    }

    /// Fails if `path`, which is to be written, is a URL. It is a local path if its folder exists.
    pub fn refuse_writing(path: &Path) -> Result<()> {
        let Some(url) = Self::parse(path) else { return Ok(()) };
        if path.parent().is_some_and(Path::is_dir) {
            return Ok(());
        }
        let message =
            format!("{url}: a URL can only be read; write to a local path, and upload that");
        Err(Error::new(ErrorKind::ReadOnly, message))
    }

    /// Adds options, as keys and values that `tensorfile-remote` knows.
    #[must_use]
    pub fn with_options(mut self, options: impl IntoIterator<Item = (String, String)>) -> Self {
        self.options.extend(options);
        self
    }

    /// What to open. While a thread waits for the network, it calls `progress` with the bytes
    /// fetched and the bytes wanted so far, and stops waiting if that breaks.
    #[cfg(feature = "remote")]
    pub fn source(
        &self,
        progress: impl Fn(u64, u64) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Result<Source<'static>> {
        let remote = tensorfile_remote::Remote::new(&self.text)?;
        remote.options(self.options.iter().cloned())?.progress(progress).source()
    }

    /// Fails, since this build reads no URLs.
    #[cfg(not(feature = "remote"))]
    pub fn source(
        &self,
        _progress: impl Fn(u64, u64) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Result<Source<'static>> {
        let message = format!("{self}: this build reads no URLs; it lacks the feature `remote`");
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

/// Leaves out the user, the password and the query.
impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, rest) = self.text.split_once("://").unwrap_or_default();
        let is_web = scheme.to_ascii_lowercase().starts_with("http");
        let authority = rest.split(['/', '?']).next().unwrap_or_default();
        let host_and_port = authority.rsplit(']').next().unwrap_or_default();
        let is_port = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
        let end_of_user = match host_and_port.rsplit_once(':') {
            // What follows it there is the Hub's revision, or Azure's account.
            None if !is_web => None,
            // A password may have a slash that nobody escaped.
            Some((_, after)) if !is_port(after) && !authority.contains('@') => rest.rfind('@'),
            _ => authority.rfind('@'),
        };
        let rest = &rest[end_of_user.map_or(0, |at| at + 1)..];
        // The name of an object may have a question mark.
        let signed = rest.split_once('?').filter(|(_, query)| is_web || query.contains('='));
        write!(f, "{scheme}://{}", signed.map_or(rest, |(before, _)| before))
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Url({self})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_schemes_are_urls() {
        assert!(Url::parse("S3://bucket/key").is_some());
        for path in ["ftp://host/a", "s3:/bucket/key", "./s3://bucket", "http", "C://a"] {
            assert!(Url::parse(path).is_none(), "{path}");
        }
    }

    #[test]
    #[cfg(feature = "remote")]
    fn every_scheme_can_be_read() {
        assert!(SCHEMES.iter().all(|scheme| tensorfile_remote::is_url(&format!("{scheme}://a"))));
    }

    #[test]
    fn a_url_prints_with_no_secret() {
        for (text, shown) in [
            ("https://me:pw@host:1/a@b?sig=1@2", "https://host:1/a@b"),
            ("http://token@[::1]:80/a", "http://[::1]:80/a"),
            ("http://[::1]/a@b", "http://[::1]/a@b"),
            ("s3://key:se/cret@bucket/a", "s3://bucket/a"),
            ("az://files@account/a?sig=1", "az://files@account/a"),
            ("s3://bucket/why?.npy", "s3://bucket/why?.npy"),
            ("hf://gpt2@main/model.safetensors", "hf://gpt2@main/model.safetensors"),
        ] {
            assert_eq!(Url::parse(text).unwrap().to_string(), shown);
        }
    }
}
