//! Checks a finished reply against what a grammar cannot enforce, such as `uniqueItems` or `not`.

use crate::{grammars::Compiled, text::format::CallEvent};
use std::{mem::take, sync::Arc};
use tracing::warn;

#[derive(Default)]
pub struct Verdict {
    /// The request's last verdict ends the grammar's process.
    grammar: Option<Arc<Compiled>>,
    /// The answer so far, if it has a schema to fit where it calls nothing.
    answer: Option<String>,
    /// The name and the arguments of each finished call.
    calls: Vec<(String, String)>,
    has_broken_call: bool,
}

impl Verdict {
    pub fn new(grammar: Option<Arc<Compiled>>, has_schema: bool) -> Self {
        Self { grammar, answer: has_schema.then(String::new), ..Self::default() }
    }

    pub fn follow(&mut self, text: &str, calls: &[CallEvent]) {
        if let Some(answer) = &mut self.answer {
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
    pub async fn is_valid(&mut self) -> bool {
        let violation = take(self).violation().await;
        violation
            .inspect(|cause| warn!("A reply does not fit its schema, and so ends as `length`: {cause}"))
            .is_none()
    }

    async fn violation(self) -> Option<String> {
        if self.has_broken_call {
            return Some("a call is malformed".into());
        }
        let grammar = self.grammar?;
        let answer = self.answer.filter(|_| self.calls.is_empty()).map(|answer| (None, answer));
        let calls = self.calls.into_iter().map(|(name, arguments)| (Some(name), arguments));
        for (function, json) in Vec::from_iter(calls.chain(answer)) {
            match grammar.violation(function, json).await {
                Ok(None) => {}
                Ok(violation) => return violation,
                Err(stop) => return Some(format!("it cannot be checked, since {stop}")),
            }
        }
        None
    }
}
