//! Widens a format by the slips that models are known to make, so that neither the grammar nor the parser
//! loses a call that was plainly meant.

use super::{
    Arguments, CallFormat, CallShape, Span,
    pattern::{Atom, Pattern},
};

/// Formats differ in the key of a JSON call's arguments, and models mix them up.
const ARGUMENTS_KEYS: [&str; 2] = ["\"arguments\"", "\"parameters\""];

impl CallFormat {
    /// `other_openers` are markers that the model may put in front of a call, though the template does not.
    pub(super) fn with_slips(mut self, thinking: Option<&Span>, other_openers: &[Pattern]) -> Self {
        let is_json = self.trim_to_json_object();
        let (open, close) = (self.open.clone(), self.close.or_any_prefix());
        let mut opens = vec![open.clone(), without_leading_markers(&open)];
        let (mut closes, mut separators) = (vec![close], Vec::from_iter(self.separator.clone()));
        if is_json {
            // Calls come as a list or one by one, whichever the template shows.
            let markers = [without_last(&open, "["), Pattern::default()];
            let list = punctuation("[").unwritten();
            opens.extend(markers.iter().chain(other_openers).map(|marker| Pattern::concat(&[marker, &list])));
            let closer = without_first(&self.close, "]").or_any_prefix();
            closes.push(Pattern::concat(&[&punctuation("]").unwritten(), &closer]));
            separators.extend([punctuation(","), punctuation(";")]);
            self.add_json_shapes();
            self.allow_type_member();
        }
        for shape in &mut self.shapes {
            shape.head = with_optional_id(&shape.head);
            shape.tail = with_optional_id(&shape.tail);
            if matches!(self.arguments, Arguments::Pairs(_))
                && shape.tail.first().is_some_and(|end| end.is_text(")"))
            {
                shape.tail = Pattern::concat(&[&punctuation(",").unwritten(), &shape.tail]);
            }
        }
        self.open = Pattern::either(opens);
        // A call that began inside the thinking may be followed by the thinking's end.
        let late_closer = thinking.map(|thinking| thinking.close.unwritten()).unwrap_or_default();
        self.close =
            Pattern::concat(&[&Pattern::either(closes), &late_closer, &Pattern(vec![Atom::space()])]);
        self.separator = (!separators.is_empty()).then(|| {
            Pattern::either(separators.into_iter().chain([Pattern::concat(&[&self.close, &self.open])]))
        });
        self
    }

    /// If a call is one JSON object, moves what wraps that object out of the head and the tail.
    fn trim_to_json_object(&mut self) -> bool {
        let ([CallShape { head, tail }], Arguments::Object(_)) = (&mut self.shapes[..], &self.arguments)
        else {
            return false;
        };
        let start = head.0.iter().position(|atom| atom.is_text("{"));
        let end = tail.0.iter().rposition(|atom| atom.is_text("}"));
        let Some((start, end)) = start.zip(end) else { return false };
        if head.0[..start].contains(&Atom::Name) {
            return false;
        }
        let start = head.0[..start].iter().rposition(|atom| !atom.is_space()).map_or(0, |last| last + 1);
        let opener = Pattern(head.0.drain(..start).collect());
        let closer = Pattern(tail.0.split_off(end + 1));
        self.wrap_each_call(&opener, &closer);
        true
    }

    /// Has the text around the calls write what has been taken off the two ends of each.
    pub(super) fn wrap_each_call(&mut self, opener: &Pattern, closer: &Pattern) {
        self.open = Pattern::concat(&[&self.open, opener]);
        self.open_after_text = self.open_after_text.as_ref().map(|open| Pattern::concat(&[open, opener]));
        self.separator =
            self.separator.as_ref().map(|separator| Pattern::concat(&[closer, separator, opener]));
        self.close = Pattern::concat(&[closer, &self.close]);
    }

    /// Llama 3 often begins a call as its tools' definitions begin, with `"type": "function"`.
    fn allow_type_member(&mut self) {
        let head = &mut self.shapes[0].head;
        let has_type = head.0.iter().any(|atom| atom.is_text("\"type\""));
        let Some(brace) = head.0.iter().position(|atom| atom.is_text("{")).filter(|_| !has_type) else {
            return;
        };
        let member = ["\"type\"", ":", "\"function\"", ","].map(|text| punctuation(text).0).concat();
        head.0.splice(brace + 1..=brace, Pattern(member).unwritten().0);
    }

    /// Allows either key for the arguments, and the name after them.
    fn add_json_shapes(&mut self) {
        let CallShape { head, tail } = &mut self.shapes[0];
        let Some(at) = head.0.iter().position(|atom| ARGUMENTS_KEYS.iter().any(|key| atom.is_text(key)))
        else {
            return;
        };
        let keys = [head.0[at].spelling()].into_iter().chain(ARGUMENTS_KEYS);
        let any_key = Pattern::either(keys.map(|key| Pattern(vec![Atom::text(key)])));
        head.0.splice(at..=at, any_key.0);

        let brace = head.0.iter().position(|atom| atom.is_text("{"));
        let comma = head.0.iter().position(|atom| atom.is_text(","));
        if let Some((brace, comma)) =
            brace.zip(comma).filter(|_| !head.has(&Atom::Id) && !tail.has(&Atom::Id))
        {
            let (start, name, arguments) =
                (&head.0[..=brace], &head.0[brace + 1..comma], &head.0[comma + 1..]);
            let name_last = CallShape {
                head: Pattern::concat(&[&start.into(), &arguments.into()]),
                tail: Pattern::concat(&[&punctuation(","), &name.into(), tail]),
            };
            self.shapes.push(name_last);
        }
    }
}

fn punctuation(text: &str) -> Pattern {
    Pattern(vec![Atom::space(), Atom::text(text)])
}

fn without_leading_markers(pattern: &Pattern) -> Pattern {
    Pattern(pattern.0.iter().skip_while(|atom| atom.is_space() || atom.is_marker()).cloned().collect())
}

fn without_first(pattern: &Pattern, text: &str) -> Pattern {
    match pattern.trim_start().0.split_first() {
        Some((first, rest)) if first.is_text(text) => rest.into(),
        _ => pattern.clone(),
    }
}

fn without_last(pattern: &Pattern, text: &str) -> Pattern {
    match pattern.0.iter().rposition(|atom| !atom.is_space()) {
        Some(last) if pattern.0[last].is_text(text) => pattern.0[..last].into(),
        _ => pattern.clone(),
    }
}

/// Templates write an earlier call's id, which the server made up, so the model itself may write none. The id
/// stands as `, "id": "..."`, or after a marker of its own that follows the name.
fn with_optional_id(pattern: &Pattern) -> Pattern {
    let atoms = &pattern.0;
    let Some(id) = atoms.iter().position(|atom| *atom == Atom::Id) else { return pattern.clone() };
    let previous = atoms[..id].iter().rposition(|atom| !atom.is_space());
    let span = match previous.map(|at| (at, &atoms[at])) {
        Some((at, marker)) if marker.is_marker() && atoms[..at].contains(&Atom::Name) => Some(at..id + 1),
        Some((at, quote)) if quote.is_text("\"") && atoms.get(id + 1) == Some(quote) => {
            atoms[..at].iter().rposition(|atom| atom.is_text(",")).map(|comma| comma..id + 2)
        }
        _ => None,
    };
    let Some(span) = span else { return pattern.clone() };
    let optional = Pattern::from(&atoms[span.clone()]).or_nothing();
    Pattern::concat(&[&atoms[..span.start].into(), &optional, &atoms[span.end..].into()])
}
