//! Checks a finished reply against what a grammar cannot enforce, such as `uniqueItems` or `not`.

use super::error::Result;
use crate::text::{
    format::{CallEvent, ExpectedReply},
    schema::Schema,
};
use std::{mem::take, sync::Arc};
use tracing::warn;

#[derive(Default)]
pub struct Verdict {
    /// The schema of an answer that calls nothing, and that answer so far.
    format: Option<(Arc<Schema>, String)>,
    expected: Option<ExpectedReply>,
    /// The name and the arguments of each finished call.
    calls: Vec<(String, String)>,
    has_broken_call: bool,
}

impl Verdict {
    pub fn new(format: Option<Arc<Schema>>, expected: Option<ExpectedReply>) -> Self {
        Self { format: format.map(|schema| (schema, String::new())), expected, ..Self::default() }
    }

    pub fn follow(&mut self, text: &str, calls: &[CallEvent]) {
        if let Some((_, answer)) = &mut self.format {
            *answer += text;
        }
        for event in calls {
            match event {
                CallEvent::Ended { name, arguments } => self.calls.push((name.clone(), arguments.clone())),
                CallEvent::BrokeOff { .. } => self.has_broken_call = true,
                CallEvent::Began { .. } | CallEvent::Arguments(_) => {}
            }
        }
    }

    /// Call it once, when the model has ended its reply.
    pub async fn is_valid(&mut self) -> Result<bool> {
        let verdict = take(self);
        if verdict.format.is_none() && verdict.calls.is_empty() && !verdict.has_broken_call {
            return Ok(true);
        }
        let violation = tokio::task::spawn_blocking(move || verdict.violation()).await.unwrap_or_default();
        Ok(violation
            .inspect(|cause| warn!("A reply does not fit its schema, and so ends as `length`: {cause}"))
            .is_none())
    }

    fn violation(&self) -> Option<String> {
        match (&self.format, &self.expected) {
            _ if self.has_broken_call => Some("a call is malformed".into()),
            (Some((schema, answer)), _) if self.calls.is_empty() => schema.violation(answer),
            (_, expected) => {
                self.calls.iter().find_map(|(name, arguments)| expected.as_ref()?.violation(name, arguments))
            }
        }
    }
}
