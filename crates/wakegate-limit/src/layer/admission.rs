//! The checks that the layer applies before it calls the inner service.

use std::fmt;
use std::sync::Arc;

use http::{Method, header::UPGRADE, request::Parts};
use http_body::Body;

use super::client::{ClientIdentifier, LimitKey};
use super::limits::CurrentLimits;
use super::state::{Admitted, BodyLimitState, ResponsePermit, Slot};
use crate::body_limit::get_content_length;
use crate::builder::{Builder, LayerSettings};
use crate::client_ip::is_served_by_tonic;
use crate::concurrency::{ConcurrencyLimiter, KeyedConcurrencyLimiter};
use crate::rate::allowance::Allowance;
use crate::refusal::{Refusal, RefusalCallback, RefusalKind, ResponseFormat};

/// The settings and limiters shared by a layer, its clones and its services.
pub(super) struct LayerState {
    pub limits: CurrentLimits,
    settings: LayerSettings,
    identifier: ClientIdentifier,
    global_slots: ConcurrencyLimiter,
    client_slots: KeyedConcurrencyLimiter,
    on_refusal: RefusalCallback,
}

impl LayerState {
    pub fn from_builder<T>(builder: Builder<T>) -> Self {
        Self {
            limits: CurrentLimits::from_builder(&builder),
            settings: builder.layer_settings,
            identifier: ClientIdentifier::new(builder.resolver, builder.key_extractor),
            global_slots: ConcurrencyLimiter::default(),
            client_slots: KeyedConcurrencyLimiter::default(),
            on_refusal: builder.on_refusal,
        }
    }

    /// Checks the rate, the declared size of `body` and the concurrency limits, in that order.
    /// Inserts a [`Slot`] into the extensions of `head` if the request is an upgrade.
    ///
    /// The refusal and the allowance are boxed, because moving them by value would cost an admitted
    /// request more than the decision does.
    #[inline(always)]
    pub fn admit_request(
        &self,
        head: &mut Parts,
        body: &impl Body,
    ) -> Result<Admitted, Box<Refusal>> {
        let table = self.limits.get_table();
        let mut client_key = LimitKey::Exempt;
        if table.is_some() || self.settings.max_in_flight_per_client > 0 {
            client_key = self.identifier.identify_client(head);
        }
        let mut allowance = None;
        match (client_key, table) {
            (LimitKey::Client(key), Some(table)) => {
                match table.try_acquire_tokens(key, 1, self.limits.get_time()) {
                    Ok(granted) if self.settings.has_headers_on_every_response() => {
                        allowance = Some(Box::<Allowance>::new(granted));
                    }
                    Ok(_) => {}
                    Err(refusal) => return Err(self.report_refusal(refusal)),
                }
            }
            (LimitKey::Unknown, _) => {
                return Err(self.report_refusal(RefusalKind::Misconfigured.into()));
            }
            _ => {}
        }

        let max_bytes = self.limits.get_max_body_bytes();
        let mut body_limit = None;
        if max_bytes > 0
            && (get_content_length(&head.headers, body) > max_bytes
                || body.size_hint().upper().is_none_or(|upper_bound| upper_bound > max_bytes))
        {
            body_limit = Some(self.begin_body_limit(head, body, max_bytes)?);
        }
        let permit = self.acquire_slot(head, client_key)?;
        Ok(Admitted { permit, body_limit, allowance })
    }

    /// Returns the format of a refusal response to the request with `head`.
    pub fn get_response_format(&self, head: &Parts) -> ResponseFormat {
        ResponseFormat {
            rate_headers: self.settings.rate_headers,
            ..ResponseFormat::from_request(&head.method, &head.headers)
        }
    }

    pub fn get_in_flight_count(&self) -> u32 {
        self.global_slots.get_in_flight_count()
    }

    /// Refuses a `body` that declares more than `max_bytes`, or else starts to count it.
    #[inline(never)]
    fn begin_body_limit(
        &self,
        head: &Parts,
        body: &impl Body,
        max_bytes: u64,
    ) -> Result<Arc<BodyLimitState>, Box<Refusal>> {
        let format = self.get_response_format(head);
        // The content type alone is the client's claim, and must not lift the limit on a body that
        // an ordinary handler buffers.
        let is_per_message = format.is_grpc
            && self
                .settings
                .is_grpc_service
                .unwrap_or_else(|| is_served_by_tonic(&head.extensions));
        if !is_per_message && get_content_length(&head.headers, body) > max_bytes {
            return Err(self.report_refusal(Refusal::from_oversized_body(max_bytes)));
        }
        let on_refusal = self.on_refusal.clone();
        Ok(Arc::new(BodyLimitState::new(max_bytes, is_per_message, format, on_refusal)))
    }

    #[inline(always)]
    fn acquire_slot(
        &self,
        head: &mut Parts,
        client_key: LimitKey,
    ) -> Result<ResponsePermit, Box<Refusal>> {
        let max_in_flight = self.limits.get_max_in_flight();
        if self.settings.max_in_flight_per_client > 0
            || (max_in_flight > 0 && is_upgrade_request(head))
        {
            return self.acquire_shared_slot(head, client_key, max_in_flight);
        }
        if max_in_flight == 0 {
            return Ok(ResponsePermit::None);
        }
        match self.global_slots.try_acquire(max_in_flight) {
            Ok(permit) => Ok(ResponsePermit::Owned { _permit: permit }),
            Err(refusal) => Err(self.report_refusal(refusal)),
        }
    }

    /// Acquires the client's slot first, so that a refused client never holds a global one.
    #[inline(never)]
    fn acquire_shared_slot(
        &self,
        head: &mut Parts,
        client_key: LimitKey,
        max_in_flight: u32,
    ) -> Result<ResponsePermit, Box<Refusal>> {
        let client_limit = self.settings.max_in_flight_per_client;
        let mut client_permit = None;
        if let LimitKey::Client(key) = client_key
            && client_limit > 0
        {
            let result = self.client_slots.try_acquire(key, client_limit);
            client_permit = Some(result.map_err(|refusal| {
                self.report_refusal(refusal.with_limit_name("max_in_flight_per_client"))
            })?);
        }
        let mut global_permit = None;
        if max_in_flight > 0 {
            let result = self.global_slots.try_acquire(max_in_flight);
            global_permit = Some(result.map_err(|refusal| self.report_refusal(refusal))?);
        }
        let slot = Slot::new(global_permit, client_permit);
        if is_upgrade_request(head) {
            head.extensions.insert(slot.clone());
        }
        Ok(ResponsePermit::Shared { _slot: slot })
    }

    /// Passes `refusal` to the refusal callback, and returns it.
    #[inline(never)]
    fn report_refusal(&self, refusal: Refusal) -> Box<Refusal> {
        self.on_refusal.invoke(&refusal);
        Box::new(refusal)
    }
}

impl fmt::Debug for LayerState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.limits.get_config().fmt(formatter)
    }
}

#[inline(always)]
fn is_upgrade_request(head: &Parts) -> bool {
    head.method == Method::CONNECT || head.headers.contains_key(UPGRADE)
}
