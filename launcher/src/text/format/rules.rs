//! The grammar of a reply: free thinking, then an answer in the requested format or calls that fit their schemas.
//!
//! There is a rule for each phase of the reader, and it leaves by the same markers. llguidance's lexer takes
//! the longest match and never goes back, which shapes these rules in two ways. Fixed text is spelled one
//! character to a lexeme, so that the parser decides between alternatives. And a marker that ends free text is
//! one lexeme with that text.

use super::{
    Arguments, Callable, ExpectedReply, Opening, Reach, Syntax, argument_rules,
    expected::Phase,
    matcher::MAX_ID,
    pattern::{Atom, Pattern},
};
use crate::text::{
    Grammar,
    lark::{Lark, NOTHING, TEXT, either, quoted},
    schema::{Schema, Source},
    specification::in_function,
};
use serde::{Deserialize, Serialize};
use std::{
    collections::{HashMap, hash_map::Entry},
    rc::Rc,
};

/// The white space that any gap may hold. Left unbounded, a model could write it until its tokens run out.
const MIN_SPACE_BOUND: usize = 10;
const BLANK: &str = r"/[ \t\n]{0,24}/";
const LINE_START: &str = r"((TEXT /\n/)? /[ \t]{0,24}/)";
/// Until a call's name has come, the arguments of all functions are followed at once. With more functions
/// than this, the name must come first.
const MAX_FUNCTIONS_NAMED_LAST: usize = 16;

/// All of an [`ExpectedReply`] that its grammar is made from.
#[derive(Serialize, Deserialize)]
pub struct ReplyRules {
    syntax: Syntax,
    phase: Phase,
    may_think: bool,
    callable: Option<Callable>,
}

impl ExpectedReply {
    pub fn rules(&self) -> ReplyRules {
        let (syntax, callable) = (self.format.syntax.clone(), self.callable.as_deref().cloned());
        ReplyRules { syntax, phase: self.phase, may_think: self.may_think(), callable }
    }
}

impl ReplyRules {
    /// Whether a reply is just its answer, with no marker around it and no call in its place.
    pub fn is_bare(&self) -> bool {
        let content = &self.syntax.content;
        self.callable.is_none() && !self.may_think && content.open.is_blank() && content.close.is_blank()
    }

    /// Whether the reader needs the schemas to tell the types of arguments.
    pub fn needs_types(&self) -> bool {
        matches!(self.syntax.calls.arguments, Arguments::Pairs(_))
    }

    /// Each function's name, and the schema of its arguments.
    pub fn functions(&self) -> impl Iterator<Item = (&String, &Source)> {
        self.callable.iter().flat_map(|callable| callable.names.iter().zip(&callable.schemas))
    }

    /// `answer` is the expression for an answer that calls nothing, and `schemas` has one for each function.
    /// An error goes on from "cannot be enforced: ".
    pub fn grammar(
        &self,
        mut lark: Lark,
        answer: Option<String>,
        is_regex: bool,
        schemas: &[Rc<Schema>],
    ) -> Result<Grammar, String> {
        let (format, callable) = (&self.syntax, self.callable.as_ref());
        let calls =
            callable.map(|callable| CallRules::new(&mut lark, format, callable, schemas)).transpose()?;
        let must_call = callable.is_some_and(|callable| callable.is_required);
        let is_free = answer.is_none() && !must_call;
        let answer = answer.filter(|_| !must_call);
        let mut rules = Rules { lark, format, calls, answer, is_free, is_regex, phases: HashMap::new() };
        let start = rules.phase(self.phase, false);
        Ok(rules.lark.finish(&start))
    }
}

struct CallRules {
    /// For each shape, the rule from a first call's name to the end of the reply. Absent if it is not allowed.
    from_name: Vec<Option<String>>,
    /// A terminal for any text that begins with a function's name, as a call goes on from it.
    named: String,
}

