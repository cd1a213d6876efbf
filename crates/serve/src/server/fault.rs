//! Errors, in OpenAI's form.

use std::fmt::Display;
use std::io::{self, Write};

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use smalti_llm::Refusal;

use super::reply::json_response;
use crate::Error;

#[derive(Debug)]
pub(super) struct Fault {
    status: StatusCode,
    code: &'static str,
    message: String,
    field: Option<String>,
}

impl Fault {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status, code, message: message.to_string(), field: None }
    }

    /// `reason` goes on from the field's name.
    pub fn invalid(field: &str, reason: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_value", format!("{field} {reason}")).about(field)
    }

    pub fn unsupported(field: &str, what: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "unsupported_parameter", format!("{what} is not supported")).about(field)
    }

    pub fn unavailable(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message)
    }

    /// The operator hears of it too.
    pub fn internal(message: impl Display) -> Self {
        let _ = writeln!(io::stderr(), "a request failed: {message}");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message)
    }

    /// Names the field at fault.
    pub fn about(self, field: &str) -> Self {
        Self { field: Some(field.into()), ..self }
    }

    pub fn json(&self) -> Value {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.field, "code": self.code}})
    }
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        match &refusal {
            Refusal::TooLong(_) => Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", refusal),
            Refusal::Invalid { field, reason } => Self::invalid(field, reason),
            Refusal::QueueFull => Self::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", refusal),
            Refusal::Unavailable(_) => Self::unavailable(refusal),
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(refusal) => refusal.into(),
            Error::Input(_) => Self::new(StatusCode::BAD_REQUEST, "invalid_value", error),
            _ => Self::internal(error),
        }
    }
}

impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        let mut response = (self.status, json_response(&self.json())).into_response();
        let (name, value) = match self.status.as_u16() {
            401 => (header::WWW_AUTHENTICATE, "Bearer"),
            429 | 503 => (header::RETRY_AFTER, "1"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

/// The start of a client's text, for a message.
pub(super) fn excerpt(text: &str) -> String {
    let start = &text[..text.floor_char_boundary(100)];
    if start.len() < text.len() { format!("{start}...") } else { text.into() }
}
