//! The one HTTP client, which `object_store` uses too. It follows redirects, and turns a bad status
//! into a [`Failure`] with no secret in it.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures_util::TryStreamExt;
use http::header::{self, AsHeaderName, HeaderMap, HeaderValue};
use http::{Method, StatusCode};
use http_body_util::BodyExt;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
    HttpResponseBody, HttpService,
};
use object_store::{ClientConfigKey, ClientOptions};
use percent_encoding::percent_decode_str;
use reqwest::{Request, Response};
use tensorfile::ErrorKind;
use url::{Host, Url};

use crate::failure::{Cause, Failure, redact_urls, unless_stalled};
use crate::options::{Options, parse_flag};
use crate::origin::Body;
use crate::runtime::PerProcess;

const MOST_REDIRECTS: usize = 10;

/// How much of an error's body is read, and how much of that is shown.
const ERROR_BODY_LEN: u64 = 16 << 10;
const EXPLANATION_CHARS: usize = 300;

/// The headers that hold no secret, and so may follow a redirect to another server.
const PUBLIC_HEADERS: [header::HeaderName; 3] =
    [header::RANGE, header::IF_MATCH, header::ACCEPT_ENCODING];

pub(crate) struct Client {
    options: Options,
    /// By whether they use TLS, whose certificates are slow to load, and whether they skip proxies.
    pools: PerProcess<[[LazyPool; 2]; 2]>,
}

type LazyPool = OnceLock<Result<reqwest::Client, Failure>>;

impl Client {
    pub fn new(options: &Options) -> Arc<Self> {
        Arc::new(Self { options: options.clone(), pools: PerProcess::new() })
    }

    pub fn timeout(&self) -> Duration {
        self.options.timeout
    }

    /// Sends a request and follows redirects. Any status but a success is a failure.
    pub async fn fetch(&self, request: Request) -> Result<Response, Failure> {
        let (response, secrets) = self.follow(request, |_, _| true).await?;
        self.check(response, &secrets).await
    }

    /// Sends a request, and follows each redirect that `should_follow` accepts, given the reply and
    /// its target. Returns the last reply, and what must not be repeated from it.
    pub async fn follow(
        &self,
        mut request: Request,
        should_follow: impl Fn(&Response, &Url) -> bool,
    ) -> Result<(Response, Secrets), Failure> {
        let mut secrets = Secrets::default();
        request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        for _ in 0..=MOST_REDIRECTS {
            secrets.add(&request);
            let next = request.try_clone().filter(|request| request.method().is_safe());
            let response = self.send(request).await?;
            let target = redirect_target(&response)?.filter(|url| should_follow(&response, url));
            let Some((next, target)) = next.zip(target) else { return Ok((response, secrets)) };
            request = redirected(next, target);
        }
        Err(Failure::bad_reply(format_args!("it redirects more than {MOST_REDIRECTS} times")))
    }

    async fn send(&self, request: Request) -> Result<Response, Failure> {
        if self.options.offline {
            return Err(Failure::offline());
        }
        let pool = self.pool(request.url())?;
        unless_stalled(self.timeout(), async { Ok(pool.execute(request).await?) }).await
    }

    /// Fails unless the reply is a success, giving the status and the server's explanation.
    pub async fn check(&self, response: Response, secrets: &Secrets) -> Result<Response, Failure> {
        let (status, headers) = (response.status(), response.headers());
        if status.is_success() {
            return Ok(response);
        }
        let mut failure =
            Failure::new(Cause::Status(status), format!("the server replied {status}"));
        failure.retry_after = retry_after(status, headers);
        failure.region = header(headers, "x-amz-bucket-region").map(str::to_owned);
        let stated = header(headers, "x-error-message").map(str::to_owned);
        let text = body(response).take(ERROR_BODY_LEN, self.timeout()).await.unwrap_or_default();
        if let Some(text) = stated.or_else(|| explanation(&String::from_utf8_lossy(&text))) {
            let text = secrets.redact(&text);
            let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
            failure.message += ": ";
            failure.message.extend(words.chars().take(EXPLANATION_CHARS));
        }
        Err(failure)
    }

    fn pool(&self, url: &Url) -> Result<&reqwest::Client, Failure> {
        let (is_tls, is_direct) = (url.scheme() == "https", is_on_this_machine(url));
        let pool = &self.pools.get()[usize::from(is_tls)][usize::from(is_direct)];
        let build = || {
            let built = self.build_pool(is_tls, is_direct);
            built.map_err(|error| Failure::from_chain(Cause::Final(ErrorKind::Io), &error))
        };
        pool.get_or_init(build).as_ref().map_err(Failure::clone)
    }

