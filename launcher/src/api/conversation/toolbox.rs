//! Collects a request's tools, in whichever API's words they come, and which of them may be called.

use super::{Place, custom_input};
use crate::{
    api::{
        Service,
        body::excerpt,
        error::{ApiError, Result},
        structure,
    },
    grammars::json_bytes,
    text::{
        chat::Ids,
        conversation::Tool,
        format::{Callable, Function},
        schema::Source,
    },
};
use serde_json::{Map, Value};
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

const MAX_TOOLS: usize = 2048;
const NOT_BUILT_IN: &str = "and this server has no built-in tools: describe it as a function";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum ToolKind {
    #[default]
    Function,
    Custom,
    /// The Responses API's search for further tools, which the client runs.
    Search,
}

#[derive(Default)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
    /// The model is shown every tool, and may call only these.
    Allowed {
        names: Vec<String>,
        is_required: bool,
    },
}

impl ToolChoice {
    pub fn of_word(word: &str) -> Option<Self> {
        match word {
            "auto" => Some(Self::Auto),
            "none" => Some(Self::None),
            "required" => Some(Self::Required),
            _ => None,
        }
    }

    pub fn forces_call(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_) | Self::Allowed { is_required: true, .. })
    }

    pub fn allowed(names: Vec<String>, mode: &Place) -> Result<Self> {
        match mode.text_or("auto")? {
            mode @ ("auto" | "required") => Ok(Self::Allowed { names, is_required: mode == "required" }),
            _ => Err(mode.invalid(r#"must be "auto" or "required""#)),
        }
    }
}

#[derive(Default)]
pub struct Toolbox {
    /// By their numbers, which count up as they are added. A conversation may remove any number of them again.
    tools: BTreeMap<usize, Tool>,
    offered: HashMap<String, (usize, Offered)>,
    /// The refusal of a web search, in case it turns out to be the only tool.
    lone_web_search: Option<ApiError>,
    pub choice: ToolChoice,
}

/// A tool as the client knows it.
#[derive(Clone, Default)]
pub struct Offered {
    pub name: String,
    pub namespace: Option<String>,
    pub kind: ToolKind,
}

/// What a reply needs to name its calls.
#[derive(Clone, Default)]
pub struct CallNames {
    /// By the names that the model calls them.
    offered: Arc<HashMap<String, Offered>>,
    ids: Ids,
}

impl CallNames {
    pub fn new_id(&self) -> String {
        self.ids.new_id()
    }

    pub fn tool(&self, name: &str) -> Offered {
        self.offered.get(name).cloned().unwrap_or_default()
    }
}

/// The model's name for a tool in a namespace.
pub fn qualified_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or(name.into(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

fn refuse(field: &str, complaint: impl std::fmt::Display) -> ApiError {
    ApiError::invalid(field, complaint).of_kind("tool_error")
}

impl Toolbox {
    /// `tool` has the name, the description and `strict`. A `definition` is given to the template as it is.
    pub fn add(&mut self, tool: &Place, offered: Offered, mut definition: Map<String, Value>) -> Result<()> {
        let name = qualified_name(offered.namespace.as_deref(), &offered.name);
        if offered.name.is_empty() || self.has(&name) {
            return Err(tool
                .get("name")
                .invalid("must be a name that no other tool has")
                .of_kind("tool_error"));
        }
        tool.get("description").given().map(|description| description.text()).transpose()?;
        if !matches!(tool.value["strict"], Value::Null | Value::Bool(_)) {
            return Err(tool.get("strict").invalid("must be true or false"));
        }
        definition.insert("name".into(), name.as_str().into());
        self.put_back((Tool::new(&name, definition), offered));
        Ok(())
    }

    /// For an API that has the parts of a function in other places than OpenAI's chat does.
    pub fn add_function(&mut self, tool: &Place, offered: Offered, parameters: &Value) -> Result<()> {
        let strict = Value::from(Some(true).filter(|_| tool.value["strict"] == true));
        let members = [
            ("name", &Value::Null),
            ("description", &tool.value["description"]),
            ("parameters", parameters),
            ("strict", &strict),
        ];
        self.add(tool, offered, members.into_iter().map(|(key, value)| (key.into(), value.clone())).collect())
    }

    pub fn add_custom(&mut self, tool: &Place, namespace: Option<&str>) -> Result<()> {
        let format = &tool.value["format"];
        let grammar = format["definition"].as_str().or(format["grammar"]["definition"].as_str());
        self.add_function(
            tool,
            Offered::new(tool, namespace, ToolKind::Custom)?,
            &custom_input::parameters(grammar),
        )
    }

    /// A tool that the API's maker defines or runs. Agents offer a web search unasked, beside their own tools,
    /// so there it is left out rather than refused. A search among the tools is needless, as all are shown.
    pub fn add_built_in(&mut self, tool: &Place) -> Result<()> {
        match tool.kind()? {
            kind if kind.starts_with("web_search") => {
                self.lone_web_search = Some(tool.unsupported(NOT_BUILT_IN))
            }
            kind if kind.starts_with("tool_search") => {}
            _ => return Err(tool.unsupported(NOT_BUILT_IN)),
        }
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.offered.contains_key(name)
    }

    pub fn remove(&mut self, name: &str) -> Option<(Tool, Offered)> {
        let (number, offered) = self.offered.remove(name)?;
        Some((self.tools.remove(&number)?, offered))
    }

    pub fn put_back(&mut self, (tool, offered): (Tool, Offered)) {
        let number = self.tools.last_key_value().map_or(0, |(last, _)| last + 1);
        self.offered.insert(tool.name.clone(), (number, offered));
        self.tools.insert(number, tool);
    }

    /// The tools that the model is shown, those that it may call, and how a reply names them.
    pub(super) fn finish(
        self,
        service: &Service,
        parallel: bool,
        ids: Ids,
    ) -> Result<(Vec<Tool>, Option<Callable>, CallNames)> {
        let Self { tools, offered, lone_web_search, choice } = self;
        let tools = Vec::from_iter(tools.into_values());
        let offered = offered.into_iter().map(|(name, (_, offered))| (name, offered)).collect();
        let call_names = CallNames { offered: Arc::new(offered), ids };
        let (names, is_required, parallel) = match choice {
            _ if tools.is_empty()
                && let Some(refusal) = lone_web_search =>
            {
                return Err(refusal);
            }
            ToolChoice::None => return Ok((Vec::new(), None, call_names)),
            ToolChoice::Auto => (None, false, parallel),
            ToolChoice::Required => (None, true, parallel),
            ToolChoice::Named(name) => (Some(vec![name]), true, false),
            ToolChoice::Allowed { names, is_required } => (Some(names), is_required, parallel),
        };
        if tools.len() > MAX_TOOLS {
            return Err(refuse(
                "tools",
                format!("may hold {MAX_TOOLS} functions, and holds {}", tools.len()),
            ));
        }
        let missing = names.iter().flatten().find(|name| !call_names.offered.contains_key(*name));
        let named = names.as_ref().map(|names| names.iter().collect::<HashSet<_>>());
        let allowed: Vec<_> = tools
            .iter()
            .filter(|tool| named.as_ref().is_none_or(|named| named.contains(&tool.name)))
            .collect();
        if missing.is_some() || (is_required && allowed.is_empty()) {
            let wanted = missing.map_or("a call".into(), |name| format!("`{}`", excerpt(name)));
            return Err(refuse(
                "tool_choice",
                format!("asks for {wanted}, but `tools` has no such function"),
            ));
        } else if allowed.is_empty() {
            return Ok((tools, None, call_names));
        }
        structure::check_allowed(
            service,
            "tools",
            tools.iter().map(|tool| json_bytes(&tool.definition)).sum(),
        )?;
        let functions = allowed.into_iter().map(|tool| Function {
            name: tool.name.clone(),
            schema: Source::of_arguments(tool.parameters(), tool.is_strict()),
        });
        let callable = Callable::new(functions.collect(), is_required, parallel);
        Ok((tools, Some(callable), call_names))
    }
}

impl Offered {
    /// `tool` has the name.
    pub fn new(tool: &Place, namespace: Option<&str>, kind: ToolKind) -> Result<Self> {
        Ok(Self { name: tool.get("name").text()?.into(), namespace: namespace.map(String::from), kind })
    }
}
