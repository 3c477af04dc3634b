//! From a `GenerateRequest` to a generation request, by the rules that the HTTP routes have.

use crate::{
    api::{
        Job,
        conversation::{ConversationRequest, Rendered},
        error::{ApiError, Result},
        generation::GenerationRequest,
        images::{Content, Source},
        sampling::SamplingParams,
        structure::{self, Constraint},
        tokenizing::Wanted,
        validate,
    },
    proto::{
        inference::{GenerateRequest, generate_request::Grammar},
        shard::sampling::Logprobs,
    },
    text::conversation::{Message, Part, Role},
};

pub fn translate(job: &Job, given: &GenerateRequest) -> Result<(GenerationRequest, Option<Constraint>)> {
    validate::generates(job)?;
    let params = SamplingParams::from_grpc(given);
    let mut sampling = params.for_grpc(job)?;
    sampling.top_n = validate::top_n(job, "top_logprobs", Some(given.top_logprobs.into()))?;
    if given.logprobs || sampling.top_n > 0 {
        sampling.set_logprobs(Logprobs::Raw);
    }
    let (prompt, rendered) = prompt(job, given)?;
    sampling.count_from = prompt.len() as u32;
    let asked = given.max_new_tokens.map(i64::from);
    let mut request = GenerationRequest {
        max_new_tokens: validate::new_tokens(job, "max_new_tokens", asked, 1, prompt.len())?,
        prompt,
        sampling,
        stops: params.stops(job)?,
        ignore_eos: given.ignore_eos,
        ..Default::default()
    };
    let constraint = given.grammar.clone().map(|grammar| match grammar {
        Grammar::JsonSchema(text) => structure::json_schema(job, "json_schema", text.into()),
        Grammar::Regex(pattern) => structure::regex(job, "regex", pattern),
    });
    let constraint = match rendered {
        Some(rendered) => rendered.apply_to(job, &mut request, constraint.transpose()?)?,
        None => constraint.transpose()?,
    };
    Ok((request, constraint))
}

/// The images of all the messages, in order.
pub fn images(given: &GenerateRequest) -> Result<Vec<Source>> {
    let mut sources = Vec::new();
    for (index, message) in
        given.messages.iter().enumerate().filter(|(_, message)| !message.images.is_empty())
    {
        let path = format!("messages[{index}].images");
        if !["user", "tool"].contains(&message.role.as_str()) {
            return Err(ApiError::invalid(&path, "can only be in a user's message or a tool's result"));
        }
        let source =
            |(index, data)| Source { path: format!("{path}[{index}]"), content: Content::File(data) };
        sources.extend(message.images.iter().cloned().enumerate().map(source));
    }
    Ok(sources)
}

/// The ids, and the conversation if they come from one.
fn prompt(job: &Job, given: &GenerateRequest) -> Result<(Vec<u32>, Option<Rendered>)> {
    let (field, ids, rendered) = match (&*given.prompt, &*given.prompt_ids, &*given.messages) {
        (text, [], []) => ("prompt", job.encode("prompt", text, true, Wanted::Prompt)?, None),
        ("", ids, []) => ("prompt_ids", ids.to_vec(), None),
        ("", [], messages) => {
            if let Some(index) = messages.iter().position(|message| message.role.is_empty()) {
                return Err(ApiError::invalid(&format!("messages[{index}].role"), "must not be empty"));
            }
            let mut image_parts = (0..).map_while(|index| job.image_part(index));
            let messages = messages.iter().map(|each| {
                let images = image_parts.by_ref().take(each.images.len());
                Message::new(
                    Role::from_name(&each.role),
                    images.chain([Part::Text(each.content.clone())]).collect(),
                )
            });
            let conversation = ConversationRequest { messages: messages.collect(), ..Default::default() };
            let rendered = conversation.render_to_answer(job)?;
            ("messages", rendered.ids(), Some(rendered))
        }
        _ => {
            return Err(ApiError::invalid(
                "prompt",
                "or `prompt_ids` or `messages` may be given, but only one",
            ));
        }
    };
    validate::prompt(job, field, &ids)?;
    Ok((ids, rendered))
}
