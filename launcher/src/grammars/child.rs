//! Inside a grammar's process: it compiles one request's grammar, holds the matchers of its answers, and validates them.

use super::{
    meter,
    wire::{self, HEADER_BYTES, Header, Kind, Question, SHORT_QUESTION_BYTES, Written},
};
use crate::text::{
    SpecialIds,
    grammar::{Compiler, Grammar, Matcher},
    schema::{Source, Validator},
    specification::Specification,
};
use serde::de::DeserializeOwned;
use std::{
    collections::HashMap,
    io::{self, Read, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    time::Instant,
};

/// What stays granted after compiling, so that a usual answer never has to wait for memory.
const RESERVE_BYTES: usize = 256 << 10;

/// What every grammar's process inherits.
pub struct Shared {
    pub compiler: Compiler,
    pub special_ids: SpecialIds,
}

pub struct State<'a> {
    shared: &'a Shared,
    specification: Specification,
    /// Between writing and compiling.
    grammar: Option<Grammar>,
    /// At the beginning of an answer.
    start: Option<Matcher>,
    answers: HashMap<usize, Matcher>,
    /// By the function's name.
    validators: HashMap<Option<String>, Option<Validator>>,
}

/// Returns when the launcher has gone.
pub fn serve(shared: &Shared, socket: &mut UnixStream) -> io::Result<()> {
    meter::start(socket.as_raw_fd())?;
    let mut state = State::new(shared, receive(socket)?);
    socket.write_all(&wire::frame(Kind::Reply, &[]))?;
    loop {
        let question = receive(socket)?;
        let is_compiling = matches!(question, Question::Compile);
        let reply = meter::timed(|| state.reply(question));
        if is_compiling {
            meter::shrink(RESERVE_BYTES);
        }
        socket.write_all(&reply)?;
    }
}

/// Nothing may be allocated while a question's bytes are in the socket, since the grant would arrive behind them.
fn receive<T: DeserializeOwned>(socket: &mut UnixStream) -> io::Result<T> {
    let mut header = [0; HEADER_BYTES];
    socket.read_exact(&mut header)?;
    let length = Header::decode(header).ok_or(io::ErrorKind::InvalidData)?.amount;
    let (mut short, mut long) = ([0; SHORT_QUESTION_BYTES], Vec::new());
    let payload = if length <= SHORT_QUESTION_BYTES {
        &mut short[..length]
    } else {
        long.resize(length, 0);
        meter::tell(Kind::Ready, 0);
        &mut long
    };
    socket.read_exact(payload)?;
    Ok(serde_json::from_slice(payload)?)
}

impl<'a> State<'a> {
    pub fn new(shared: &'a Shared, specification: Specification) -> Self {
        let (grammar, start, answers, validators) = Default::default();
        Self { shared, specification, grammar, start, answers, validators }
    }

    /// Gives a whole frame.
    pub fn reply(&mut self, question: Question) -> Vec<u8> {
        let mask = match question {
            Question::Write(width) => {
                return match self.specification.grammar(&self.shared.special_ids, width) {
                    Ok((grammar, argument_types)) => {
                        let has_fallback = self.grammar.insert(grammar).has_fallback();
                        wire::frame(Kind::Reply, &wire::json(&Written { has_fallback, argument_types }))
                    }
                    Err(flaw) => wire::frame(Kind::Flaw, &wire::json(&flaw)),
                };
            }
            Question::Compile => {
                let compiled =
                    self.shared.compiler.compile(self.grammar.take().expect("it has been written"));
                compiled.map(|matcher| self.start.insert(matcher).mask())
            }
            Question::Advance { answer, tokens } => self.matcher(answer).advance(&tokens),
            Question::Drafts { answer, tokens, within } => {
                let deadline = Instant::now() + within;
                let mut masks = self.matcher(answer).masks_after_drafts(&tokens);
                let timely = std::iter::from_fn(|| (Instant::now() < deadline).then(|| masks.next())?);
                timely.collect::<Result<Vec<_>, _>>().map(|masks| masks.concat().into())
            }
            Question::Validate { function, json } => {
                let build = |function: &Option<String>| {
                    self.specification.source(function.as_deref()).map(Source::validator)
                };
                let validator = self.validators.entry(function).or_insert_with_key(build);
                let violation = validator.as_ref().and_then(|validator| validator.violation(&json));
                return wire::frame(Kind::Reply, &wire::json(&violation));
            }
        };
        match mask {
            Ok(mask) => wire::frame(Kind::Reply, &mask),
            Err(cause) => wire::frame(Kind::Failure, cause.as_bytes()),
        }
    }

    fn matcher(&mut self, answer: usize) -> &mut Matcher {
        let start = self.start.as_ref().expect("it has been compiled");
        self.answers.entry(answer).or_insert_with(|| start.sibling())
    }
}
