//! From a Messages request to a typed conversation. Here a `block` is what Anthropic's API calls a content block.

use crate::{
    api::{
        Job,
        conversation::{
            ConversationOptions, ConversationRequest, Offered, Place, ToolChoice, ToolKind, Toolbox,
        },
        error::Result,
    },
    text::conversation::{Call, Conversation, Message, Part, Role, Tool},
};
use serde_json::Value;
use std::collections::HashMap;

/// Claude Code's first system content block. It is meant for Anthropic's servers and differs from one request to
/// the next, so in the prompt it would defeat the prefix cache.
const BILLING_NOTE: &str = "x-anthropic-billing-header:";

pub fn conversation(job: &Job, body: &Value) -> Result<ConversationRequest> {
    let (given, mut reader) = (Place::of(body), Reader::default());
    given.get("tools").items()?.iter().try_for_each(|tool| reader.add_tool(tool))?;
    if let Some(system) = given.get("system").given() {
        for text in system.texts(plain_text)? {
            let after_note =
                text.strip_prefix(BILLING_NOTE).map(|note| note.split_once('\n').unwrap_or_default().1);
            reader.instruct(after_note.unwrap_or(text).into());
        }
    }
    let messages = given.get("messages").items()?;
    if messages.is_empty() {
        return Err(given.get("messages").invalid("must hold at least one message"));
    }
    messages.iter().try_for_each(|message| reader.add_message(job, message))?;

    let Reader { conversation, mut toolbox, .. } = reader;
    let choice = given.get("tool_choice").options()?;
    toolbox.choice = match choice.kind_or("auto")? {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "any" => ToolChoice::Required,
        "tool" => ToolChoice::Named(choice.get("name").text()?.into()),
        _ => return Err(choice.unsupported("and there are auto, any, tool and none")),
    };
    Ok(ConversationRequest { messages: conversation.messages, toolbox, options: options(&given)? })
}

/// The JSON Schema that the answer must fit.
pub fn schema(body: &Value) -> Result<Option<Value>> {
    let given = Place::of(body);
    let format = given.get("output_config").get("format").given().or(given.get("output_format").given());
    let schema = |format: Place| match format.kind()? {
        "json_schema" => Ok(format.get("schema").object()?.value.clone()),
        _ => Err(format.unsupported("and there is only json_schema")),
    };
    format.map(schema).transpose()
}

fn options(given: &Place) -> Result<ConversationOptions> {
    let mut options = ConversationOptions::read(given.value)?;
    let one_call: Option<bool> = given.get("tool_choice").get("disable_parallel_tool_use").parse()?;
    options.parallel_tool_calls = one_call.map(|one_call| !one_call).or(options.parallel_tool_calls);
    options.reasoning_effort = given.get("output_config").get("effort").parse()?.or(options.reasoning_effort);
    // Without `thinking`, the template's own default holds.
    if let Some(thinking) = given.get("thinking").options()?.given() {
        options.thinks = Some(match thinking.kind()? {
            "enabled" | "adaptive" | "between_tools" => true,
            "disabled" => false,
            _ => return Err(thinking.unsupported("and there are enabled, adaptive and disabled")),
        });
        options.thinking_token_budget =
            thinking.get("budget_tokens").parse()?.or(options.thinking_token_budget);
    }
    Ok(options)
}

#[derive(Default)]
struct Reader {
    conversation: Conversation,
    toolbox: Toolbox,
    /// The tools that a content block has withdrawn, and that a later one may offer again.
    withdrawn: HashMap<String, (Tool, Offered)>,
}

impl Reader {
    fn add_tool(&mut self, tool: &Place) -> Result<()> {
        if tool.kind_or("custom")? != "custom" {
            return self.toolbox.add_built_in(tool);
        }
        let schema = tool.get("input_schema").object()?;
        self.toolbox.add_function(tool, Offered::new(tool, None, ToolKind::Function)?, schema.value)
    }

    fn instruct(&mut self, text: String) {
        if !text.is_empty() {
            self.conversation.append(Role::System, Part::Text(text));
        }
    }

