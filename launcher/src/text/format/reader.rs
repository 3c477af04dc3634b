//! Splits a reply into thinking, text and calls as it arrives. Where it is cut makes no difference.

use super::{
    ExpectedReply, Reach, Symbol,
    call_reader::{self, CallReader, Progress},
    expected::Phase,
    matcher::{Input, MAX_SPACE, Match, Outcome, longest},
    pattern::{Atom, Pattern},
};
use std::mem::take;

/// What has become certain. Thinking comes before text, and text before calls.
#[derive(Debug, Default)]
pub struct Reading {
    pub thought: String,
    pub text: String,
    pub calls: Vec<CallEvent>,
    /// How many tokens have now turned out to be thinking, its markers included.
    pub thought_tokens: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CallEvent {
    Began {
        name: String,
    },
    /// More of the arguments, which join to a JSON object.
    Arguments(String),
    Ended {
        name: String,
        arguments: String,
    },
    /// The call broke off, mostly because the tokens ran out. This is all of it as the model wrote it.
    BrokeOff {
        text: String,
    },
}

#[derive(Clone)]
enum State {
    Text(Phase),
    Call(Box<CallReader>),
    AfterCall,
}

/// What a pattern leads to.
#[derive(Clone, Copy)]
enum Exit {
    To(Phase),
    /// A call of the shape with this index.
    Call(usize),
    /// The end of the calls.
    Close,
}

#[derive(Clone)]
pub struct Reader {
    expected: ExpectedReply,
    state: State,
    /// What may be the start of a marker, and so cannot be passed on yet.
    held: Vec<Symbol>,
    /// White space that counts only if more thinking or text follows it.
    pause: String,
    has_thought: bool,
    /// Whether line ends now belong to the marker before them.
    follows_marker: bool,
    /// Tokens that may yet turn out to open the thinking.
    unplaced_tokens: usize,
}

impl Reader {
    pub(super) fn new(expected: ExpectedReply) -> Self {
        Self {
            state: State::Text(expected.phase),
            follows_marker: expected.phase == Phase::Between,
            expected,
            held: Vec::new(),
            pause: String::new(),
            has_thought: false,
            unplaced_tokens: 0,
        }
    }

    pub fn expected(&self) -> &ExpectedReply {
        &self.expected
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.state, State::Text(Phase::Thinking))
    }

    /// Takes what one token adds.
    pub fn push(&mut self, symbols: impl IntoIterator<Item = Symbol>, is_last: bool) -> Reading {
        let (mut held, expected) = (take(&mut self.held), self.expected.clone());
        held.extend(symbols);
        let input = Input { symbols: &held, is_last, names: expected.names() };
        let (mut reading, mut done, mut was_thinking) = (Reading::default(), 0, self.is_thinking());
        while let Some(length) = self.advance(&expected, input.skip(done), &mut reading) {
            done += length;
            was_thinking |= self.is_thinking();
        }
        if is_last && matches!(self.state, State::Text(Phase::Content)) {
            reading.text += &take(&mut self.pause);
        }
        self.held = held.split_off(done);

        self.unplaced_tokens += 1;
        if was_thinking {
            reading.thought_tokens = take(&mut self.unplaced_tokens);
        } else if self.held.is_empty() {
            self.unplaced_tokens = 0;
        }
        reading
    }

    /// Reads a little, or changes the state. Gives the symbols taken, or `None` if more have to come first.
    fn advance(&mut self, expected: &ExpectedReply, input: Input, reading: &mut Reading) -> Option<usize> {
        let phase = match &mut self.state {
            State::Text(phase) => Some(*phase),
            State::AfterCall => None,
            State::Call(call) => {
                let (length, progress) = call.advance(expected, input, &mut reading.calls)?;
                match progress {
                    Progress::Reading => {}
                    Progress::Ended => self.state = State::AfterCall,
                    Progress::BrokeOff => self.state = State::Text(Phase::Content),
                }
                return Some(length);
            }
        };
        let first = *input.symbols.first()?;
        // Inside a text, white space is passed on. Elsewhere it may lead up to a marker.
        let spaces = if matches!(phase, Some(Phase::Thinking | Phase::Content)) { 0 } else { input.spaces() };
        if spaces == input.symbols.len() && spaces < MAX_SPACE && !input.is_last {
            return None;
        }
        match find_exit(expected, phase, input.skip(spaces)) {
            Outcome::Undecided => None,
            Outcome::Found((found, exit)) if spaces + found.length > 0 => {
                self.leave_by(exit, input.skip(spaces), &found, reading);
                Some(spaces + found.length)
            }
            _ if phase == Some(Phase::Thinking) => {
                first.as_char().inspect(|&character| self.think(character, &mut reading.thought));
                Some(1)
            }
            _ if phase == Some(Phase::Content) => {
                first.as_char().inspect(|&character| self.say(character, &mut reading.text));
                Some(1)
            }
            _ => {
                self.state = State::Text(Phase::Content);
                Some(0)
            }
        }
    }

