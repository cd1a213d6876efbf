//! Which request goes where, and who may ask.

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use futures_util::StreamExt;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use smalti_llm::Refusal;
use smalti_runtime::catch_panics;
use tokio::sync::OwnedSemaphorePermit;

use super::Service;
use super::fault::{Fault, excerpt};
use super::reply::{Reply, json_response};
use super::request::{self, Route};
use super::run::Run;

/// A body up to this size is read into a job within milliseconds.
const SMALL_BODY_BYTES: usize = 64 << 10;

type Shared = State<Arc<Service>>;
type Outcome = Result<Response, Fault>;

pub(super) fn router(service: Arc<Service>) -> Router {
    Router::new()
        .route("/v1/completions", post(|State(service): Shared, body| answer(service, Route::Completion, body)))
        .route("/v1/chat/completions", post(|State(service): Shared, body| answer(service, Route::Chat, body)))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .fallback(unknown_route)
        .method_not_allowed_fallback(unknown_method)
        .layer(from_fn_with_state(service.clone(), admit))
        .with_state(service)
}

/// A load balancer's health check needs no key.
async fn admit(State(service): Shared, request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let is_counted = !matches!(path, "/health" | "/metrics");
    let response = match &service.settings.api_key {
        Some(key) if path != "/health" && !has_key(request.headers(), key) => {
            let message = "the API key is missing or wrong: send it as `Authorization: Bearer KEY`";
            Fault::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message).into_response()
        }
        _ => next.run(request).await,
    };
    if is_counted {
        service.metrics.count_response(response.status().as_u16());
    }
    response
}

/// Digests are compared, and to the last byte, so the time tells nothing of the key or of its length.
fn has_key(headers: &HeaderMap, key: &str) -> bool {
    let given = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
    let Some((_, given)) = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")) else { return false };
    Sha256::digest(given).iter().zip(Sha256::digest(key)).fold(0, |differences, (a, b)| differences | (a ^ b)) == 0
}

async fn answer(service: Arc<Service>, route: Route, body: Body) -> Outcome {
    refuse_if_draining(&service)?;
    let (body, room) = receive(&service, body).await?;
    let arrival = Instant::now();
    let turns = if body.len() > SMALL_BODY_BYTES { &service.large_bodies } else { &service.small_bodies };
    let turn = turns.clone().acquire_owned().await.map_err(Fault::internal)?;
    // If the client has gone by the time that this is done, the run is dropped unseen, which cancels it.
    let started = tokio::task::spawn_blocking(move || {
        let _held = (turn, room);
        catch_panics(|| Run::start(service.clone(), request::read(&service, route, &body)?, arrival))
    });
    let run = started.await.map_err(Fault::internal)?.map_err(Fault::internal)??;
    if run.job.stream { Ok(Reply::new(run).streamed()) } else { Reply::new(run).whole().await }
}

/// The body, with its share of the room for large ones.
async fn receive(service: &Service, body: Body) -> Result<(Vec<u8>, OwnedSemaphorePermit), Fault> {
    let (limit, patience) = (service.settings.max_body_bytes, service.settings.read_timeout);
    let too_large =
        || Fault::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", format!("the body has more than {limit} bytes"));
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    let gather = async {
        let take =
            |kib: usize| service.room_for_bodies.clone().try_acquire_many_owned(kib as u32).or(Err(Refusal::QueueFull));
        let mut room = take(0)?;
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|error| Fault::new(StatusCode::BAD_REQUEST, "invalid_body", error))?;
            if bytes.len() + chunk.len() > limit {
                return Err(too_large());
            }
            bytes.extend_from_slice(&chunk);
            room.merge(take(bytes.len().saturating_sub(SMALL_BODY_BYTES).div_ceil(1024) - room.num_permits())?);
        }
        Ok((bytes, room))
    };
    tokio::time::timeout(patience, gather).await.unwrap_or_else(|_| {
        Err(Fault::new(StatusCode::REQUEST_TIMEOUT, "timeout", format!("the body took more than {patience:?} to come")))
    })
}

fn refuse_if_draining(service: &Service) -> Result<(), Fault> {
    if *service.draining.borrow() { Err(Fault::unavailable("the server is shutting down")) } else { Ok(()) }
}

async fn health(State(service): Shared) -> Outcome {
    refuse_if_draining(&service)?;
    let replicas = service.model.statistics();
    match replicas.iter().filter(|replica| replica.failure.is_none()).count() {
        0 => Err(Fault::unavailable("every replica has failed")),
        running => Ok(json_response(&json!({"status": "ok", "replicas": running}))),
    }
}

async fn metrics(State(service): Shared) -> Response {
    let text = service.metrics.report(&service.model);
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response()
}

async fn models(State(service): Shared) -> Response {
    json_response(&json!({"object": "list", "data": [description(&service)]}))
}

async fn model(State(service): Shared, name: Result<Path<String>, PathRejection>) -> Outcome {
    let Path(name) = name.map_err(|_| Fault::invalid("model", "is not text"))?;
    request::check_model(&service, &name).map(|()| json_response(&description(&service)))
}

fn description(service: &Service) -> Value {
    json!({
        "id": service.settings.name,
        "object": "model",
        "created": service.started,
        "owned_by": "smalti",
        "max_model_len": service.model.max_length(),
        "vocab_size": service.model.vocabulary(),
    })
}

async fn unknown_route(uri: Uri) -> Fault {
    Fault::new(StatusCode::NOT_FOUND, "unknown_url", format!("there is no route {}", excerpt(uri.path())))
}

async fn unknown_method(method: Method, uri: Uri) -> Fault {
    let message = format!("{} does not take {}", excerpt(uri.path()), excerpt(method.as_str()));
    Fault::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}