    fn build_pool(&self, is_tls: bool, is_direct: bool) -> reqwest::Result<reqwest::Client> {
        let option = |key| self.options.get(key);
        let agent = concat!("tensorfile/", env!("CARGO_PKG_VERSION"));
        let trusts_all = option("allow_invalid_certificates").and_then(parse_flag) == Some(true);
        // HTTP/2 would put every request on one connection, and servers limit the rate of each.
        let mut builder = reqwest::Client::builder()
            .http1_only()
            .redirect(reqwest::redirect::Policy::none())
            .user_agent(option("user_agent").unwrap_or(agent))
            .danger_accept_invalid_certs(trusts_all)
            .no_gzip()
            .no_brotli()
            .no_zstd()
            .no_deflate();
        if !is_tls {
            builder = builder.tls_certs_only([]);
        }
        if let Some(proxy) = option("proxy_url") {
            let excluded = option("proxy_excludes").and_then(reqwest::NoProxy::from_string);
            builder = builder.proxy(reqwest::Proxy::all(proxy)?.no_proxy(excluded));
        } else if is_direct {
            builder = builder.no_proxy();
        }
        builder.build()
    }
}

/// A proxy would take these addresses for its own.
fn is_on_this_machine(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback() || address.is_link_local(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        Some(Host::Domain(name)) => matches!(name, "localhost" | "metadata.google.internal"),
        None => false,
    }
}

/// Where a reply redirects to, if it does.
pub(crate) fn redirect_target(response: &Response) -> Result<Option<Url>, Failure> {
    let location = header(response.headers(), header::LOCATION);
    let Some(location) = location.filter(|_| response.status().is_redirection()) else {
        return Ok(None);
    };
    let target = response.url().join(location).ok();
    match target.as_ref().map(|target| (response.url().scheme(), target.scheme())) {
        Some((_, "https") | ("http", "http")) => Ok(target),
        Some(("https", "http")) => Err(Failure::bad_reply("it redirects from HTTPS to plain HTTP")),
        _ => Err(Failure::bad_reply("it redirects to something that is no HTTP URL")),
    }
}

/// Aims a request at `target`. Credentials stay behind unless scheme, host and port are the same.
pub(crate) fn redirected(mut request: Request, target: Url) -> Request {
    if target.origin() != request.url().origin() {
        let public =
            |name: &header::HeaderName| Some((name.clone(), request.headers().get(name)?.clone()));
        *request.headers_mut() = PUBLIC_HEADERS.iter().filter_map(public).collect();
    }
    *request.url_mut() = target;
    request
}

pub(crate) fn header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

pub(crate) fn body(response: Response) -> Body {
    Body(Box::pin(response.bytes_stream().map_err(Failure::from)))
}

/// An `Authorization` header.
pub(crate) fn authorization(scheme: &str, secret: &str) -> Result<HeaderValue, Failure> {
    let mut value = HeaderValue::try_from(format!("{scheme} {}", secret.trim())).map_err(|_| {
        Failure::of_kind(ErrorKind::InvalidInput, "the token has a character that no header may")
    })?;
    value.set_sensitive(true);
    Ok(value)
}

/// Reads `Retry-After`, in seconds or as a date, or the Hub's `RateLimit: "api";r=0;t=55`.
fn retry_after(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let seconds = |text: &str| Duration::try_from_secs_f64(text.trim().parse().ok()?).ok();
    if let Some(text) = header(headers, header::RETRY_AFTER) {
        let date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
        return seconds(text).or_else(date);
    }
    let limit = header(headers, "ratelimit").filter(|_| status == StatusCode::TOO_MANY_REQUESTS)?;
    limit.split([';', ',']).find_map(|part| seconds(part.trim().strip_prefix("t=")?))
}

/// What an error's body says. The rest of a cloud's XML repeats the request, keys and all.
fn explanation(body: &str) -> Option<String> {
    let body = body.trim_start_matches('\u{feff}').trim();
    if !body.starts_with('<') {
        return Some(body.to_owned()).filter(|body| !body.is_empty());
    }
    let element = |name| body.split_once(&format!("<{name}>"))?.1.split('<').next();
    let parts: Vec<_> = ["Code", "Message"].into_iter().filter_map(element).collect();
    (!parts.is_empty()).then(|| parts.join(": "))
}

