//! The OpenAPI schema. A body is parsed once for each group of its fields, so that an error can name its
//! path; the types here put those groups together again, and spell out the fields that take several forms.
#![expect(dead_code, reason = "these types are only described")]

use super::{
    App, about, adapters, agents,
    error::{AnthropicError, OpenAiError, TgiError},
    openai, pooling,
    sampling::{SamplingParams, token_rules::TokenRules},
    sleep, tgi,
};
use axum::{Json, extract::State};
use serde_json::Value;
use utoipa::{
    IntoResponses, OpenApi, ToSchema,
    openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme},
};

#[derive(OpenApi)]
#[openapi(
    info(title = "Shardline", description = "OpenAI's, Anthropic's and TGI's routes for language models."),
    paths(
        openai::chat_completions, openai::completions, agents::responses, about::models,
        pooling::embeddings, pooling::rerank, adapters::load, adapters::unload,
        agents::messages, agents::count_tokens,
        tgi::root, tgi::generate, tgi::generate_stream, tgi::invocations,
        tgi::tokenize::tokenize, tgi::tokenize::chat_tokenize,
        sleep::sleep, sleep::wake_up, sleep::is_sleeping,
        about::info, about::health, about::live, about::status, about::metrics,
    ),
    components(schemas(TgiError, OpenAiError, AnthropicError, tgi::StreamEvent)),
    servers((url = "..")),
)]
struct Description;

pub async fn schema(State(app): State<App>) -> Json<utoipa::openapi::OpenApi> {
    let mut schema = Description::openapi();
    if app.options.keys.are_required() {
        let scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
        schema.components.get_or_insert_default().add_security_scheme("api_key", scheme);
        let key = SecurityRequirement::new("api_key", [""; 0]);
        for (path, item) in &mut schema.paths.paths {
            // The other routes answer without the key, and some of them say more with it.
            let is_needed = item.post.is_some() || path == "/v1/models";
            for operation in item.post.iter_mut().chain(&mut item.get) {
                let none = (!is_needed).then(SecurityRequirement::default);
                operation.security = Some([key.clone()].into_iter().chain(none).collect());
            }
        }
    }
    Json(schema)
}

#[derive(IntoResponses)]
pub enum TgiErrors {
    /// The request was refused, or failed in the model. The message says why
    #[response(status = "4XX")]
    Refused(TgiError),
    /// The server is starting, restarting or stopping
    #[response(status = 503)]
    Unavailable(TgiError),
}

#[derive(IntoResponses)]
pub enum OpenAiErrors {
    /// The request was refused, or failed in the model. The message says why
    #[response(status = "4XX")]
    Refused(OpenAiError),
    /// The server is starting, restarting or stopping
    #[response(status = 503)]
    Unavailable(OpenAiError),
}

#[derive(IntoResponses)]
pub enum AnthropicErrors {
    /// The request was refused, or failed in the model. The message says why
    #[response(status = "4XX")]
    Refused(AnthropicError),
    /// The server is starting, restarting or stopping
    #[response(status = 503)]
    Unavailable(AnthropicError),
}

#[derive(ToSchema)]
#[schema(examples(json!({"inputs": "Once upon a time", "parameters": {"max_new_tokens": 20}})))]
pub struct GenerateRequest {
    /// For a model that takes images, `![](URL)` stands for one
    #[schema(min_length = 1)]
    inputs: String,
    parameters: Option<GenerateParameters>,
    /// On `/` and `/invocations` only
    stream: Option<bool>,
}

#[derive(ToSchema)]
pub struct GenerateParameters {
    #[serde(flatten)]
    own: tgi::Parameters,
    #[serde(flatten)]
    sampling: SamplingParams,
}

#[derive(ToSchema)]
#[schema(examples(json!({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20})))]
pub struct ChatRequest {
    /// A last message from the assistant is continued
    #[schema(min_items = 1)]
    messages: Vec<Message>,
    tools: Option<Vec<Tool>>,
    tool_choice: Option<ToolChoice>,
    #[serde(flatten)]
    conversation: super::conversation::ConversationOptions,
    #[serde(flatten)]
    own: openai::ChatFields,
    #[serde(flatten)]
    common: openai::CommonFields,
    #[serde(flatten)]
    token_rules: TokenRules,
    #[serde(flatten)]
    sampling: SamplingParams,
}

