//! From a Responses request to a typed conversation.

use crate::{
    api::{
        Job,
        conversation::{
            ConversationOptions, ConversationRequest, Offered, Place, ToolChoice, ToolKind, Toolbox,
            custom_call, qualified_name,
        },
        error::Result,
    },
    text::conversation::{Call, Conversation, Message, PARAGRAPH_BREAK, Part, Role},
};
use serde_json::{Value, json};

const MAX_NAMESPACE_BYTES: usize = 256;
/// The name under which the model calls a client's search for further tools.
const TOOL_SEARCH: &str = "tool_search";

pub fn conversation(job: &Job, body: &Value) -> Result<ConversationRequest> {
    let (given, mut reader) = (Place::of(body), Reader::default());
    if body["include"].as_array().is_some_and(|all| all.contains(&"message.output_text.logprobs".into())) {
        return Err(given
            .get("include")
            .invalid("asks for log-probabilities, which /v1/chat/completions gives"));
    }
    for tool in given.get("tools").items()? {
        reader.add_tool(&tool, None, false)?;
    }
    reader.instruct(given.get("instructions").text_or("")?.into());
    let input = given.get("input");
    match input.value {
        Value::String(text) => reader.conversation.append(Role::User, Part::Text(text.clone())),
        Value::Array(items) if !items.is_empty() => {
            input.items()?.iter().try_for_each(|item| reader.add_item(job, item))?
        }
        _ => return Err(input.invalid("must be a string, or a list of at least one item")),
    }
    let Reader { conversation, mut toolbox } = reader;
    toolbox.choice = tool_choice(&given.get("tool_choice"))?;
    let mut options = ConversationOptions::read(body)?;
    options.reasoning_effort = given.get("reasoning").get("effort").parse()?.or(options.reasoning_effort);
    Ok(ConversationRequest { messages: conversation.messages, toolbox, options })
}

/// The JSON Schema that the answer must fit.
pub fn schema(body: &Value) -> Result<Option<Value>> {
    let format = Place::of(body).get("text").get("format").options()?;
    match format.kind_or("text")? {
        "text" => Ok(None),
        "json_object" => Ok(Some(json!({"type": "object"}))),
        "json_schema" => Ok(Some(format.get("schema").object()?.value.clone())),
        _ => Err(format.unsupported("and there are text, json_object and json_schema")),
    }
}

#[derive(Default)]
struct Reader {
    conversation: Conversation,
    toolbox: Toolbox,
}

impl Reader {
    fn instruct(&mut self, text: String) {
        if !text.is_empty() {
            self.conversation.append(Role::System, Part::Text(text));
        }
    }

    fn add_item(&mut self, job: &Job, item: &Place) -> Result<()> {
        let call_id = || item.get("call_id").text();
        let part = match item.kind_or("message")? {
            "message" => return self.add_message(job, item),
            "reasoning" => {
                let texts = ["content", "summary"].into_iter().filter_map(|key| item.get(key).given());
                let texts: Vec<_> = texts.map(|texts| joined(&texts)).collect::<Result<_>>()?;
                let Some(text) = texts.into_iter().find(|text| !text.is_empty()) else { return Ok(()) };
                Part::Thinking(text)
            }
            "function_call" => {
                Part::Call(Call::from_text(call_id()?, &called(item)?, item.get("arguments").text()?))
            }
            "custom_tool_call" => {
                Part::Call(custom_call(call_id()?, &called(item)?, item.get("input").text()?))
            }
            "tool_search_call" => {
                let arguments = item.value["arguments"].to_string();
                Part::Call(Call::from_text(item.get("call_id").text_or("")?, TOOL_SEARCH, &arguments))
            }
            "function_call_output" | "custom_tool_call_output" => {
                let role = Role::Tool { call_id: call_id()?.into() };
                let parts = parts(job, &role, &item.get("output"))?;
                self.conversation.messages.push(Message::of_paragraphs(role, parts));
                return Ok(());
            }
            "tool_search_output" => {
                let found = self.add_found_tools(item)?;
                let role = Role::Tool { call_id: item.get("call_id").text_or("")?.into() };
                self.conversation
                    .messages
                    .push(Message::with_text(role, format!("Tools found: [{}]", found.join(", "))));
                return Ok(());
            }
            "additional_tools" => return self.add_found_tools(item).map(drop),
            "item_reference" => {
                return Err(item.unsupported(
                    "and this server stores nothing, so send the whole conversation as `input`",
                ));
            }
            _ => {
                return Err(
                    item.unsupported("and only messages, reasoning, calls and their outputs are supported")
                );
            }
        };
        self.conversation.append(Role::Assistant, part);
        Ok(())
    }

