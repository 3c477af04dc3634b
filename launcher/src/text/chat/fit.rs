//! Rearranges a conversation so that a template drops and refuses no part of it. Whatever a template can take
//! is left as it is, and so renders as it does in transformers.

use super::history::result_as_text;
use crate::text::{
    conversation::{Call, Message, Part, Role},
    format::ReplyFormat,
};
use std::collections::VecDeque;

/// What a template was seen to write in full.
#[derive(Clone, Debug)]
pub struct Abilities {
    /// The messages before the last.
    pub history: bool,
    pub system: bool,
    /// Mistral's older templates write the system message only if the last message is the user's.
    pub system_in_any_turn: bool,
    pub developer: bool,
    pub several_systems: bool,
    /// A system message after the conversation has begun.
    pub late_system: bool,
    /// Two messages of one role in a row.
    pub repeated_roles: bool,
    pub assistant_first: bool,
    /// Llama 3's template puts the tools in the first message, and takes that for the user's.
    pub assistant_first_with_tools: bool,
    /// A conversation in which the user has no message.
    pub without_user: bool,
    pub empty_answers: bool,
    pub lists_tools: bool,
    pub calls: bool,
    /// Calls and results are written only if the request has tools.
    pub calls_need_tools: bool,
    /// Several calls in one message.
    pub parallel_calls: bool,
    pub text_beside_calls: TextBesideCalls,
    /// Thinking, text and a call in one message.
    pub thinking_beside_both: bool,
    pub results: bool,
    pub user_after_result: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TextBesideCalls {
    Kept,
    InOwnMessage,
    Lost,
}

impl Abilities {
    /// What is left of these in a request with tools, or in one without.
    pub fn for_request(&self, has_tools: bool) -> Self {
        let shows_calls = has_tools || !self.calls_need_tools;
        Self {
            calls: self.calls && shows_calls,
            results: self.results && shows_calls,
            assistant_first: self.assistant_first && (!has_tools || self.assistant_first_with_tools),
            ..self.clone()
        }
    }

    /// Each result must follow its call's message. An error says what the template would drop.
    pub fn fit(&self, messages: Vec<Message>, format: &ReplyFormat) -> Result<Vec<Message>, String> {
        let messages = self.write_unshown_calls(messages, format);
        let mut messages = self.take_turns(self.place_instructions(messages));
        if !self.without_user && !messages.iter().any(|message| message.role == Role::User) {
            let instructions = messages.iter().take_while(|message| message.role.is_instruction()).count();
            messages.insert(instructions, Message::with_text(Role::User, ""));
        }
        if !self.history && messages.iter().filter(|message| !message.role.is_instruction()).count() > 1 {
            return Err("it writes only one message, and would drop the others".into());
        }
        Ok(messages.chunk_by(|_, next| next.role.is_tool()).flat_map(|turn| self.split_turn(turn)).collect())
    }

    /// Calls that the template would drop become text in the model's own format, and results the user's text.
    fn write_unshown_calls(&self, messages: Vec<Message>, format: &ReplyFormat) -> Vec<Message> {
        let (mut fitted, mut keeps_results, mut follows_result) =
            (Vec::<Message>::new(), self.results, false);
        let (mut messages, mut open_calls) = (messages.into_iter().peekable(), VecDeque::<Call>::new());
        while let Some(mut message) = messages.next() {
            let is_result = message.role.is_tool();
            if message.has_calls() {
                let loses_text =
                    self.text_beside_calls == TextBesideCalls::Lost && !message.text().trim().is_empty();
                keeps_results = self.results && !(self.calls && loses_text);
                // The user has interrupted, and the template would miss an answer between the user's messages.
                let is_abandoned =
                    !self.user_after_result && messages.peek().is_some_and(|next| next.role == Role::User);
                open_calls = message.calls().cloned().collect();
                if !self.calls || loses_text || is_abandoned {
                    let calls = format.write_calls(message.calls());
                    message.parts.retain(|part| !matches!(part, Part::Call(_)));
                    message.parts.push(Part::Text(calls));
                }
            } else if let (Role::Tool { call_id }, false) = (&message.role, keeps_results) {
                // Results come in the order of their calls, though a call may have none.
                let call = std::iter::from_fn(|| open_calls.pop_front()).find(|call| call.id == *call_id);
                message = result_as_text(message, call.as_ref());
            }
            let can_follow_result = keeps_results && self.user_after_result;
            match fitted.last_mut() {
                Some(result) if follows_result && message.role == Role::User && !can_follow_result => {
                    result.absorb(message)
                }
                _ => {
                    fitted.push(message);
                    follows_result = is_result;
                }
            }
        }
        fitted
    }

