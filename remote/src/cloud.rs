//! `s3://`, `gs://` and `az://`: where their settings come from, and whether requests are signed.

use std::collections::HashMap;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::{env, fs};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::{CredentialProvider, ObjectStore, RetryConfig};
use tensorfile::ErrorKind;

use crate::client::{Client, Connector};
use crate::failure::{Cause, Failure, redact_urls};
use crate::options::{Options, parse_flag, variable};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Provider {
    S3,
    Gcs,
    Azure,
}

/// What differs between providers. Keys are `object_store`'s full ones.
struct Rules {
    scheme: &'static str,
    /// How the variables that are named after keys begin.
    variables: &'static str,
    /// The provider's own names for some of those variables.
    aliases: &'static [(&'static str, &'static str)],
    /// Keys that go together, so that a source which has one overrides them all.
    groups: &'static [&'static [&'static str]],
    /// Each set of keys that gives credentials with no metadata service.
    credentials: &'static [&'static [&'static str]],
    /// Keys that say which server has the bucket.
    server: &'static [&'static str],
    advice: &'static str,
}

const S3: Rules = Rules {
    scheme: "s3",
    variables: "AWS_",
    aliases: &[("AWS_EC2_METADATA_SERVICE_ENDPOINT", "aws_metadata_endpoint")],
    groups: &[
        &[
            "aws_access_key_id",
            "aws_secret_access_key",
            "aws_session_token",
            "aws_web_identity_token_file",
        ],
        &["aws_endpoint_url_s3", "aws_endpoint"],
        &["aws_region", "aws_default_region"],
    ],
    credentials: &[
        &["aws_access_key_id"],
        &["aws_secret_access_key"],
        &["aws_web_identity_token_file", "aws_role_arn"],
    ],
    server: &["aws_endpoint_url_s3", "aws_endpoint"],
    advice: "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
};

const GCS: Rules = Rules {
    scheme: "gs",
    variables: "GOOGLE_",
    aliases: &[("STORAGE_EMULATOR_HOST", "google_base_url")],
    groups: &[&[
        "google_service_account",
        "google_service_account_key",
        "google_application_credentials",
        "google_bearer_token",
    ]],
    credentials: &[
        &["google_service_account"],
        &["google_service_account_key"],
        &["google_application_credentials"],
        &["google_bearer_token"],
    ],
    server: &["google_base_url"],
    advice: "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
};

const AZURE: Rules = Rules {
    scheme: "az",
    variables: "AZURE_",
    aliases: &[
        ("AZURE_STORAGE_ACCOUNT", "account_name"),
        ("AZURE_STORAGE_KEY", "account_key"),
        ("IDENTITY_ENDPOINT", "msi_endpoint"),
    ],
    groups: &[&[
        "azure_storage_account_key",
        "azure_storage_sas_key",
        "azure_storage_token",
        "azure_storage_client_secret",
        "azure_federated_token_file",
    ]],
    credentials: &[
        &["azure_storage_account_key"],
        &["azure_storage_sas_key"],
        &["azure_storage_token"],
        &["azure_storage_client_id", "azure_storage_tenant_id", "azure_storage_client_secret"],
        &["azure_storage_client_id", "azure_storage_tenant_id", "azure_federated_token_file"],
    ],
    server: &["azure_storage_endpoint", "azure_storage_account_name"],
    advice: "set AZURE_STORAGE_ACCOUNT_KEY, AZURE_STORAGE_SAS_TOKEN or AZURE_STORAGE_CONNECTION_STRING",
};

type Pairs = Vec<(String, String)>;

impl Provider {
    pub const ALL: [Self; 3] = [Self::S3, Self::Gcs, Self::Azure];

    pub fn scheme(self) -> &'static str {
        self.rules().scheme
    }

    fn rules(self) -> &'static Rules {
        match self {
            Self::S3 => &S3,
            Self::Gcs => &GCS,
            Self::Azure => &AZURE,
        }
    }

    /// `object_store`'s full name for a key, if it has one for this provider.
    pub fn full_key(self, key: &str) -> Option<String> {
        fn of<K: FromStr + AsRef<str>>(key: &str) -> Option<String> {
            Some(key.parse::<K>().ok()?.as_ref().to_owned())
        }
        match self {
            Self::S3 => of::<AmazonS3ConfigKey>(key),
            Self::Gcs => of::<GoogleConfigKey>(key),
            Self::Azure => of::<AzureConfigKey>(key),
        }
    }

    fn variables(self) -> Pairs {
        let Rules { variables, aliases, .. } = self.rules();
        let aliased =
            aliases.iter().filter_map(|&(name, key)| Some((key.to_owned(), variable(name)?)));
        let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let named = names.filter(|name| name.starts_with(variables));
        aliased
            .chain(named.filter_map(|name| Some((name.to_lowercase(), variable(&name)?))))
            .collect()
    }
}

