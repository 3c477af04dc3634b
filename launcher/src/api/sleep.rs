//! vLLM's routes that put models to sleep and wake them. Without `?model=`, each is for all of the server's models.

use super::{
    App, ServedModel,
    error::{ApiError, Result, TgiError},
    query::Query,
};
use crate::{share::Account, status::State as ModelState};
use axum::{
    Extension, Json,
    extract::State,
    http::{
        HeaderMap, StatusCode, Uri,
        header::{CONTENT_TYPE, ORIGIN},
    },
};
use futures_util::future::join_all;
use serde::Serialize;
use std::sync::Arc;
use utoipa::ToSchema;

#[derive(Serialize, ToSchema)]
pub struct Sleeping {
    is_sleeping: bool,
}

/// End the shards, once the open requests are answered
///
/// All their memory is given back, at either of vLLM's levels. A request wakes the model.
#[utoipa::path(post, path = "/sleep", tag = "Server", params(("model" = Option<String>, Query)), responses(
    (status = OK, description = "No shard is left"),
    (status = "4XX", description = "Why not", body = TgiError),
    (status = SERVICE_UNAVAILABLE, description = "The server is starting or stopping", body = TgiError),
))]
pub async fn sleep(State(app): State<App>, uri: Uri, headers: HeaderMap) -> Result<()> {
    refuse_forms(&headers)?;
    let query = Query::of(&uri);
    query.expect("level", &["1", "2"])?;
    query.expect("mode", &["wait"])?;
    join_all(chosen(&app, &query)?.iter().map(|model| model.tenancy.sleep())).await;
    Ok(())
}

/// Start the shards
///
/// Of several models, it wakes the one that is named, or else the first.
#[utoipa::path(post, path = "/wake_up", tag = "Server", params(("model" = Option<String>, Query)), responses(
    (status = OK, description = "The model is ready"),
    (status = "4XX", description = "Why not", body = TgiError),
    (status = SERVICE_UNAVAILABLE, description = "Why it cannot be woken", body = TgiError),
))]
pub async fn wake_up(
    State(app): State<App>,
    Extension(account): Extension<Account>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<()> {
    refuse_forms(&headers)?;
    chosen(&app, &Query::of(&uri))?[0].hold(&account).await.map(drop)
}

/// Whether there are no shards
#[utoipa::path(get, path = "/is_sleeping", tag = "Server", params(("model" = Option<String>, Query)), responses(
    (status = OK, description = "Asking wakes nothing", body = Sleeping),
    (status = "4XX", description = "There is no such model", body = TgiError),
))]
pub async fn is_sleeping(State(app): State<App>, uri: Uri, headers: HeaderMap) -> Result<Json<Sleeping>> {
    let sleeps = |model: &Arc<ServedModel>| {
        matches!(model.status.borrow().state, ModelState::Sleeping | ModelState::Failed)
    };
    let named = Query::of(&uri).model(&app, &headers)?;
    Ok(Json(Sleeping { is_sleeping: named.map_or_else(|| app.models.iter().all(sleeps), sleeps) }))
}

fn chosen<'a>(app: &'a App, query: &Query) -> Result<&'a [Arc<ServedModel>]> {
    app.check_open()?;
    Ok(query.named_model(app)?.map_or(&app.models, std::slice::from_ref))
}

/// These routes have no body, so any site's form could call them. A page that sends JSON must pass CORS first.
fn refuse_forms(headers: &HeaderMap) -> Result<()> {
    let is_json =
        headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/json"));
    if headers.contains_key(ORIGIN) && !is_json {
        let message = "a web page must send `Content-Type: application/json`";
        return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "validation", message));
    }
    Ok(())
}
