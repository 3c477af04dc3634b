//! The HTTP routes, and who may call them.

use super::{
    App, about, adapters, agents, error::ApiError, openai, openapi, overflow, pages, pooling, sleep, tgi,
};
use axum::{
    Router,
    extract::{Request, State},
    http::{HeaderValue, Method, StatusCode, Uri},
    middleware::{Next, from_fn, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

pub fn router(app: App) -> Router {
    let no_route = |status| {
        async move |method: Method, uri: Uri| {
            ApiError::new(status, "route", format!("there is no `{method} {}`", uri.path()))
        }
    };
    let keyed = || from_fn_with_state(app.clone(), require_key);
    let streamed_overflow = from_fn(overflow::fail_in_stream);
    let router = Router::new()
        .route("/", post(tgi::root).route_layer(keyed()).get(about::health))
        .route("/generate", post(tgi::generate).route_layer(keyed()))
        .route("/generate_stream", post(tgi::generate_stream).route_layer(keyed()))
        .route("/invocations", post(tgi::invocations).route_layer(keyed()))
        .route("/tokenize", post(tgi::tokenize::tokenize).route_layer(keyed()))
        .route("/chat_tokenize", post(tgi::tokenize::chat_tokenize).route_layer(keyed()))
        .route("/v1/completions", post(openai::completions).route_layer(keyed()))
        .route("/v1/chat/completions", post(openai::chat_completions).route_layer(keyed()))
        .route("/v1/responses", post(agents::responses).route_layer(streamed_overflow).route_layer(keyed()))
        .route("/v1/messages", post(agents::messages).route_layer(keyed()))
        .route("/v1/messages/count_tokens", post(agents::count_tokens).route_layer(keyed()))
        .route("/v1/embeddings", post(pooling::embeddings).route_layer(keyed()))
        .route("/v1/rerank", post(pooling::rerank).route_layer(keyed()))
        .route("/v2/rerank", post(pooling::rerank).route_layer(keyed()))
        .route("/rerank", post(pooling::rerank).route_layer(keyed()))
        .route("/v1/load_lora_adapter", post(adapters::load).route_layer(keyed()))
        .route("/v1/unload_lora_adapter", post(adapters::unload).route_layer(keyed()))
        .route("/v1/models", get(about::models).route_layer(keyed()))
        .route("/v1/models/{*model}", get(about::model).route_layer(keyed()))
        .route("/sleep", post(sleep::sleep).route_layer(keyed()))
        .route("/wake_up", post(sleep::wake_up).route_layer(keyed()))
        .route("/is_sleeping", get(sleep::is_sleeping))
        .route("/info", get(about::info))
        .route("/health", get(about::health))
        .route("/ping", get(about::health))
        .route("/live", get(about::live))
        .route("/status", get(about::status))
        .route("/metrics", get(about::metrics))
        .route("/api-doc/openapi.json", get(openapi::schema))
        .merge(pages::routes())
        .fallback(no_route(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(no_route(StatusCode::METHOD_NOT_ALLOWED));
    match cors(&app.options.cors_origins) {
        Some(cors) => router.layer(cors),
        None => router,
    }
    .with_state(app)
}

async fn require_key(State(app): State<App>, request: Request, next: Next) -> Response {
    match app.options.keys.check(request.headers()) {
        Ok(_) => next.run(request).await,
        Err(error) => refuse(request.uri().path(), error),
    }
}

/// Answers with the error in the shape that the path's clients read.
pub fn refuse(path: &str, error: ApiError) -> Response {
    match error.counted() {
        error if path.starts_with("/v1/messages") => error.into_anthropic_response(),
        error if path.starts_with("/v1/") || path.ends_with("/rerank") => error.into_openai_response(),
        error => error.into_response(),
    }
}

fn cors(origins: &[HeaderValue]) -> Option<CorsLayer> {
    let allowed = match origins {
        [] => return None,
        _ if origins.iter().any(|origin| origin == "*") => AllowOrigin::any(),
        _ => AllowOrigin::list(origins.iter().cloned()),
    };
    // OpenAI's browser client sends headers of its own.
    let cors = CorsLayer::new().allow_headers(AllowHeaders::mirror_request()).expose_headers(Any);
    Some(cors.allow_origin(allowed).allow_methods([Method::GET, Method::POST]))
}