/// What was sent in confidence. A server may repeat it when it explains a refusal.
#[derive(Default)]
pub(crate) struct Secrets(Vec<String>);

impl Secrets {
    /// Anything shorter is more likely to be an ordinary word or number.
    const SHORTEST: usize = 6;

    fn add(&mut self, request: &Request) {
        let private = request.headers().iter().filter(|(name, _)| !PUBLIC_HEADERS.contains(name));
        let private = private.filter(|(name, _)| *name != header::HOST);
        let values = private.filter_map(|(_, value)| value.to_str().ok());
        let words = values.flat_map(|value| value.split([' ', ',']));
        let form = request.body().and_then(|body| str::from_utf8(body.as_bytes()?).ok());
        let pairs = request.url().query().into_iter().chain(form).flat_map(|text| text.split('&'));
        for text in words.chain(pairs) {
            let value = text.split_once('=').map_or(text, |(_, value)| value);
            let decoded = percent_decode_str(value).decode_utf8_lossy();
            self.0.extend([text, value, &decoded].map(str::to_owned));
        }
    }

    fn redact(&self, text: &str) -> String {
        let mut secrets: Vec<_> = self.0.iter().filter(|it| it.len() >= Self::SHORTEST).collect();
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        secrets.iter().fold(redact_urls(text), |text, secret| text.replace(*secret, "***"))
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        let is_connect = error.is_connect();
        let error = error.without_url();
        let mut failure = Self::from_chain(Cause::Broken, &error);
        if error.is_builder() || failure.message.contains("certificate") {
            failure.cause = Cause::Final(ErrorKind::Io);
        } else if is_connect {
            failure.cause = Cause::Unreachable;
        }
        failure
    }
}

/// Lends the client to `object_store`, whose own would keep the status and the headers from us.
#[derive(Clone)]
pub(crate) struct Connector {
    client: Arc<Client>,
    allows_http: bool,
}

impl Connector {
    pub fn new(client: &Arc<Client>) -> Self {
        Self { client: Arc::clone(client), allows_http: true }
    }

    async fn execute(&self, request: HttpRequest) -> Result<Response, Failure> {
        let invalid = |message| Failure::of_kind(ErrorKind::InvalidInput, message);
        let (parts, body) = request.into_parts();
        let url = Url::parse(&parts.uri.to_string());
        let url = url.map_err(|_| invalid("the endpoint is not a URL"))?;
        if url.scheme() == "http" && !self.allows_http {
            return Err(invalid("the endpoint uses plain HTTP, which is not allowed"));
        }
        let wants_range = parts.method == Method::GET && parts.headers.contains_key(header::RANGE);
        let mut request = Request::new(parts.method, url);
        *request.headers_mut() = parts.headers;
        *request.body_mut() = body.as_bytes().map(|bytes| bytes.clone().into());
        let response = self.client.fetch(request).await?;
        if wants_range && response.status() == StatusCode::OK {
            return Err(Failure::of_kind(ErrorKind::Unsupported, "the server ignores ranges"));
        }
        Ok(response)
    }
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let allowed = options.get_config_value(&ClientConfigKey::AllowHttp);
        let allows_http = allowed.as_deref().and_then(parse_flag) == Some(true);
        Ok(HttpClient::new(Self { allows_http, ..self.clone() }))
    }
}

#[async_trait]
impl HttpService for Connector {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let wrap = |failure: Failure| HttpError::new(HttpErrorKind::Unknown, failure);
        let response: http::Response<_> = self.execute(request).await.map_err(wrap)?.into();
        Ok(response.map(|body: reqwest::Body| {
            HttpResponseBody::new(body.map_err(move |error| wrap(error.into())))
        }))
    }
}

impl std::fmt::Debug for Connector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Connector")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_can_ask_for_a_wait_in_three_ways() {
        let wait = |name: &'static str, value: &str| {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            retry_after(StatusCode::TOO_MANY_REQUESTS, &headers).map(|wait| wait.as_secs())
        };
        assert_eq!(wait("retry-after", "3"), Some(3));
        assert_eq!(wait("ratelimit", r#""api";r=0;t=55"#), Some(55));
        assert!(wait("retry-after", "Fri, 01 Jan 2100 00:00:00 GMT") > Some(1 << 20));
        assert_eq!(wait("retry-after", "-1"), None);
    }
}