/// A bucket, and all that is needed to make a store for it.
pub(crate) struct Cloud {
    provider: Provider,
    bucket: String,
    settings: HashMap<String, String>,
    is_signed: bool,
    client: Arc<Client>,
}

/// A store, with a way to get its credentials apart from any request for a file.
pub(crate) struct Connected {
    pub store: Arc<dyn ObjectStore>,
    pub sign_in: Option<SignIn>,
}

type SignIn = Box<dyn Fn() -> BoxFuture<'static, object_store::Result<()>> + Send + Sync>;

impl Cloud {
    /// Options override variables, which override the provider's files.
    pub fn new(provider: Provider, bucket: String, options: &Options) -> Result<Self, Failure> {
        let (rules, mut settings) = (provider.rules(), HashMap::new());
        // Only an endpoint that the user spelled with http:// uses it.
        settings.insert("allow_http".to_owned(), "true".to_owned());
        let (defaults, chosen) = match provider {
            Provider::S3 => match options.get("profile") {
                Some(name) => (Vec::new(), aws_profile(Some(name))?),
                None => (aws_profile(variable("AWS_PROFILE").as_deref())?, Vec::new()),
            },
            Provider::Gcs => (gcloud_login(), Vec::new()),
            Provider::Azure => (azure_connection_string(), Vec::new()),
        };
        for source in [defaults, provider.variables(), chosen, options.pairs.clone()] {
            let source = source
                .into_iter()
                .filter_map(|(key, value)| Some((provider.full_key(&key)?, value)));
            let source: HashMap<_, _> = source.collect();
            for group in rules
                .groups
                .iter()
                .filter(|group| group.iter().any(|&key| source.contains_key(key)))
            {
                settings.retain(|key, _| !group.contains(&&**key));
            }
            settings.extend(source);
        }
        let is_set = |key: &str| {
            let value = provider.full_key(key).and_then(|key| settings.get(&key));
            value.and_then(|value| parse_flag(value)) == Some(true)
        };
        let has_credentials =
            rules.credentials.iter().any(|set| set.iter().all(|&key| settings.contains_key(key)))
                || is_set("use_azure_cli")
                || is_set("use_emulator");
        // With no credentials object_store would ask the metadata service, unless it does not sign.
        let is_signed =
            (has_credentials || options.instance_credentials) && !is_set("skip_signature");
        if !options.instance_credentials {
            settings.retain(|_, value| value != "managed_identity");
        }
        settings
            .extend(provider.full_key("skip_signature").map(|key| (key, (!is_signed).to_string())));
        let cloud = Self { provider, bucket, settings, is_signed, client: Client::new(options) };
        cloud.check().map(|()| cloud)
    }

    /// `object_store` panics on a setting that does not fit in a URL or a header.
    fn check(&self) -> Result<(), Failure> {
        for (key, value) in &self.settings {
            let is_url = |url: &str| {
                url.parse::<http::Uri>().is_ok()
                    && url::Url::parse(url)
                        .is_ok_and(|url| matches!(url.scheme(), "http" | "https"))
            };
            let wanted = match &**key {
                "google_service_account_key" | "proxy_ca_certificate" => continue,
                key if key.contains("region") && !is_region(value) => "a region's name",
                key if key.ends_with("account_name") && !is_region(value) => "an account's name",
                key if is_endpoint(key) && !is_url(value) => {
                    "a URL that starts with http:// or https://"
                }
                _ if value.contains(char::is_control) => "one line of text",
                _ => continue,
            };
            return Err(Failure::of_kind(
                ErrorKind::InvalidInput,
                format!("{key} must be {wanted}"),
            ));
        }
        Ok(())
    }

    pub fn url(&self) -> String {
        format!("{}://{}", self.provider.scheme(), self.bucket)
    }

    /// The server that has the bucket, if it is not the provider's usual one.
    pub fn server(&self) -> Option<String> {
        self.provider
            .rules()
            .server
            .iter()
            .find_map(|&key| self.settings.get(key))
            .map(|it| redact_urls(it))
    }