impl CallRules {
    fn new(
        lark: &mut Lark,
        format: &Syntax,
        callable: &Callable,
        schemas: &[Rc<Schema>],
    ) -> Result<Self, String> {
        let calls = &format.calls;
        let (mut from_name, mut whole_calls, mut followers) = (Vec::new(), Vec::new(), Vec::new());
        // Functions that share a schema share its rules.
        let mut written = HashMap::new();
        for (index, shape) in calls.shapes.iter().enumerate() {
            let (before_name, rest) = shape.split_head();
            if rest.0.is_empty() && index > 0 && callable.names.len() > MAX_FUNCTIONS_NAMED_LAST {
                from_name.push(None);
                continue;
            }
            let mut each = Vec::new();
            for (name, schema) in callable.names.iter().zip(schemas) {
                let tail = sequence(lark, &shape.tail.0, &quoted(name));
                let arguments = match written.entry((Rc::as_ptr(schema), tail)) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) => {
                        let rule = argument_rules::rule(lark, calls, schema, &entry.key().1);
                        entry.insert(rule.map_err(|cause| in_function(name, &cause))?)
                    }
                };
                each.push(format!("{} {arguments}", sequence(lark, &rest.0, &quoted(name))));
            }
            let rule = lark.rule(each.join(" | "));
            whole_calls.push(format!("{} {rule}", sequence(lark, &before_name.0, "")));
            from_name.push(Some(rule));
            followers.extend(
                rest.0.split_first().map(|(_, after)| argument_rules::followers(calls, shape, after)),
            );
        }
        let later_calls = match &calls.separator {
            Some(separator) if callable.parallel => {
                format!("({} {})*", sequence(lark, &separator.0, ""), either(&whole_calls))
            }
            _ => String::new(),
        };
        let close = sequence(lark, &calls.close.0, "");
        let ending = lark.rule(format!("{later_calls} {close}"));
        let names = either(&Vec::from_iter(callable.names.iter().map(|name| quoted(name))));
        Ok(Self {
            from_name: from_name.into_iter().map(|rule| Some(format!("{} {ending}", rule?))).collect(),
            named: lark.terminal(format!("{names} {} {TEXT}", one_of_characters(&followers.concat()))),
        })
    }
}

struct Rules<'a> {
    lark: Lark<'a>,
    format: &'a Syntax,
    calls: Option<CallRules>,
    /// The rule of an answer that has a format.
    answer: Option<String>,
    /// Whether the answer may be any text.
    is_free: bool,
    is_regex: bool,
    phases: HashMap<(Phase, bool), String>,
}