    fn add_message(&mut self, job: &Job, message: &Place) -> Result<()> {
        let (role, content) = (Role::from_name(message.get("role").text()?), message.get("content"));
        match role {
            Role::System | Role::Developer => self.instruct(joined(&content)?),
            Role::User | Role::Assistant => parts(job, &role, &content)?
                .into_iter()
                .for_each(|part| self.conversation.append(role.clone(), part)),
            _ => {
                return Err(message
                    .get("role")
                    .invalid(r#"must be "user", "assistant", "system" or "developer""#));
            }
        }
        Ok(())
    }

    /// Adds an item's `tools`, and gives the model's names for them.
    fn add_found_tools(&mut self, item: &Place) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for tool in item.get("tools").items()? {
            names.extend(self.add_tool(&tool, None, true)?);
        }
        Ok(names)
    }

    /// Gives the model's names for the tool, or for a namespace's members. A search `may_repeat` a known tool.
    fn add_tool(&mut self, tool: &Place, namespace: Option<&str>, may_repeat: bool) -> Result<Vec<String>> {
        let name = qualified_name(namespace, tool.value["name"].as_str().unwrap_or(TOOL_SEARCH));
        let parameters = tool.get("parameters").options()?.value;
        match tool.kind()? {
            "function" | "custom" if may_repeat && self.toolbox.has(&name) => {}
            "function" => self.toolbox.add_function(
                tool,
                Offered::new(tool, namespace, ToolKind::Function)?,
                parameters,
            )?,
            "custom" => self.toolbox.add_custom(tool, namespace)?,
            "tool_search" if tool.value["execution"] == "client" => {
                let offered = Offered { name: TOOL_SEARCH.into(), namespace: None, kind: ToolKind::Search };
                self.toolbox.add_function(tool, offered, parameters)?;
            }
            "namespace" if namespace.is_none() => {
                let namespace = tool.get("name").text()?;
                // Each member's name repeats it.
                if namespace.len() > MAX_NAMESPACE_BYTES {
                    return Err(tool
                        .get("name")
                        .invalid(format!("may have at most {MAX_NAMESPACE_BYTES} bytes")));
                }
                let members = tool.get("tools").items()?;
                let names = members.iter().map(|member| self.add_tool(member, Some(namespace), may_repeat));
                return Ok(names.collect::<Result<Vec<_>>>()?.concat());
            }
            _ => return self.toolbox.add_built_in(tool).map(|()| Vec::new()),
        }
        Ok(vec![name])
    }
}

fn text<'a>(part: &Place<'a>) -> Result<&'a str> {
    match part.kind()? {
        "input_text" | "output_text" | "text" | "reasoning_text" | "summary_text" => part.get("text").text(),
        "refusal" => part.get("refusal").text(),
        _ => Err(part.not_text()),
    }
}

fn joined(content: &Place) -> Result<String> {
    Ok(content.texts(text)?.join(PARAGRAPH_BREAK))
}

/// A string, or a list of texts and images.
fn parts(job: &Job, role: &Role, content: &Place) -> Result<Vec<Part>> {
    if content.value.as_array().is_none_or(Vec::is_empty) {
        return Ok(vec![Part::Text(joined(content)?)]);
    }
    let part =
        |given: &Place| job.image_at(given, role).map_or_else(|| Ok(Part::Text(text(given)?.into())), Ok);
    content.items()?.iter().map(part).collect()
}

/// The model's name for the tool that a call or a choice names.
fn called(item: &Place) -> Result<String> {
    Ok(qualified_name(item.value["namespace"].as_str(), item.get("name").text()?))
}

fn tool_choice(choice: &Place) -> Result<ToolChoice> {
    if !choice.value.is_object() {
        let word = choice.text_or("auto").ok().and_then(ToolChoice::of_word);
        return word.ok_or_else(|| choice.invalid(r#"must be "auto", "none" or "required""#));
    }
    match choice.kind()? {
        "function" | "custom" => Ok(ToolChoice::Named(called(choice)?)),
        "allowed_tools" => {
            let names = choice.get("tools").items()?.iter().map(called).collect::<Result<_>>()?;
            ToolChoice::allowed(names, &choice.get("mode"))
        }
        _ => Err(choice.unsupported("and only a function or a custom tool can be chosen")),
    }
}
