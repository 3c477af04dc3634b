//! Server-sent events.

use axum::response::{
    IntoResponse, Response,
    sse::{Event, KeepAlive, Sse},
};
use futures_util::{Stream, StreamExt};
use serde::Serialize;
use std::{convert::Infallible, time::Duration};

/// Comment lines keep proxies and clients from giving up on a stream that waits, through a restart too.
const COMMENT_EVERY: Duration = Duration::from_secs(5);

pub fn event(value: &impl Serialize) -> Event {
    Event::default().data(crate::text::json_line(value))
}

pub fn respond(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    let stream =
        Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::new().interval(COMMENT_EVERY));
    ([("x-accel-buffering", "no")], stream).into_response()
}

/// An event that is named by its `type`.
pub fn typed_event(value: &serde_json::Value) -> Event {
    Event::default().event(value["type"].as_str().unwrap_or("message")).data(crate::text::json_line(value))
}
