//! `shardline.v1.Inference`, with health and reflection.

mod inference;
mod intake;
mod request;

use super::{App, error::ApiError};
use crate::proto::inference::{
    DESCRIPTORS,
    inference_server::{InferenceServer, SERVICE_NAME},
};
use axum::{
    Router,
    http::StatusCode,
    middleware::{from_fn, from_fn_with_state},
};
use inference::Inference;
use tonic::{
    Code, Request, Status,
    service::{Routes, interceptor::InterceptedService},
};
use tonic_health::{ServingStatus, server::HealthReporter};
use tower_http::timeout::RequestBodyTimeoutLayer;

pub fn router(app: App) -> Router {
    let (reporter, health) = tonic_health::server::health_reporter();
    tokio::spawn(report_health(app.clone(), reporter));
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let keys = app.options.keys.clone();
    // Before the message is read, so that a caller without the key costs nothing.
    let require_key = move |request: Request<()>| {
        keys.check(request.metadata().as_ref())?;
        Ok(request)
    };
    let inference =
        InferenceServer::new(Inference(app.clone())).max_decoding_message_size(app.options.payload_limit);
    // Only these calls are timed: a reflection stream may rest for as long as it likes.
    let inference = Router::new()
        .route_service(&format!("/{SERVICE_NAME}/{{*call}}"), InterceptedService::new(inference, require_key))
        .route_layer(from_fn_with_state(app.clone(), intake::measure))
        .route_layer(RequestBodyTimeoutLayer::new(app.options.client_timeout));
    Routes::new(health)
        .add_service(reflection().build_v1().expect("the descriptors are valid"))
        .add_service(reflection().build_v1alpha().expect("the descriptors are valid"))
        .into_axum_router()
        .route_layer(from_fn(intake::charge))
        .merge(inference)
}

/// The same as `GET /health`.
async fn report_health(app: App, reporter: HealthReporter) {
    let (mut status, mut reported) = (app.status.subscribe(), None);
    loop {
        let is_ready = status.borrow_and_update().unready_because().is_none();
        if reported.replace(is_ready) != Some(is_ready) {
            let serving = if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing };
            for service in ["", SERVICE_NAME] {
                reporter.set_service_status(service, serving).await;
            }
        }
        if status.changed().await.is_err() {
            return;
        }
    }
}

impl From<ApiError> for Status {
    fn from(error: ApiError) -> Self {
        let code = match error.status {
            StatusCode::UNPROCESSABLE_ENTITY => Code::InvalidArgument,
            StatusCode::NOT_FOUND if error.field.is_some() => Code::NotFound,
            StatusCode::UNAUTHORIZED => Code::Unauthenticated,
            StatusCode::PAYLOAD_TOO_LARGE => Code::OutOfRange,
            StatusCode::TOO_MANY_REQUESTS => Code::ResourceExhausted,
            StatusCode::SERVICE_UNAVAILABLE => Code::Unavailable,
            _ => Code::Internal,
        };
        Self::new(code, error.counted().message)
    }
}