impl Rules<'_> {
    /// The rule from here to the end of the reply. With `unless_named`, its text does not begin with a
    /// function's name: the text before it looked like the start of a call, and the name would make it one.
    fn phase(&mut self, phase: Phase, unless_named: bool) -> String {
        if let Some(name) = self.phases.get(&(phase, unless_named)) {
            return name.clone();
        }
        let name = self.lark.new_name("phase");
        self.phases.insert((phase, unless_named), name.clone());
        let alternatives = match phase {
            Phase::Thinking => self.text(phase, unless_named),
            _ if !self.is_free => self.without_free_text(phase),
            Phase::Content => self.text(phase, unless_named),
            Phase::Start | Phase::Between => self.before_text(phase),
        };
        self.lark.define(&name, &alternatives.join(" | "));
        name
    }

    /// Free text, up to the end of the reply or to whatever leaves this phase.
    fn text(&mut self, phase: Phase, unless_named: bool) -> Vec<String> {
        let mut alternatives = Vec::new();
        if self.is_free {
            let text = self.excluding_names(TEXT, unless_named);
            alternatives.push(self.lark.terminal(text));
        }
        alternatives.extend(self.markers(phase, TEXT, unless_named));
        for (opening, rest) in self.openings(|reach| reach >= phase.reach()) {
            let prefix = &opening.prefix.0;
            alternatives.push(self.opening(&opening, &rest, phase, unless_named));
            // A tag that begins a line of the answer is meant as a call, whatever follows it.
            let is_plain_tag = opening.prefix.starts_with_tag() && !prefix.iter().any(Atom::is_token);
            let begins_marker = |(marker, _): &(&Pattern, Phase)| {
                marker.flatten().iter().any(|path| path.first() == prefix.first())
            };
            if phase == Phase::Content
                && is_plain_tag
                && !self.format.markers(Phase::Start).iter().any(begins_marker)
            {
                let (tag, after) = prefix.split_at(if prefix[0].is_marker() { 1 } else { prefix.len() });
                let entry = self.entry(LINE_START, tag, unless_named);
                alternatives.push(format!("{entry} {} {rest}", sequence(&mut self.lark, after, "")));
            }
        }
        alternatives
    }

    /// Where free text may begin, or what only counts in front of it.
    fn before_text(&mut self, phase: Phase) -> Vec<String> {
        let mut alternatives = self.markers(phase, BLANK, false);
        let mut begins_with_name = false;
        for (opening, rest) in self.openings(|reach| reach == Reach::Start) {
            if opening.prefix.is_blank() {
                begins_with_name = true;
                alternatives.push(rest);
            } else {
                alternatives.push(self.opening(&opening, &rest, phase, false));
            }
        }
        alternatives.push(self.phase(Phase::Content, begins_with_name));
        alternatives
    }

    /// Where only an answer in its format can come, or a call.
    fn without_free_text(&mut self, phase: Phase) -> Vec<String> {
        let format = self.format;
        let mut bodies = Vec::new();
        for (opening, rest) in self.openings(|reach| reach >= phase.reach()) {
            let prefix = Pattern::concat(&[&Pattern(vec![Atom::space()]), &opening.prefix]);
            bodies.push(format!("{} {rest}", sequence(&mut self.lark, &prefix.0, "")));
        }
        if let Some(answer) = self.answer.clone() {
            let close = Pattern::concat(&[&Pattern(vec![Atom::space()]), &format.content.close]);
            let close = if close.is_blank() {
                String::new()
            } else {
                sequence(&mut self.lark, &close.or_nothing().0, "")
            };
            let line_ends = r"/\n{1,2}/?";
            bodies.push(format!("{} {answer} {close}", if phase == Phase::Between { line_ends } else { "" }));
            if phase != Phase::Content && !format.content.open.is_blank() {
                bodies.push(format!("{} {line_ends} {answer} {close}", self.marker(&format.content.open)));
            }
        }
        if bodies.is_empty() {
            return self.without_free_text(Phase::Between);
        }
        let mut alternatives = vec![self.lark.rule(bodies.join(" | "))];
        if phase == Phase::Between && !format.header.is_blank() {
            alternatives.push(format!("{} {}", self.marker(&format.header), alternatives[0]));
        }
        if let Some(thinking) = format.thinking.as_ref().filter(|_| phase == Phase::Start) {
            for (marker, next) in [(&thinking.open, Phase::Thinking), (&thinking.close, Phase::Between)] {
                alternatives.push(format!("{} {}", self.marker(marker), self.phase(next, false)));
            }
        }
        alternatives
    }

    /// A marker where there is no free text. Beside a regex, whose one lexeme would swallow single characters,
    /// it is one lexeme too.
    fn marker(&mut self, pattern: &Pattern) -> String {
        if self.is_regex {
            either(&Vec::from_iter(pattern.flatten().iter().map(|path| self.entry(BLANK, &path.0, false))))
        } else {
            sequence(&mut self.lark, &Pattern::concat(&[&Pattern(vec![Atom::space()]), pattern]).0, "")
        }
    }

    /// The markers that end this phase, each after text that fits `lead`, and with all that follows it.
    fn markers(&mut self, phase: Phase, lead: &str, unless_named: bool) -> Vec<String> {
        let mut alternatives = Vec::new();
        for (pattern, next) in self.format.markers(phase) {
            let next = self.phase(next, false);
            for path in pattern.flatten() {
                alternatives.push(format!("{} {next}", self.entry(lead, &path.0, unless_named)));
            }
        }
        alternatives
    }

    /// The openings with such a reach, each with the rule for all that follows its prefix.
    fn openings(&self, wanted: impl Fn(Reach) -> bool) -> Vec<(Opening, String)> {
        let Some(calls) = &self.calls else { return Vec::new() };
        let openings = self.format.openings.iter().filter(|opening| wanted(opening.reach));
        openings
            .filter_map(|opening| Some((opening.clone(), calls.from_name[opening.shape].clone()?)))
            .collect()
    }

    /// An opening after free text. One of plain text begins a call only if a function's name follows it.
    /// Otherwise the text goes on, or a marker that begins in the same way.
    fn opening(&mut self, opening: &Opening, rest: &str, phase: Phase, unless_named: bool) -> String {
        let (lead, text) = match phase {
            Phase::Start | Phase::Between => (BLANK, Phase::Content),
            _ => (TEXT, phase),
        };
        let mut prefix = opening.prefix.0.clone();
        if prefix.iter().any(Atom::is_token) || opening.head == opening.prefix {
            return format!("{} {rest}", self.entry(lead, &prefix, unless_named));
        }
        let mut continuations = vec![rest.to_owned(), self.phase(text, true)];
        for (marker, next) in self.format.markers(phase) {
            for remainder in marker.flatten().iter().filter_map(|path| path.strip_prefix(&opening.prefix)) {
                continuations.push(format!(
                    "{} {}",
                    self.entry(r#""""#, &remainder.0, false),
                    self.phase(next, false)
                ));
            }
        }
        // The name has to come at once, so white space in front of it is as the template writes it.
        while let Some(Atom::Space(written)) = prefix.pop_if(|last| last.is_space()) {
            prefix.extend((!written.is_empty()).then_some(Atom::Text(written)));
        }
        format!("{} {}", self.entry(lead, &prefix, unless_named), either(&continuations))
    }

    /// Text that fits `lead`, and then the atoms, which have no alternatives.
    fn entry(&mut self, lead: &str, atoms: &[Atom], unless_named: bool) -> String {
        let token = atoms.iter().position(Atom::is_token);
        let last_solid = atoms.iter().rposition(|atom| !atom.is_space()).map_or(0, |last| last + 1);
        let (plain, rest) = atoms.split_at(token.unwrap_or(last_solid));
        let body = self.excluding_names(&format!("{lead} {}", regex(plain)), unless_named);
        // A special token ends a lexeme by itself. Plain text has to, at its first match.
        let lexeme = if token.is_some() { self.lark.terminal(body) } else { self.lark.lazy(body) };
        format!("{lexeme} {}", sequence(&mut self.lark, rest, ""))
    }

    fn excluding_names(&self, body: &str, unless_named: bool) -> String {
        match &self.calls {
            Some(calls) if unless_named => format!("({body}) & ~{}", calls.named),
            _ => body.into(),
        }
    }
}