#[derive(ToSchema)]
#[schema(examples(json!({"prompt": "Once upon a time", "max_tokens": 20})))]
pub struct CompletionRequest {
    prompt: Prompts,
    #[serde(flatten)]
    own: openai::CompletionFields,
    #[serde(flatten)]
    common: openai::CommonFields,
    #[serde(flatten)]
    token_rules: TokenRules,
    #[serde(flatten)]
    sampling: SamplingParams,
}

/// A body with `inputs` is TGI's, one with `messages` a chat, and any other a completion
#[derive(ToSchema)]
#[serde(untagged)]
pub enum Invocation {
    Generate(GenerateRequest),
    Chat(ChatRequest),
    Completion(CompletionRequest),
}

#[derive(ToSchema)]
#[serde(untagged)]
pub enum Strings {
    One(String),
    Several(Vec<String>),
}

#[derive(ToSchema)]
#[serde(untagged)]
pub enum Prompts {
    Texts(Strings),
    Ids(Vec<u32>),
    SeveralIds(Vec<Vec<u32>>),
}

/// Further keys reach the chat template as they are
#[derive(ToSchema)]
pub struct Message {
    #[schema(min_length = 1, examples("system", "user", "assistant", "tool"))]
    role: String,
    content: Option<Content>,
    /// An earlier answer's thinking. It may also be named `reasoning_content`
    reasoning: Option<String>,
    name: Option<String>,
    tool_calls: Option<Vec<PastCall>>,
    tool_call_id: Option<String>,
}

#[derive(ToSchema)]
#[serde(untagged)]
pub enum Content {
    Text(String),
    Parts(Vec<ContentPart>),
}

#[derive(ToSchema)]
#[serde(untagged)]
pub enum ContentPart {
    Text(TextPart),
    Image(ImagePart),
}

#[derive(ToSchema)]
pub struct ImagePart {
    #[schema(pattern = "^image_url$")]
    r#type: String,
    image_url: ImageUrl,
}

#[derive(ToSchema)]
pub struct ImageUrl {
    /// A `data:` URL of a PNG, JPEG, WebP or GIF file, or a URL on one of `--allow-image-hosts`
    url: String,
}

#[derive(ToSchema)]
pub struct TextPart {
    #[schema(pattern = "^text$")]
    r#type: String,
    text: String,
}

#[derive(ToSchema)]
pub struct PastCall {
    id: Option<String>,
    function: PastFunction,
}

#[derive(ToSchema)]
pub struct PastFunction {
    name: String,
    /// A JSON object, or its text
    arguments: Option<Value>,
}

/// A tool of the type `custom`, which takes free text, has `custom` in place of `function`
#[derive(ToSchema)]
pub struct Tool {
    #[schema(pattern = "^function$")]
    r#type: Option<String>,
    function: Function,
}

#[derive(ToSchema)]
pub struct Function {
    #[schema(min_length = 1)]
    name: String,
    description: Option<String>,
    /// A JSON Schema of the arguments
    #[schema(value_type = Option<Object>)]
    parameters: Option<Value>,
    /// Refuses a schema that is not valid, or that nothing fits
    strict: Option<bool>,
}

/// `auto`, `none`, `required`, one function, or an object of the type `allowed_tools`
#[derive(ToSchema)]
#[serde(untagged)]
pub enum ToolChoice {
    Word(String),
    Function { r#type: Option<String>, function: FunctionName },
}

#[derive(ToSchema)]
pub struct FunctionName {
    name: String,
}

/// A server-sent event
#[derive(ToSchema)]
pub struct Event {
    /// JSON: on TGI's routes a `StreamEvent`, and on OpenAI's a chunk shaped like the whole reply. The last
    /// may be an error instead. OpenAI's routes end with `[DONE]`
    data: String,
}

/// The reply of whichever route the body belongs to
#[derive(ToSchema)]
pub struct AnyReply(Value);
