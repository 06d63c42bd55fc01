//! What the layer does with a decision.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use http::{Response, request::Parts};

use crate::config::RateHeaders;
use crate::rate::allowance::Allowance;
use crate::refusal::{Refusal, ResponseFormat};

type Observer = dyn Fn(&Parts, Result<&Allowance, &Refusal>) + Send + Sync;
type Renderer = dyn Fn(&Parts, &Refusal, Response<Bytes>) -> Response<Bytes> + Send + Sync;

/// The settings of a [`RateLimitLayer`](super::RateLimitLayer), other than its selector.
#[derive(Clone)]
pub(super) struct LayerOptions {
    pub rate_headers: RateHeaders,
    pub should_insert_allowance: bool,
    pub observer: Option<Arc<Observer>>,
    pub renderer: Option<Arc<Renderer>>,
}

impl LayerOptions {
    /// Records that the request with `head` was admitted. Returns `allowance` if the response must
    /// carry `RateLimit` headers.
    #[inline(always)]
    pub fn admit_request(&self, head: &mut Parts, allowance: Allowance) -> Option<Box<Allowance>> {
        if let Some(observe) = &self.observer {
            observe(head, Ok(&allowance));
        }
        if self.should_insert_allowance {
            head.extensions.insert(allowance);
        }
        (self.rate_headers == RateHeaders::All).then(|| Box::new(allowance))
    }

    /// Records that the request with `head` was refused, and builds its response.
    #[inline(never)]
    pub fn refuse_request(&self, head: &Parts, refusal: Refusal) -> Box<Response<Bytes>> {
        if let Some(observe) = &self.observer {
            observe(head, Err(&refusal));
        }
        let format = ResponseFormat {
            rate_headers: self.rate_headers,
            ..ResponseFormat::from_request(&head.method, &head.headers)
        };
        let mut response = format.render_refusal(&refusal, None);
        if let Some(render) = &self.renderer {
            // The default response to `HEAD` declares the length of the default body.
            response.headers_mut().remove(http::header::CONTENT_LENGTH);
            response = render(head, &refusal, response);
        }
        response.extensions_mut().insert(refusal);
        Box::new(response)
    }
}

impl Default for LayerOptions {
    fn default() -> Self {
        Self {
            rate_headers: RateHeaders::default(),
            should_insert_allowance: true,
            observer: None,
            renderer: None,
        }
    }
}

impl fmt::Debug for LayerOptions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("LayerOptions")
            .field("rate_headers", &self.rate_headers)
            .field("should_insert_allowance", &self.should_insert_allowance)
            .finish_non_exhaustive()
    }
}
