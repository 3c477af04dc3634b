//! What a request asks of its reply, and the grammar that comes of it.

use super::{
    Grammar, SpecialIds,
    format::ReplyRules,
    gbnf,
    lark::Lark,
    schema::{ArgumentTypes, Notation, Source},
};
use serde::{Deserialize, Serialize};
use std::rc::Rc;

#[derive(Serialize, Deserialize)]
pub enum AnswerFormat {
    Regex(String),
    Gbnf(String),
    Json(Source),
}

/// It has an answer's format, a conversation's rules, or both.
#[derive(Serialize, Deserialize)]
pub struct Specification {
    pub answer: Option<AnswerFormat>,
    pub reply: Option<ReplyRules>,
}

/// How much a grammar leaves to the validation. Each admits all that those before it do.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Width {
    Exact,
    /// Without patterns and bounds.
    Fallback,
    /// Also with any arguments for each tool that is not strict.
    AnyArguments,
}

/// Why there can be no grammar. The cause goes on from "cannot be enforced: ".
#[derive(Debug, Serialize, Deserialize)]
pub enum Flaw {
    InAnswerFormat(String),
    InTools(String),
}

pub(super) fn in_function(name: &str, cause: &str) -> String {
    format!("in `{}`, {cause}", &name[..name.floor_char_boundary(80)])
}

impl Specification {
    /// Whether the answer's format is one that says every character, white space included.
    pub fn is_free_form(&self) -> bool {
        matches!(self.answer, Some(AnswerFormat::Regex(_) | AnswerFormat::Gbnf(_)))
    }

    pub fn has_lenient_tools(&self) -> bool {
        self.functions().any(|(_, source)| !source.strict)
    }

    /// The schema of this function's arguments, or else that of the answer.
    pub fn source(&self, function: Option<&str>) -> Option<&Source> {
        match (function, &self.answer) {
            (Some(function), _) => {
                self.functions().find(|(name, _)| *name == function).map(|(_, source)| source)
            }
            (None, Some(AnswerFormat::Json(source))) => Some(source),
            (None, _) => None,
        }
    }

    fn functions(&self) -> impl Iterator<Item = (&String, &Source)> {
        self.reply.iter().flat_map(ReplyRules::functions)
    }

    /// Also gives the types of each function's arguments, if the reader needs them.
    pub fn grammar(
        &self,
        special_ids: &SpecialIds,
        width: Width,
    ) -> Result<(Grammar, Vec<ArgumentTypes>), Flaw> {
        let mut lark = Lark::new(special_ids);
        let reply = self.reply.as_ref().filter(|reply| self.answer.is_none() || !reply.is_bare());
        let answer = match (&self.answer, reply) {
            (Some(AnswerFormat::Regex(pattern)), None) => {
                return Ok((Grammar::Regex(pattern.clone()), Vec::new()));
            }
            // The reader would take a line end in front for the last marker's.
            (Some(AnswerFormat::Regex(pattern)), Some(_)) => {
                Some(lark.terminal(format!(r"/{}/ & ~/\n(.|\n)*/", llguidance::regex_to_lark(pattern, ""))))
            }
            (Some(AnswerFormat::Gbnf(grammar)), _) => {
                Some(gbnf::rule(&mut lark, grammar).map_err(Flaw::InAnswerFormat)?)
            }
            (Some(AnswerFormat::Json(source)), _) => {
                Some(source.compile().map_err(Flaw::InAnswerFormat)?.rule(&mut lark, &Notation::Json))
            }
            (None, _) => None,
        };
        let mut types = Vec::new();
        let grammar = match reply {
            None => lark.finish(&answer.expect("a specification asks for something")),
            Some(reply) => {
                let mut schemas = Vec::new();
                let any = Rc::new(Source::any_arguments().compile().expect("it is valid"));
                for (name, source) in reply.functions() {
                    let is_dropped = width == Width::AnyArguments && !source.strict;
                    let schema = if is_dropped { source.types_only().compile() } else { source.compile() };
                    let schema = schema.map_err(|cause| Flaw::InTools(in_function(name, &cause)))?;
                    types.extend(reply.needs_types().then(|| schema.argument_types()));
                    schemas.push(if is_dropped { any.clone() } else { Rc::new(schema) });
                }
                let is_regex = self.is_free_form();
                reply.grammar(lark, answer, is_regex, &schemas).map_err(Flaw::InTools)?
            }
        };
        Ok((if width == Width::Exact { grammar } else { grammar.widened() }, types))
    }
}