    fn place_instructions(&self, messages: Vec<Message>) -> Vec<Message> {
        let (mut fitted, mut has_begun) = (Vec::<Message>::new(), false);
        for mut message in messages {
            if message.role == Role::Developer && !self.developer {
                message.role = Role::System;
            }
            has_begun |= !message.role.is_instruction();
            let has_own_place =
                if has_begun { self.late_system } else { self.several_systems && self.system };
            match fitted.last_mut() {
                // Joining the message before it keeps a tool loop one turn, and the prompt's prefix the same.
                Some(last) if message.role.is_instruction() && !has_own_place => match last.role {
                    Role::Assistant => fitted.push(Message { role: Role::User, ..message }),
                    _ => last.absorb(message),
                },
                _ => fitted.push(message),
            }
        }
        let is_user = |message: &Message| message.role == Role::User;
        let bearer = match fitted.last() {
            _ if !fitted.first().is_some_and(|first| first.role.is_instruction()) => return fitted,
            _ if !self.system => Some(1).filter(|&second| fitted.get(second).is_some_and(is_user)),
            Some(last) if !self.system_in_any_turn && !is_user(last) => fitted.iter().rposition(is_user),
            _ => return fitted,
        };
        match bearer {
            Some(bearer) => {
                let instructions = fitted.remove(0).text();
                fitted[bearer - 1].prepend(instructions);
            }
            None => fitted[0].role = Role::User,
        }
        fitted
    }

    fn take_turns(&self, messages: Vec<Message>) -> Vec<Message> {
        let (mut fitted, count) = (Vec::<Message>::new(), messages.len());
        for (index, message) in messages.into_iter().enumerate() {
            let is_assistant = message.role == Role::Assistant;
            if is_assistant
                && !self.empty_answers
                && index + 1 < count
                && !message.has_calls()
                && message.text().is_empty()
            {
                continue;
            }
            if is_assistant
                && !self.assistant_first
                && fitted.iter().rev().all(|earlier| earlier.role.is_instruction())
            {
                fitted.push(Message::with_text(Role::User, ""));
            }
            let must_alternate = !self.repeated_roles && (is_assistant || message.role == Role::User);
            match fitted.last_mut() {
                Some(last) if must_alternate && last.role == message.role => last.absorb(message),
                _ => fitted.push(message),
            }
        }
        fitted
    }

    /// Spreads an assistant's message and its results over as many messages as the template needs.
    fn split_turn(&self, turn: &[Message]) -> Vec<Message> {
        let (mut first, mut results) = (turn[0].clone(), turn[1..].iter().cloned().peekable());
        let (text, thinking) = (first.text(), first.thinking());
        let mut messages = Vec::new();
        if first.has_calls() && !text.trim().is_empty() {
            if self.text_beside_calls == TextBesideCalls::InOwnMessage {
                first.parts.retain(|part| !matches!(part, Part::Text(_)));
                messages.push(Message::with_text(Role::Assistant, text));
            } else if !self.thinking_beside_both && !thinking.is_empty() {
                // gpt-oss's template shows either as analysis, and refuses to be given both.
                first.parts.retain(|part| matches!(part, Part::Call(_)));
                first.parts.insert(0, Part::Text(format!("{thinking}\n{text}")));
            }
        }
        let calls: Vec<_> = first
            .parts
            .extract_if(.., |part| !self.parallel_calls && matches!(part, Part::Call(_)))
            .collect();
        let mut next = Some(first);
        for part in calls {
            let Part::Call(call) = &part else { continue };
            let role = Role::Tool { call_id: call.id.clone() };
            let mut message = next.take().unwrap_or_else(|| Message::new(Role::Assistant, Vec::new()));
            message.parts.push(part);
            messages.push(message);
            messages.extend(results.next_if(|result| result.role == role));
        }
        messages.into_iter().chain(next).chain(results).collect()
    }
}
