//! A normalized schema as a Boolean formula over simple conditions. Equal formulas share one id.

use super::{
    decimal::Decimal,
    dialect::{LARGE_PATTERN, Normalized, definition_number},
    formats::FORMATS,
    forms::{Array, Bound, Count, Number, Object, Text, Types},
    pattern::Pattern,
    regex::Regex,
};
use serde_json::{Map, Value};
use std::{
    collections::{BTreeSet, HashMap},
    rc::Rc,
    sync::Arc,
};

pub type Id = usize;
pub const ANY: Id = 0;
pub const NEVER: Id = 1;

/// As in JSON Schema, a condition on one type holds for every value of another.
#[derive(PartialEq, Eq, Hash)]
pub enum Node {
    All(Vec<Id>),
    AnyOf(Vec<Id>),
    OneOf(Vec<Id>),
    Not(Id),
    /// An index into the definitions.
    Reference(usize),
    Types(Types),
    Number(Number),
    Text(Text),
    Array(Array),
    Object(Object),
    PropertyNames(Id),
    /// Asks more of these types than the inner node does, and only the validator can tell what. The number
    /// keeps it from being taken for another such node.
    Narrower(Id, Types, usize),
}

pub struct Nodes {
    nodes: Vec<Rc<Node>>,
    ids: HashMap<Rc<Node>, Id>,
    patterns: HashMap<String, Pattern>,
    pub definitions: Vec<Id>,
    /// The node of each subschema, inner ones first.
    pub subschemas: Vec<Id>,
}

impl Nodes {
    /// Also gives the root's id.
    pub fn new(Normalized { schema, patterns }: &Normalized) -> (Self, Id) {
        let mut nodes = Self {
            nodes: Vec::new(),
            ids: HashMap::new(),
            patterns: patterns.clone(),
            definitions: Vec::new(),
            subschemas: Vec::new(),
        };
        nodes.add(Node::All(Vec::new()));
        nodes.add(Node::AnyOf(Vec::new()));
        let definitions = schema["$defs"].as_object().into_iter().flat_map(Map::values);
        nodes.definitions = definitions.map(|definition| nodes.read(definition)).collect();
        let root = nodes.read(schema);
        (nodes, root)
    }

    pub fn get(&self, id: Id) -> Rc<Node> {
        self.nodes[id].clone()
    }

    pub fn add(&mut self, node: Node) -> Id {
        *self.ids.entry(Rc::new(node)).or_insert_with_key(|node| {
            self.nodes.push(node.clone());
            self.nodes.len() - 1
        })
    }

    pub fn all(&mut self, parts: impl IntoIterator<Item = Id>) -> Id {
        let mut flat = BTreeSet::new();
        for part in parts {
            match &*self.nodes[part] {
                Node::All(inner) => flat.extend(inner),
                _ => _ = flat.insert(part),
            }
        }
        let is_contradicted = |id: &Id| match &*self.nodes[*id] {
            Node::Not(inner) => match &*self.nodes[*inner] {
                Node::All(parts) => parts.iter().all(|part| flat.contains(part)),
                _ => flat.contains(inner),
            },
            _ => *id == NEVER,
        };
        match flat.first() {
            _ if flat.iter().any(is_contradicted) => NEVER,
            Some(&only) if flat.len() == 1 => only,
            _ => self.add(Node::All(flat.into_iter().collect())),
        }
    }

    pub fn any_of(&mut self, parts: impl IntoIterator<Item = Id>) -> Id {
        let parts: BTreeSet<_> = parts.into_iter().filter(|&part| part != NEVER).collect();
        match parts.first() {
            Some(&first) if first == ANY || parts.len() == 1 => first,
            _ => self.add(Node::AnyOf(parts.into_iter().collect())),
        }
    }

    pub fn not(&mut self, id: Id) -> Id {
        match *self.nodes[id] {
            _ if id == ANY => NEVER,
            _ if id == NEVER => ANY,
            Node::Not(inner) => inner,
            _ => self.add(Node::Not(id)),
        }
    }

    /// Values of these types that meet the condition.
    pub fn typed(&mut self, types: Types, condition: Node) -> Id {
        let parts = [Node::Types(types), condition].map(|node| self.add(node));
        self.all(parts)
    }

