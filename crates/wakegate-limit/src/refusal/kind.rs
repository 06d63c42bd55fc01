//! The name, status and text of each kind of refusal.

use http::StatusCode;

/// Generates [`RefusalKind`] and each variant's [`Problem`] from one table.
macro_rules! define_refusal_kinds {
    ($($kind:ident, $name:literal, $status:literal, $title:literal, $detail:literal;)*) => {
        /// Why a request was refused.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum RefusalKind {
            $(#[doc = concat!("`", $name, "`, ", $status, ". ", $detail)] $kind,)*
        }

        impl RefusalKind {
            /// Every kind, in the order of their discriminants.
            pub const ALL: &[Self] = &[$(Self::$kind),*];

            pub(super) fn get_problem(self) -> &'static Problem {
                match self {
                    $(Self::$kind => &Problem {
                        name: $name,
                        status: $status,
                        detail: $detail,
                        json: concat!(
                            r#"{"type":"urn:wakegate:problem:"#, $name,
                            r#"","title":""#, $title,
                            r#"","status":"#, $status,
                            r#","detail":""#, $detail, r#""}"#,
                        ),
                    },)*
                }
            }
        }
    };
}

define_refusal_kinds! {
    RateLimited, "rate-limited", 429, "Too many requests",
        "The request rate exceeds the rate limit.";
    KeyTableFull, "key-table-full", 429, "Too many clients",
        "The bucket table is full, and no bucket can be evicted yet.";
    BodyTooLarge, "body-too-large", 413, "Request body too large",
        "The request body exceeds the size limit.";
    Overloaded, "overloaded", 503, "Overloaded",
        "The service has reached a capacity limit.";
    TooManyInFlight, "too-many-in-flight", 429, "Too many requests in flight",
        "The client has reached its concurrency limit.";
    NotFound, "not-found", 404, "Not found",
        "No function matches the request host and path.";
    Forbidden, "forbidden", 403, "Forbidden",
        "A rule denies this request.";
    BadRequest, "bad-request", 400, "Bad request",
        "The request path, a header or the body framing is malformed or ambiguous.";
    RequestTimeout, "request-timeout", 408, "Request timeout",
        "The request body was not received before the timeout.";
    Asleep, "asleep", 503, "Asleep",
        "The function is asleep, and this request is not permitted to wake it.";
    WakeBudget, "wake-budget", 429, "Too many wakes",
        "The function is asleep, and the wake budget is exhausted.";
    WakeFailed, "wake-failed", 503, "Wake failed",
        "The function failed to start or did not become ready.";
    BadGateway, "bad-gateway", 502, "Bad gateway",
        "The upstream connection failed, or the upstream response was invalid.";
    GatewayTimeout, "gateway-timeout", 504, "Gateway timeout",
        "The function did not respond before the timeout.";
    StoreUnavailable, "store-unavailable", 503, "Limits unavailable",
        "The store is unavailable, so the limits cannot be checked.";
    Misconfigured, "misconfigured", 500, "Rate limiter misconfigured",
        "The request has no peer address. Insert a SocketAddr extension, or enable the axum \
         feature and serve with into_make_service_with_connect_info, or enable the tonic feature.";
    CostExceedsBurst, "cost-exceeds-burst", 429, "Request too costly",
        "The cost of the request exceeds the burst, so a retry cannot succeed.";
    Unauthorized, "unauthorized", 401, "Unauthorized",
        "The request has no valid token.";
    DeadlineExceeded, "deadline-exceeded", 504, "Deadline exceeded",
        "The deadline of the gRPC call passed before the function was ready.";
}

/// The constant parts of an RFC 9457 problem document.
pub(super) struct Problem {
    name: &'static str,
    status: u16,
    pub detail: &'static str,
    /// The serialized document. Its last member is `detail`.
    pub json: &'static str,
}

impl RefusalKind {
    /// The last part of the problem's `type`, such as `rate-limited`.
    pub fn name(self) -> &'static str {
        self.get_problem().name
    }

    /// The HTTP status.
    pub fn status(self) -> StatusCode {
        StatusCode::from_u16(self.get_problem().status)
            .expect("every refusal kind has a valid status")
    }

    /// The standard mapping from HTTP status to gRPC code, except that 413 and 429 map to
    /// `RESOURCE_EXHAUSTED`, and `DeadlineExceeded` to `DEADLINE_EXCEEDED`.
    pub(super) fn get_grpc_code(self) -> u16 {
        match self.get_problem().status {
            _ if self == Self::DeadlineExceeded => 4,
            413 | 429 => 8,
            400 => 13,
            401 => 16,
            403 => 7,
            404 => 12,
            502..=504 => 14,
            _ => 2,
        }
    }
}