    fn add_message(&mut self, job: &Job, message: &Place) -> Result<()> {
        let (role, content) = (Role::from_name(message.get("role").text()?), message.get("content"));
        if !matches!(role, Role::System | Role::User | Role::Assistant) {
            return Err(message.get("role").invalid(r#"must be "user", "assistant" or "system""#));
        } else if content.value.is_array() {
            return content.items()?.iter().try_for_each(|block| self.add_content_block(job, &role, block));
        }
        self.conversation.append(role, Part::Text(content.texts(plain_text)?.concat()));
        Ok(())
    }

    fn add_content_block(&mut self, job: &Job, role: &Role, block: &Place) -> Result<()> {
        let part = match (block.kind()?, role) {
            ("thinking", Role::Assistant) => Part::Thinking(block.get("thinking").text()?.into()),
            // Only the model that wrote it could read it.
            ("redacted_thinking", Role::Assistant) => return Ok(()),
            ("tool_use", Role::Assistant) => {
                let input = block.get("input").object()?.value.as_object().cloned().unwrap_or_default();
                Part::Call(Call::new(block.get("id").text()?, block.get("name").text()?, input))
            }
            ("tool_result", Role::User) => {
                let role = Role::Tool { call_id: block.get("tool_use_id").text()?.into() };
                let mut result =
                    Message::of_paragraphs(role.clone(), parts_in(job, &role, &block.get("content"))?);
                if block.value["is_error"] == true {
                    result.prefix("Error: ");
                }
                self.conversation.messages.push(result);
                return Ok(());
            }
            ("thinking" | "redacted_thinking" | "tool_use" | "tool_result", _) => {
                return Err(
                    block.unsupported(&format!("which a message from the {} cannot hold", role.name()))
                );
            }
            ("tool_addition", _) => Part::Text(is_available(self.offer(&block.get("tool").object()?)?)),
            ("tool_removal", _) => {
                let name = block.get("tool").get("name").text()?;
                self.withdrawn.extend(self.toolbox.remove(name).map(|tool| (name.into(), tool)));
                Part::Text(format!("The tool {name} is not available any more."))
            }
            _ => {
                parts_of(job, role, block)?
                    .into_iter()
                    .for_each(|part| self.conversation.append(role.clone(), part));
                return Ok(());
            }
        };
        self.conversation.append(role.clone(), part);
        Ok(())
    }

    /// Adds the tool that a content block defines or refers to, and gives its name.
    fn offer<'a>(&mut self, tool: &Place<'a>) -> Result<&'a str> {
        if tool.kind()? == "tool_definition" {
            let definition = tool.get("definition").object()?;
            let name = definition.get("name").text()?;
            self.toolbox.remove(name);
            return self.add_tool(&definition).map(|()| name);
        } else if tool.kind()? != "tool_reference" {
            return Err(tool.unsupported("and there are tool_reference and tool_definition"));
        }
        let name = tool.get("name").text()?;
        match self.withdrawn.remove(name) {
            Some(withdrawn) if !self.toolbox.has(name) => self.toolbox.put_back(withdrawn),
            _ if self.toolbox.has(name) => {}
            _ => return Err(tool.get("name").invalid("names no tool of `tools`")),
        }
        Ok(name)
    }
}

/// Every tool is in the prompt from the start, deferred or not, so a content block only has to point it out.
fn is_available(name: &str) -> String {
    format!("The tool {name} is available.")
}

fn plain_text<'a>(block: &Place<'a>) -> Result<&'a str> {
    if block.kind()? == "text" { block.get("text").text() } else { Err(block.not_text()) }
}

/// A string or a list of content blocks, which may be left out.
fn parts_in(job: &Job, role: &Role, content: &Place) -> Result<Vec<Part>> {
    match content.value {
        Value::String(text) => Ok(vec![Part::Text(text.clone())]),
        _ => Ok(content
            .items()?
            .iter()
            .map(|block| parts_of(job, role, block))
            .collect::<Result<Vec<_>>>()?
            .concat()),
    }
}

/// Each text is a paragraph.
fn parts_of(job: &Job, role: &Role, block: &Place) -> Result<Vec<Part>> {
    let text = |text: &str| vec![Part::Text(text.into())];
    let (labels, parts) = match block.kind()? {
        _ if let Some(image) = job.image_at(block, role) => return Ok(vec![image]),
        "tool_reference" => return Ok(text(&is_available(block.get("tool_name").text()?))),
        "search_result" => (["title", "source"], parts_in(job, role, &block.get("content"))?),
        "document" => match block.value["source"]["type"].as_str() {
            Some("text") => (["title", "context"], text(block.get("source").get("data").text()?)),
            Some("content") => {
                (["title", "context"], parts_in(job, role, &block.get("source").get("content"))?)
            }
            _ => return Err(block.unsupported("and only one with a `source` of text is supported")),
        },
        _ => return Ok(text(plain_text(block)?)),
    };
    if block.value["citations"]["enabled"] == true {
        return Err(block.get("citations").invalid("is not supported"));
    }
    let labels = labels.into_iter().filter_map(|key| block.value[key].as_str());
    Ok(labels.flat_map(text).chain(parts).collect())
}
