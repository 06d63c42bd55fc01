//! The tower `Layer`, and its options.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use http::{Response, request::Parts};
use tower_layer::Layer;

use super::options::LayerOptions;
use super::service::RateLimitService;
use crate::config::RateHeaders;
use crate::rate::allowance::Allowance;
use crate::rate::backend::RateLimitBackend;
use crate::refusal::Refusal;

/// A tower layer that applies only a rate limit, and leaves the request body type unchanged.
///
/// Plans, routes, costs and exemptions are all written in its selector:
///
/// ```
/// use axum::{Router, routing::get};
/// use wakegate_limit::{ClientIpResolver, Quota, RateLimitLayer, RateLimiter};
///
/// let limiter = RateLimiter::new(&[Quota::per_minute(60)])?;
/// let resolver = ClientIpResolver::default();
/// let layer = RateLimitLayer::new(move |head| {
///     let cost = match head.uri.path() {
///         "/health" => return None,
///         "/search" => 5,
///         _ => 1,
///     };
///     Some((limiter.clone(), resolver.resolve_client_key(head), cost))
/// });
/// let app: Router = Router::new().route("/search", get(|| async { "results" })).layer(layer);
/// # Ok::<(), wakegate_limit::ConfigError>(())
/// ```
///
/// An admitted request has its [`Allowance`] in its extensions. A refusal is an `Ok` response with
/// the [`Refusal`] in its extensions. Errors and readiness are those of the inner service, which is
/// cloned only while a remote limiter decides.
pub struct RateLimitLayer<F> {
    selector: Arc<F>,
    options: LayerOptions,
}

impl<F> RateLimitLayer<F> {
    /// Creates a layer that calls `selector` for each request. It returns the limiter, the key and
    /// the cost, or `None` to exempt the request.
    ///
    /// Each new key gets a full bucket, so use only an address or an authenticated identity.
    pub fn new<L>(selector: F) -> Self
    where
        F: Fn(&Parts) -> Option<(L, L::Key, u32)>,
        L: RateLimitBackend,
    {
        Self { selector: Arc::new(selector), options: LayerOptions::default() }
    }

    /// Selects which responses carry `RateLimit` headers. They describe the most restrictive quota,
    /// under its [name](crate::Quota::with_name).
    #[must_use]
    pub fn rate_headers(mut self, rate_headers: RateHeaders) -> Self {
        self.options.rate_headers = rate_headers;
        self
    }

    /// Sets whether the [`Allowance`] is inserted into the request's extensions. The default is
    /// `true`, which costs the one allocation that `http::Extensions` makes for any value.
    #[must_use]
    pub fn allowance_extension(mut self, is_enabled: bool) -> Self {
        self.options.should_insert_allowance = is_enabled;
        self
    }

    /// Calls `observer` once for each decision, before the inner service or the renderer. It is not
    /// called for an exempt request.
    #[must_use]
    pub fn on_decision(
        mut self,
        observer: impl Fn(&Parts, Result<&Allowance, &Refusal>) + Send + Sync + 'static,
    ) -> Self {
        self.options.observer = Some(Arc::new(observer));
        self
    }

    /// Passes the default response of each refusal to `renderer`, which returns the response to
    /// send. It can replace the body and keep `Retry-After` and the other headers.
    #[must_use]
    pub fn refusal_renderer(
        mut self,
        renderer: impl Fn(&Parts, &Refusal, Response<Bytes>) -> Response<Bytes> + Send + Sync + 'static,
    ) -> Self {
        self.options.renderer = Some(Arc::new(renderer));
        self
    }
}

impl<S, F> Layer<S> for RateLimitLayer<F> {
    type Service = RateLimitService<S, F>;

    fn layer(&self, inner: S) -> Self::Service {
        RateLimitService { inner, selector: self.selector.clone(), options: self.options.clone() }
    }
}

impl<F> Clone for RateLimitLayer<F> {
    fn clone(&self) -> Self {
        Self { selector: self.selector.clone(), options: self.options.clone() }
    }
}

impl<F> fmt::Debug for RateLimitLayer<F> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("RateLimitLayer").field(&self.options).finish()
    }
}
