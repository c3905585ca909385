//! The settings of a [`Remote`](crate::Remote), and the variables that give their defaults.

use std::env;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use tensorfile::{Error, ErrorKind, Result};

use crate::cloud::Provider;

use crate::cache;

pub(crate) type Progress = Arc<dyn Fn(u64, u64) -> ControlFlow<()> + Send + Sync>;

/// It holds secrets, so it has no `Debug`.
#[derive(Clone)]
pub(crate) struct Options {
    pub connections: usize,
    pub timeout: Duration,
    pub retries: u32,
    pub instance_credentials: bool,
    pub offline: bool,
    pub cache: cache::Setting,
    pub cache_limit: u64,
    /// The options that only some schemes have, with their keys in lower case.
    pub pairs: Vec<(String, String)>,
    pub progress: Option<Progress>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            connections: 32,
            timeout: Duration::from_secs(20),
            retries: 6,
            instance_credentials: false,
            offline: false,
            cache: cache::Setting::Default,
            cache_limit: cache::DEFAULT_LIMIT,
            pairs: Vec::new(),
            progress: None,
        }
    }
}

impl Options {
    /// The defaults, as changed by the `TENSORFILE_*` variables.
    pub fn from_env() -> Result<Self> {
        let mut options = Self::default();
        for key in [
            "connections",
            "timeout",
            "retries",
            "instance_credentials",
            "offline",
            "cache",
            "cache_limit",
        ] {
            let name = format!("TENSORFILE_{}", key.to_uppercase());
            if let Some(value) = variable(&name) {
                options.set_as(&name, key, &value)?;
            }
        }
        Ok(options)
    }

    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        self.set_as(&format!("the option {key}"), &key.to_lowercase(), value)
    }

    fn set_as(&mut self, name: &str, key: &str, value: &str) -> Result<()> {
        let wrong = |wanted: &str| {
            Error::new(ErrorKind::InvalidInput, format!("{name} must be {wanted}, not {value:?}"))
        };
        let flag = || parse_flag(value).ok_or_else(|| wrong("true or false"));
        match key {
            "connections" => {
                let count = value.parse().ok().filter(|count| (1..=1024).contains(count));
                self.connections = count.ok_or_else(|| wrong("a number from 1 to 1024"))?;
            }
            "timeout" | "read_timeout" => {
                let timeout = parse_duration(value).filter(|timeout| !timeout.is_zero());
                self.timeout = timeout.ok_or_else(|| wrong("a positive number of seconds"))?;
            }
            "retries" => self.retries = value.parse().map_err(|_| wrong("a whole number"))?,
            "instance_credentials" => self.instance_credentials = flag()?,
            "offline" => self.offline = flag()?,
            "cache" => self.cache = cache::Setting::parse(value),
            "cache_limit" => {
                let limit = parse_size::parse_size(value);
                self.cache_limit = limit.map_err(|_| wrong("a size such as 50GB"))?;
            }
            _ if is_known(key) => self.pairs.push((key.to_owned(), value.to_owned())),
            _ => {
                return Err(Error::new(
                    ErrorKind::InvalidInput,
                    format!("there is no option {key:?}"),
                ));
            }
        }
        Ok(())
    }

    /// The last value that was given for one of those.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.pairs.iter().rfind(|(other, _)| other == key).map(|(_, value)| &**value)
    }
}

/// Whether any scheme has the key, so that one set of options can serve several URLs.
fn is_known(key: &str) -> bool {
    matches!(key, "hf_endpoint" | "hf_token" | "profile")
        || Provider::ALL.iter().any(|provider| provider.full_key(key).is_some())
}

/// An environment variable. An empty one counts as unset.
pub(crate) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

pub(crate) fn parse_flag(text: &str) -> Option<bool> {
    match &*text.to_lowercase() {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// Takes seconds, or a number with a unit as `object_store` does.
fn parse_duration(text: &str) -> Option<Duration> {
    match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    }
}
