//! Takes a call's memory from the requests' share before tonic decodes its message.
//!
//! Nothing here waits for memory: unread data would fill the connection's window, and stop the calls beside it.

use crate::{
    api::{App, body_size::BodySize, error::ApiError},
    share::{Account, Lease},
};
use axum::{
    body::Body,
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use futures_util::StreamExt;
use prost::encoding::{DecodeContext, decode_key, decode_varint, skip_field};
use std::sync::Arc;
use tonic::Status;

/// A call's stream, its task and tonic's buffers.
const CALL_BYTES: usize = 24 << 10;
/// A flag, and the message's length.
const PREFIX_BYTES: usize = 5;
/// The number of `GenerateRequest.json_schema`.
const SCHEMA_FIELD: u32 = 18;
/// The numbers of `GenerateRequest.messages` and of `Message.images`.
const MESSAGES_FIELD: u32 = 3;
const IMAGES_FIELD: u32 = 3;

/// An extension of a call whose message has been measured.
#[derive(Clone)]
pub struct Measured {
    pub size: BodySize,
    _lease: Arc<Lease>,
}

/// For the calls of `Inference`, which have one message each.
pub async fn measure(State(app): State<App>, request: Request, next: Next) -> Response {
    let (mut head, body) = request.into_parts();
    let account: &Account = head.extensions.get().expect("every request has an account");
    // tonic reads no message of a caller without the key.
    if app.options.keys.check(&head.headers).is_err() {
        return next.run(Request::from_parts(head, body)).await;
    }
    match receive(&app, account, body).await {
        Ok((message, measured)) => {
            head.extensions.insert(measured);
            next.run(Request::from_parts(head, message.into())).await
        }
        Err(status) => status.into_http(),
    }
}

async fn receive(app: &App, account: &Account, body: Body) -> Result<(Vec<u8>, Measured), Status> {
    let refuse = |shortage| Status::from(ApiError::from(shortage));
    let (mut chunks, mut received, mut lease) = (body.into_data_stream(), Vec::new(), account.lease());
    let mut call = account.lease();
    call.try_resize(CALL_BYTES).map_err(refuse)?;
    call.keep();
    let mut length = None;
    while length.is_none_or(|length| received.len() < PREFIX_BYTES + length)
        && let Some(chunk) = chunks.next().await
    {
        received.extend_from_slice(&chunk.map_err(|error| Status::from_error(error.into_inner()))?);
        if let (None, Some(&[_, a, b, c, d])) = (length, received.first_chunk()) {
            let (announced, limit) = (u32::from_be_bytes([a, b, c, d]) as usize, app.options.payload_limit);
            if announced > limit {
                return Err(Status::out_of_range(format!(
                    "the request is over `--payload-limit`, {limit} bytes"
                )));
            }
            lease.try_resize(BodySize::expected(announced)).map_err(refuse)?;
            length = Some(announced);
        }
    }
    let size = size_of_message(received.get(PREFIX_BYTES..).unwrap_or_default());
    lease.try_resize(size.parsed).map_err(refuse)?;
    Ok((received, Measured { size, _lease: lease.into() }))
}

fn size_of_message(message: &[u8]) -> BodySize {
    let (mut count, mut schema, mut image_bytes) = (0, &[][..], 0);
    for (number, content) in fields(message) {
        count += 1;
        if number == SCHEMA_FIELD {
            schema = content;
        } else if number == MESSAGES_FIELD {
            for (_, image) in fields(content).filter(|&(number, _)| number == IMAGES_FIELD) {
                count += 1;
                image_bytes += image.len();
            }
        }
    }
    let size = BodySize::of_protobuf(message.len() - image_bytes, count, schema);
    // A file is in our buffer and in tonic's, and is never rendered.
    BodySize { parsed: size.parsed + 3 * image_bytes, ..size }
}

/// Gives each field's number, and what follows its length. It stops at what is malformed, as the decoder will.
fn fields(mut rest: &[u8]) -> impl Iterator<Item = (u32, &[u8])> {
    std::iter::from_fn(move || {
        let (number, wire_type) = decode_key(&mut rest).ok()?;
        let mut field = rest;
        skip_field(wire_type, number, &mut rest, DecodeContext::default()).ok()?;
        let _ = decode_varint(&mut field);
        Some((number, &field[..field.len().saturating_sub(rest.len())]))
    })
}

/// For health and reflection, whose streams may last. All that a caller sends there stays in its account.
pub async fn charge(request: Request, next: Next) -> Response {
    let account = request.extensions().get::<Account>().expect("every request has an account").clone();
    let keep = move |bytes: usize| {
        let mut lease = account.lease();
        lease
            .try_resize(bytes)
            .map(|()| lease.keep())
            .map_err(|shortage| Status::from(ApiError::from(shortage)))
    };
    if let Err(status) = keep(CALL_BYTES) {
        return status.into_http();
    }
    let charged = request.map(|body| {
        Body::from_stream(body.into_data_stream().map(move |chunk| {
            let chunk = chunk.map_err(|error| Status::from_error(error.into_inner()))?;
            keep(4 * chunk.len()).map(|()| chunk)
        }))
    });
    next.run(charged).await
}