    /// Makes a store, with no request. `region` is where S3 said that the bucket is.
    pub fn connect(&self, region: Option<&str>) -> Result<Connected, Failure> {
        // Retries are ours, so that they are counted once and heed Retry-After.
        let once = RetryConfig { max_retries: 0, ..RetryConfig::default() };
        let connector = Connector::new(&self.client);
        let invalid = |error: object_store::Error| {
            let mut failure = Failure::from_chain(Cause::Final(ErrorKind::InvalidInput), &error);
            let secrets =
                self.provider.rules().groups[0].iter().filter_map(|&key| self.settings.get(key));
            for secret in secrets.filter(|secret| !secret.is_empty() && !secret.ends_with(".json"))
            {
                failure.message = failure.message.replace(secret, "***");
            }
            failure
        };
        macro_rules! build {
            ($builder:ty, $finish:expr) => {{
                let builder = <$builder>::new().with_retry(once).with_http_connector(connector);
                let settings = self
                    .settings
                    .iter()
                    .filter_map(|(key, value)| Some((key.parse().ok()?, value)));
                let builder =
                    settings.fold(builder, |builder, (key, value)| builder.with_config(key, value));
                let finish: &dyn Fn($builder) -> $builder = &$finish;
                let store = finish(builder).build().map_err(invalid)?;
                let sign_in = self.is_signed.then(|| sign_in(Arc::clone(store.credentials())));
                Connected { store: Arc::new(store), sign_in }
            }};
        }
        Ok(match self.provider {
            Provider::S3 => build!(AmazonS3Builder, |builder| {
                region
                    .into_iter()
                    .fold(builder, AmazonS3Builder::with_region)
                    .with_bucket_name(&self.bucket)
            }),
            Provider::Gcs => {
                build!(GoogleCloudStorageBuilder, |builder| builder.with_bucket_name(&self.bucket))
            }
            Provider::Azure => {
                build!(MicrosoftAzureBuilder, |builder| builder.with_url(self.url()))
            }
        })
    }

    pub fn explain(&self, failure: Failure) -> Failure {
        if self.is_signed || !failure.is_refusal() {
            return failure;
        }
        failure.advising(&format!(
            "no credentials were sent: {}, or give them as options; to use this machine's own role, \
             set TENSORFILE_INSTANCE_CREDENTIALS=1",
            self.provider.rules().advice
        ))
    }
}

fn sign_in<C: Send + Sync + 'static>(
    provider: Arc<dyn CredentialProvider<Credential = C>>,
) -> SignIn {
    Box::new(move || {
        let provider = Arc::clone(&provider);
        async move { provider.get_credential().await.map(drop) }.boxed()
    })
}

fn is_endpoint(key: &str) -> bool {
    (key.contains("endpoint") && !key.contains("use_")) || key.ends_with("base_url")
}

pub(crate) fn is_region(text: &str) -> bool {
    !text.is_empty()
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// The keys, region and endpoint of a profile in `~/.aws`. One that is named must exist.
fn aws_profile(name: Option<&str>) -> Result<Pairs, Failure> {
    const KEYS: [&str; 5] = [
        "aws_access_key_id",
        "aws_secret_access_key",
        "aws_session_token",
        "region",
        "endpoint_url",
    ];
    let (wanted, mut pairs, mut exists) = (name.unwrap_or("default"), Vec::new(), false);
    for (name, file) in
        [("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")]
    {
        let path = variable(name)
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".aws").join(file)));
        let (text, mut is_inside) = (path.and_then(|path| fs::read_to_string(path).ok()), false);
        for line in text.iter().flat_map(|text| text.lines()) {
            if let Some((section, _)) =
                line.trim().strip_prefix('[').and_then(|line| line.split_once(']'))
            {
                is_inside = section.trim().trim_start_matches("profile ").trim() == wanted;
                exists |= is_inside;
            } else if let Some((key, value)) = line.split_once('=').filter(|_| is_inside)
                && KEYS.contains(&key.trim_end())
            {
                pairs.push((key.trim_end().to_owned(), value.trim().to_owned()));
            }
        }
    }
    if name.is_some() && !exists {
        return Err(Failure::of_kind(
            ErrorKind::InvalidInput,
            format!("there is no AWS profile {wanted:?}"),
        ));
    }
    Ok(pairs)
}

/// The file that `gcloud auth application-default login` writes.
fn gcloud_login() -> Pairs {
    let folder = if cfg!(windows) {
        variable("APPDATA")
    } else {
        variable("HOME").map(|home| home + "/.config")
    };
    let file = folder.map(|folder| folder + "/gcloud/application_default_credentials.json");
    Vec::from_iter(
        file.filter(|file| fs::metadata(file).is_ok())
            .map(|file| ("application_credentials".to_owned(), file)),
    )
}

fn azure_connection_string() -> Pairs {
    let text = variable("AZURE_STORAGE_CONNECTION_STRING").unwrap_or_default();
    let pairs = text.split(';').filter_map(|pair| {
        let (name, value) = pair.split_once('=')?;
        let key = match name.trim() {
            "AccountName" => "account_name",
            "AccountKey" => "account_key",
            "BlobEndpoint" => "endpoint",
            "SharedAccessSignature" => "sas_key",
            _ => return None,
        };
        Some((key.to_owned(), value.trim().to_owned()))
    });
    pairs.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rules_use_full_keys() {
        for provider in Provider::ALL {
            let Rules { groups, credentials, server, aliases, .. } = provider.rules();
            for &key in groups.iter().chain(*credentials).copied().flatten().chain(*server) {
                assert_eq!(provider.full_key(key).as_deref(), Some(key));
            }
            assert!(aliases.iter().all(|(_, key)| provider.full_key(key).is_some()));
        }
    }
}