/// An expression for the atoms. `filler` is the expression for the name or the key among them.
pub(super) fn sequence(lark: &mut Lark, atoms: &[Atom], filler: &str) -> String {
    let mut parts = Vec::new();
    // What lies between two fillers is the same for every function, and becomes one rule that they share.
    for run in atoms.split_inclusive(|atom| matches!(atom, Atom::Name | Atom::Key)) {
        let has_filler = matches!(run.last(), Some(Atom::Name | Atom::Key));
        let fixed = &run[..run.len() - usize::from(has_filler)];
        let fixed: Vec<_> = fixed.iter().map(|atom| expression(lark, atom, filler)).collect();
        let fixed = fixed.join(" ");
        parts.extend((!fixed.trim().is_empty()).then(|| lark.rule(fixed)));
        parts.extend(has_filler.then(|| filler.into()));
    }
    parts.join(" ")
}

fn expression(lark: &mut Lark, atom: &Atom, filler: &str) -> String {
    match atom {
        // A JSON answer beside the calls has each key as one lexeme, and would win over its characters.
        Atom::Text(text) if text.len() > 2 && text.starts_with('"') => quoted(text),
        Atom::Text(text) => {
            Vec::from_iter(text.chars().map(|character| quoted(&character.to_string()))).join(" ")
        }
        Atom::Token(id, _) => format!("<[{id}]>"),
        Atom::Space(written) => format!("{}?", lark.terminal(space(written, 1))),
        Atom::Name | Atom::Key => filler.into(),
        Atom::Id => lark.terminal(regex(&[Atom::Id])),
        Atom::Either(alternatives) => {
            let all: Vec<_> =
                alternatives.iter().map(|alternative| sequence(lark, &alternative.0, filler)).collect();
            let (empty, solid): (Vec<_>, Vec<_>) = all.into_iter().partition(String::is_empty);
            if solid.is_empty() {
                String::new()
            } else {
                either(&solid) + if empty.is_empty() { "" } else { "?" }
            }
        }
    }
}

/// The body of a terminal for atoms that have no special token.
pub(super) fn regex(atoms: &[Atom]) -> String {
    let part = |atom: &Atom| match atom {
        Atom::Text(text) | Atom::Token(_, text) => quoted(text),
        Atom::Space(written) => space(written, 0),
        Atom::Id => format!("/[A-Za-z0-9_-]{{1,{MAX_ID}}}/"),
        Atom::Name | Atom::Key => r#"/[^<>"\n]{1,128}/"#.into(),
        Atom::Either(alternatives) => {
            either(&Vec::from_iter(alternatives.iter().map(|one| format!(r#""" {}"#, regex(&one.0)))))
        }
    };
    Vec::from_iter(atoms.iter().map(part)).join(" ")
}

fn space(written: &str, min: usize) -> String {
    format!(r"/[ \t\n]{{{min},{}}}/", MIN_SPACE_BOUND.max(written.len() + 2))
}

/// The body of a terminal.
pub(super) fn one_of_characters(characters: &[char]) -> String {
    let each = characters.iter().map(|character| quoted(&character.to_string()));
    either(&Vec::from_iter(each.chain([NOTHING.into()])))
}