    fn narrower(&mut self, inner: Id, types: Types) -> Id {
        self.add(Node::Narrower(inner, types, self.nodes.len()))
    }

    pub fn read(&mut self, schema: &Value) -> Id {
        let Value::Object(keywords) = schema else { return if *schema == false { NEVER } else { ANY } };
        let mut parts: Vec<_> =
            keywords.iter().map(|(keyword, value)| self.keyword(keyword, value, schema)).collect();
        parts.extend(self.array(schema));
        parts.extend(self.object(schema));
        let id = self.all(parts);
        self.subschemas.push(id);
        id
    }

    fn read_each(&mut self, schemas: &Value) -> Vec<Id> {
        schemas.as_array().into_iter().flatten().map(|schema| self.read(schema)).collect()
    }

    fn keyword(&mut self, keyword: &str, value: &Value, schema: &Value) -> Id {
        let text = value.as_str().unwrap_or_default();
        let decimal = || value.as_number().map(Decimal::new);
        let bound = || decimal().map(|value| Bound { value, is_exclusive: keyword.starts_with("exclusive") });
        let node = match keyword {
            "$ref" => match definition_number(text) {
                Some(number) => Node::Reference(number),
                None => return self.narrower(ANY, Types::ALL),
            },
            "type" => {
                Node::Types(strings(value).fold(Types::default(), |all, name| all | Types::named(&name)))
            }
            "const" => return self.constants(std::slice::from_ref(value)),
            "enum" => return self.constants(value.as_array().map_or(&[], Vec::as_slice)),
            "minimum" | "exclusiveMinimum" => Node::Number(Number { min: bound(), ..Number::default() }),
            "maximum" | "exclusiveMaximum" => Node::Number(Number { max: bound(), ..Number::default() }),
            "multipleOf" => {
                Node::Number(Number { multiple_of: decimal().into_iter().collect(), ..Number::default() })
            }
            "minLength" | "maxLength" => {
                Node::Text(Text { length: count(schema, "Length"), ..Text::default() })
            }
            "pattern" | LARGE_PATTERN => return self.pattern(&self.patterns[text].clone()),
            "format" => return self.pattern(&FORMATS[text].pattern),
            "required" => Node::Object(Object { required: strings(value).collect(), ..Object::default() }),
            "propertyNames" => Node::PropertyNames(self.read(value)),
            "oneOf" => Node::OneOf(self.read_each(value)),
            "allOf" | "anyOf" => {
                let parts = self.read_each(value);
                return if keyword == "allOf" { self.all(parts) } else { self.any_of(parts) };
            }
            "not" => {
                let inner = self.read(value);
                return self.not(inner);
            }
            "if" => {
                let [condition, then, otherwise] =
                    [value, &schema["then"], &schema["else"]].map(|part| self.read(part));
                let fails = self.not(condition);
                let branches = [[condition, then], [fails, otherwise]].map(|parts| self.all(parts));
                return self.any_of(branches);
            }
            "dependentRequired" | "dependentSchemas" => {
                let entries = value.as_object().into_iter().flatten();
                let each: Vec<_> = entries.map(|(key, needs)| self.dependency(key, needs)).collect();
                return self.all(each);
            }
            "unevaluatedItems" => return self.narrower(ANY, Types::ARRAY),
            "unevaluatedProperties" => {
                let invited = Vec::from_iter((*value != false).then(Regex::any));
                let keys = self.add(Node::Object(Object { listings: 1, invited, ..Object::default() }));
                return self.narrower(keys, Types::OBJECT);
            }
            _ => return ANY,
        };
        self.add(node)
    }

    fn pattern(&mut self, pattern: &Pattern) -> Id {
        let text = self.add(Node::Text(Text::matching(pattern.regex.clone())));
        if pattern.is_exact { text } else { self.narrower(text, Types::STRING) }
    }

