//! How much memory a request's body takes at each stage. These are upper bounds, which `benchmarks/request_costs.py`
//! holds against the launcher's real size.

use serde_json::Value;

/// The allocator's smallest allocation. Every string takes one.
const MIN_ALLOCATION_BYTES: usize = 32;
/// A value in a list that grows by doubling, and what an object's key and index add to that.
const VALUE_BYTES: usize = 96;
const MEMBER_BYTES: usize = 64;
/// A list or an object begins with a capacity of about four values.
const LIST_BYTES: usize = 304;
const OBJECT_BYTES: usize = 400;
/// The copies that a route makes as it reads a body: an alias, a typed field, and what is made of that.
const READ_COPIES: usize = 3;
/// The copies of a conversation's text and of its structure on the way through a chat template.
const RENDERED_TEXT_COPIES: usize = 12;
const RENDERED_STRUCTURE_COPIES: usize = 6;

/// The fields that turn into the prompt, and of which nothing else is left while the request is answered.
const PROMPT_FIELDS: [&str; 6] = ["query", "prompt", "inputs", "messages", "input", "system"];
/// A string under any other key may be JSON that is parsed in its turn, as a call's `arguments` are.
const TEXT_KEYS: [&str; 6] = ["content", "text", "prompt", "inputs", "input", "output"];

#[derive(Clone, Copy, Default)]
pub struct BodySize {
    /// As it was sent.
    pub bytes: usize,
    /// The parsed body, and a route's copies of it.
    pub parsed: usize,
    /// What rendering it as a conversation adds.
    pub rendering: usize,
    /// What is left of it beside the prompt while the request is answered, such as tools and stop strings.
    pub kept: usize,
}

impl BodySize {
    /// What a body of plain text comes to, once it is parsed.
    pub fn expected(bytes: usize) -> usize {
        bytes.saturating_mul(1 + READ_COPIES).saturating_add(8 << 10)
    }

    /// No longer body is expected to fit so much memory.
    pub fn longest_within(memory: usize) -> usize {
        memory / (1 + READ_COPIES)
    }

    pub fn of_json(body: &Value, bytes: usize) -> Self {
        let (mut all, mut prompt, mut kept) = (Tally::default(), 0, 0);
        for (key, value) in body.as_object().into_iter().flatten() {
            let before = all.tree();
            all.add_member(key, value, 0);
            match key.as_str() {
                "prompt" => prompt = all.tree() - before,
                key if PROMPT_FIELDS.contains(&key) => {}
                _ => kept += 2 * (all.tree() - before),
            }
        }
        // A list of token ids is large when parsed, but is copied only once.
        let parsed = (1 + READ_COPIES) * (all.tree() - prompt) + 2 * prompt;
        Self { bytes, parsed: Self::expected(0) + parsed, rendering: all.rendering(), kept }
    }

    /// Of a protobuf message with so many fields at its top level. `schema` is its JSON Schema, as text.
    pub fn of_protobuf(bytes: usize, fields: usize, schema: &[u8]) -> Self {
        // A token id of one byte becomes four, and any character may be escaped or guarded.
        let tally = Tally { text: 2 * bytes, structure: fields * OBJECT_BYTES, escapes: bytes };
        let schema = JsonEstimate::of(schema).tree;
        let parsed = (1 + READ_COPIES) * (tally.tree() + schema);
        Self { bytes, parsed, rendering: tally.rendering(), kept: 2 * (bytes + schema) }
    }
}

/// The bytes of a parsed value.
pub fn tree_bytes(value: &Value) -> usize {
    let mut tally = Tally::default();
    tally.add(value, 0);
    tally.tree()
}

#[derive(Default)]
struct Tally {
    text: usize,
    structure: usize,
    /// What escapes, guards and indentation can add to the text in a template.
    escapes: usize,
}

impl Tally {
    fn tree(&self) -> usize {
        self.text + self.structure
    }

    fn rendering(&self) -> usize {
        RENDERED_TEXT_COPIES * (self.text + self.escapes) + RENDERED_STRUCTURE_COPIES * self.structure
    }

    fn add(&mut self, value: &Value, depth: usize) {
        self.structure += VALUE_BYTES;
        self.escapes += 2 * depth;
        match value {
            Value::String(text) => self.add_text(text),
            Value::Array(items) => {
                self.structure += LIST_BYTES - VALUE_BYTES;
                items.iter().for_each(|item| self.add(item, depth + 1));
            }
            Value::Object(members) => {
                self.structure += OBJECT_BYTES - VALUE_BYTES;
                members.iter().for_each(|(key, value)| self.add_member(key, value, depth + 1));
            }
            _ => {}
        }
    }

    fn add_member(&mut self, key: &str, value: &Value, depth: usize) {
        self.structure += MEMBER_BYTES;
        self.add_text(key);
        self.add(value, depth);
        if let Some(text) = value.as_str().filter(|_| !TEXT_KEYS.contains(&key))
            && text.trim_start().starts_with(['{', '[', '"'])
        {
            // It may have been encoded twice, so what is inside its strings counts too.
            self.structure += text.bytes().map(punctuation_bytes).sum::<usize>();
        }
    }

    fn add_text(&mut self, text: &str) {
        self.structure += MIN_ALLOCATION_BYTES;
        self.text += text.len();
        self.escapes += 3 * text.bytes().filter(|byte| byte.is_ascii_punctuation() || *byte < b' ').count();
    }
}

/// What can be told of a JSON text without parsing it.
pub struct JsonEstimate {
    pub values: usize,
    /// The bytes of the parsed value.
    pub tree: usize,
}

impl JsonEstimate {
    pub fn of(json: &[u8]) -> Self {
        let (mut bytes, mut in_string) = (json.iter(), false);
        let mut estimate = Self { values: 0, tree: json.len() };
        while let Some(&byte) = bytes.next() {
            in_string ^= byte == b'"';
            if byte == b'\\' {
                bytes.next();
            } else if !in_string || byte == b'"' {
                // Each value but the outermost follows a comma or an opening bracket.
                estimate.values += usize::from(matches!(byte, b',' | b'[' | b'{'));
                estimate.tree += punctuation_bytes(byte);
            }
        }
        estimate
    }
}

/// What the parser allocates for this byte of JSON's own syntax.
fn punctuation_bytes(byte: u8) -> usize {
    match byte {
        b'"' => MIN_ALLOCATION_BYTES / 2,
        b',' => VALUE_BYTES,
        b':' => MEMBER_BYTES,
        b'[' => LIST_BYTES,
        b'{' => OBJECT_BYTES,
        _ => 0,
    }
}
