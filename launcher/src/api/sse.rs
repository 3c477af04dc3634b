//! Server-sent events.

use axum::response::{
    IntoResponse, Response,
    sse::{Event, KeepAlive, Sse},
};
use futures_util::{Stream, StreamExt};
use serde_json::Value;
use std::{convert::Infallible, time::Duration};

/// Comment lines keep proxies and clients from giving up on a stream that waits, through a restart too.
const COMMENT_EVERY: Duration = Duration::from_secs(5);

pub fn event(value: &Value) -> Event {
    // JSON allows these raw, but Python clients take them for line ends.
    let line = value
        .to_string()
        .replace('\u{85}', "\\u0085")
        .replace('\u{2028}', "\\u2028")
        .replace('\u{2029}', "\\u2029");
    Event::default().data(line)
}

pub fn respond(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    let stream =
        Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::new().interval(COMMENT_EVERY));
    ([("x-accel-buffering", "no")], stream).into_response()
}