    /// Either the key is absent, or it is there with all that it needs.
    fn dependency(&mut self, key: &str, needs: &Value) -> Id {
        let absent = Object { properties: [(key.into(), NEVER)].into(), ..Object::default() };
        let present = Object { required: strings(needs).chain([key.into()]).collect(), ..Object::default() };
        let present = [self.typed(Types::OBJECT, Node::Object(present)), self.read(needs)];
        let branches = [self.add(Node::Object(absent)), self.all(present)];
        self.any_of(branches)
    }

    fn constants(&mut self, values: &[Value]) -> Id {
        let words = Text::of_words(values.iter().filter_map(Value::as_str).map(Arc::from));
        let mut choices: Vec<_> = values.iter().map(|value| self.constant(value)).collect();
        if values.iter().any(Value::is_string) {
            choices.push(self.typed(Types::STRING, Node::Text(words)));
        }
        self.any_of(choices)
    }

    /// Strings are left to [`Self::constants`], which makes one node of them all.
    fn constant(&mut self, value: &Value) -> Id {
        let mut inner = |value| self.constants(std::slice::from_ref(value));
        let condition = match value {
            Value::String(_) => return NEVER,
            Value::Null | Value::Bool(_) => return self.add(Node::Types(Types::of(value))),
            Value::Number(number) => Node::Number(Number::exactly(Decimal::new(number))),
            Value::Array(items) => Node::Array(Array {
                prefix: items.iter().map(inner).collect(),
                length: Count { min: items.len() as u32, max: Some(items.len() as u32) },
                ..Array::default()
            }),
            Value::Object(members) => Node::Object(Object {
                properties: members.iter().map(|(key, value)| (Arc::from(&**key), inner(value))).collect(),
                required: members.keys().map(|key| Arc::from(&**key)).collect(),
                others: vec![(Regex::any(), NEVER)],
                ..Object::default()
            }),
        };
        self.typed(Types::of(value), condition)
    }

    fn array(&mut self, schema: &Value) -> Option<Id> {
        let contains = schema.get("contains").map(|wanted| {
            let min = schema["minContains"].as_u64().unwrap_or(1) as u32;
            (self.read(wanted), Count { min, ..count(schema, "Contains") })
        });
        let array = Array {
            prefix: self.read_each(&schema["prefixItems"]),
            items: self.read(&schema["items"]),
            length: count(schema, "Items"),
            is_unique: schema["uniqueItems"] == true,
            contains: Vec::from_iter(contains),
        };
        (array != Array::default()).then(|| self.add(Node::Array(array)))
    }

    /// `patternProperties` get a node of their own, since they hold for listed keys too.
    fn object(&mut self, schema: &Value) -> Vec<Id> {
        let entries = |keyword| schema[keyword].as_object().into_iter().flatten();
        let (mut listing, mut by_pattern) = (Object::default(), Object::default());
        listing.properties =
            entries("properties").map(|(key, value)| (Arc::from(&**key), self.read(value))).collect();
        listing.listings = (!listing.properties.is_empty()).into();
        listing.size = count(schema, "Properties");
        let mut is_exact = true;
        for (source, value) in entries("patternProperties") {
            let pattern = self.patterns[source].clone();
            is_exact &= pattern.is_exact;
            by_pattern.invited.push(pattern.regex.clone());
            if pattern.is_exact {
                by_pattern.others.push((pattern.regex, self.read(value)));
            }
        }
        if let Some(additional) = schema.get("additionalProperties") {
            let unmatched = Regex::or(by_pattern.invited.iter().cloned()).complement();
            listing.others.push((unmatched, self.read(additional)));
            listing.invited.extend((*additional != false).then(Regex::any));
        }
        let objects = [listing, by_pattern].into_iter().filter(|object| *object != Object::default());
        let mut parts: Vec<_> = objects.map(|object| self.add(Node::Object(object))).collect();
        parts.extend((!is_exact).then(|| self.narrower(ANY, Types::OBJECT)));
        parts
    }
}

fn strings(list: &Value) -> impl Iterator<Item = Arc<str>> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).map(Arc::from)
}

/// Reads a pair of keywords such as `minItems` and `maxItems`.
fn count(schema: &Value, what: &str) -> Count {
    let [min, max] =
        ["min", "max"].map(|end| schema[format!("{end}{what}")].as_u64().map(|count| count as u32));
    Count { min: min.unwrap_or(0), max }
}