    fn leave_by(&mut self, exit: Exit, input: Input, found: &Match, reading: &mut Reading) {
        self.pause.clear();
        self.follows_marker = true;
        self.state = match exit {
            Exit::To(phase) => State::Text(phase),
            Exit::Close => State::AfterCall,
            Exit::Call(shape) => {
                let head = &input.symbols[..found.length];
                State::Call(Box::new(CallReader::begin(
                    &self.expected,
                    shape,
                    found.function,
                    head,
                    &mut reading.calls,
                )))
            }
        };
    }

    /// The white space around the thinking is the format's, and templates write it anew.
    fn think(&mut self, character: char, thought: &mut String) {
        if character.is_whitespace() {
            self.pause.push(character);
            return;
        }
        let pause = take(&mut self.pause);
        if self.has_thought {
            *thought += if self.follows_marker { "\n" } else { &pause };
        }
        (self.has_thought, self.follows_marker) = (true, false);
        thought.push(character);
    }

    /// White space in front of a call or a closing marker is not the answer's.
    fn say(&mut self, character: char, text: &mut String) {
        if self.follows_marker && character == '\n' {
            return;
        }
        self.follows_marker = false;
        self.pause.push(character);
        let may_lead_to_marker = self.expected.has_tools() || !self.expected.format.content.close.is_blank();
        if !(character.is_whitespace() && may_lead_to_marker) {
            *text += &take(&mut self.pause);
        }
    }
}

/// The marker that the input begins with, of those that count in this phase, or after a call if there is none.
fn find_exit(expected: &ExpectedReply, phase: Option<Phase>, input: Input) -> Outcome<(Match, Exit)> {
    let format = &*expected.format;
    let call = |head: &Pattern, shape: usize| {
        let arguments_begin = |rest: Input| call_reader::arguments_begin(&format.calls, shape, rest);
        input.find_before(head, &arguments_begin).map(|found| (found, Exit::Call(shape)))
    };
    let Some(phase) = phase else {
        let shapes = format.calls.shapes.iter().enumerate();
        let later_calls = format.calls.separator.iter().flat_map(|separator| {
            shapes.clone().map(|(index, shape)| call(&Pattern::concat(&[separator, &shape.head]), index))
        });
        let close = input.find(&format.calls.close).map(|found| (found, Exit::Close));
        return longest(later_calls.chain([close]));
    };
    let markers = format.markers(phase).into_iter();
    let markers = markers.map(|(pattern, next)| input.find(pattern).map(|found| (found, Exit::To(next))));
    let openings =
        format.openings.iter().filter(|opening| expected.has_tools() && opening.reach >= phase.reach());
    longest(openings.map(|opening| call(&opening.head, opening.shape)).chain(markers))
}

impl Phase {
    /// The reach that an opening needs to count here.
    pub(super) fn reach(self) -> Reach {
        match self {
            Self::Start | Self::Between => Reach::Start,
            Self::Content => Reach::Answer,
            Self::Thinking => Reach::Thinking,
        }
    }
}

impl super::Syntax {
    /// The markers that end a phase, each with the phase that it begins.
    pub(super) fn markers(&self, phase: Phase) -> Vec<(&Pattern, Phase)> {
        let mut markers = Vec::new();
        if let Some(thinking) = &self.thinking {
            // A special token always opens the thinking. An answer may well speak of `<think>`, though.
            let is_special = thinking.open.first().is_some_and(Atom::is_token);
            if phase == Phase::Start || (is_special && phase != Phase::Thinking) {
                markers.push((&thinking.open, Phase::Thinking));
            }
            // Some models write just the closer when they have nothing to think about.
            if phase != Phase::Content {
                markers.push((&thinking.close, Phase::Between));
            }
        }
        if matches!(phase, Phase::Start | Phase::Between) {
            markers.extend([(&self.content.open, Phase::Content), (&self.header, phase)]);
        }
        if phase != Phase::Thinking {
            markers.push((&self.content.close, Phase::Between));
        }
        markers.retain(|(pattern, _)| !pattern.is_blank());
        markers
    }
}
