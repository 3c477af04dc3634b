//! `/ui` and `/docs`. Every file is in the binary.

use super::{App, error::ApiError};
use axum::{
    Router,
    extract::Path,
    http::{
        StatusCode,
        header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
    },
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use std::sync::Arc;

/// The browser itself then refuses outside requests, and scripts that are not our files.
const POLICY: &str =
    "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; base-uri 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

const UI: [(&str, &str, &str); 8] = [
    ("/ui", "text/html; charset=utf-8", include_str!("../../ui/index.html")),
    ("/ui/style.css", "text/css; charset=utf-8", include_str!("../../ui/style.css")),
    ("/ui/chat.js", SCRIPT, include_str!("../../ui/chat.js")),
    ("/ui/monitor.js", SCRIPT, include_str!("../../ui/monitor.js")),
    ("/ui/attachments.js", SCRIPT, include_str!("../../ui/attachments.js")),
    ("/ui/markdown.js", SCRIPT, include_str!("../../ui/markdown.js")),
    ("/ui/server.js", SCRIPT, include_str!("../../ui/server.js")),
    ("/ui/dom.js", SCRIPT, include_str!("../../ui/dom.js")),
];

/// Every address in a page is relative, so that it also works behind a proxy's prefix.
pub fn routes() -> Router<App> {
    let ui = UI.into_iter().fold(Router::new(), |router, (path, content_type, content)| {
        router.route(path, get(async move || file(content_type, content)))
    });
    ui.route("/ui/", get(async || Redirect::to("../ui")))
        .route("/docs", get(async || Redirect::to("docs/")))
        .route("/docs/", get(async || swagger("index.html")))
        .route("/docs/{name}", get(async |Path(name): Path<String>| swagger(&name)))
}

fn swagger(name: &str) -> Response {
    let config =
        utoipa_swagger_ui::Config::from("../api-doc/openapi.json").use_base_layout().validator_url("none");
    match utoipa_swagger_ui::serve(name, Arc::new(config)) {
        Ok(Some(found)) => file(&found.content_type, found.bytes),
        _ => ApiError::new(StatusCode::NOT_FOUND, "route", "`/docs` has no such file").into_response(),
    }
}

fn file(content_type: &str, content: impl IntoResponse) -> Response {
    let headers = [
        (CONTENT_TYPE, content_type),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-cache"),
    ];
    (headers, content).into_response()
}
