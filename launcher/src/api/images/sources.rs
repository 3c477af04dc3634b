//! Finds the images in a request's body, in each API's spelling.

use crate::api::{
    error::{ApiError, Result},
    fields,
};
use bytes::Bytes;
use data_url::{DataUrl, forgiving_base64};
use regex::Regex;
use serde_json::{Value, json};
use std::sync::LazyLock;

/// The type of a part that has given up its image. No API has it.
pub const TAKEN_IMAGE: &str = "image of the request";
/// The members of a body, of a message and of a part that can lead to an image.
const CONTAINERS: [&str; 5] = ["messages", "input", "content", "output", "source"];

/// TGI's way to put an image into `inputs`.
pub static MARKDOWN: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"!\[\]\(([^)]*)\)").expect("the pattern is valid"));

pub struct Source {
    /// Where it is in the request, for a complaint.
    pub path: String,
    pub content: Content,
}

pub enum Content {
    Url(String),
    Base64(String),
    File(Bytes),
}

impl Content {
    pub fn len(&self) -> usize {
        match self {
            Self::Url(text) | Self::Base64(text) => text.len(),
            Self::File(data) => data.len(),
        }
    }

    /// A URL must be a `data:` URL. Its media type is not believed, since the file itself tells its format.
    pub fn into_file(self) -> Option<Bytes> {
        match self {
            Self::Url(url) => Some(DataUrl::process(&url).ok()?.decode_to_vec().ok()?.0.into()),
            Self::Base64(text) => Some(forgiving_base64::decode_to_vec(text.as_bytes()).ok()?.into()),
            Self::File(data) => Some(data),
        }
    }
}

pub fn is_data_url(url: &str) -> bool {
    url.trim_start().get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"))
}

pub fn in_markdown(body: &Value) -> Vec<Source> {
    let found = MARKDOWN.captures_iter(body["inputs"].as_str().unwrap_or_default());
    found.map(|image| Source { path: "inputs".into(), content: Content::Url(image[1].into()) }).collect()
}

/// Leaves each image's index in its place.
pub fn take_parts(body: &mut Value) -> Result<Vec<Source>> {
    let mut sources = Vec::new();
    take_from(body, "", &mut sources)?;
    Ok(sources)
}

pub fn index_of(part: &Value) -> Option<usize> {
    part["index"].as_u64().filter(|_| part["type"] == TAKEN_IMAGE).map(|index| index as usize)
}

fn take_from(object: &mut Value, path: &str, sources: &mut Vec<Source>) -> Result<()> {
    // A call's `input` is the model's own JSON, whatever it looks like.
    for key in CONTAINERS.into_iter().filter(|&key| key != "input" || path.is_empty()) {
        match object.get_mut(key) {
            Some(Value::Array(items)) => {
                for (index, item) in items.iter_mut().enumerate().filter(|(_, item)| item.is_object()) {
                    let path = format!("{path}{key}[{index}]");
                    match take_content(item, &path)? {
                        Some(content) => {
                            *item = json!({"type": TAKEN_IMAGE, "index": sources.len()});
                            sources.push(Source { path, content });
                        }
                        None => take_from(item, &format!("{path}."), sources)?,
                    }
                }
            }
            Some(inner @ Value::Object(_)) => take_from(inner, &format!("{path}{key}."), sources)?,
            _ => {}
        }
    }
    Ok(())
}

/// Gives `None` for a part that is no image.
fn take_content(part: &mut Value, path: &str) -> Result<Option<Content>> {
    let (pointer, wrap): (_, fn(String) -> Content) =
        match (part["type"].as_str(), part["source"]["type"].as_str()) {
            (Some("image_url" | "input_image"), _) if part["image_url"].is_object() => {
                ("/image_url/url", Content::Url)
            }
            (Some("image_url" | "input_image"), _) if part["file_id"].is_null() => {
                ("/image_url", Content::Url)
            }
            (Some("image"), Some("base64")) => ("/source/data", Content::Base64),
            (Some("image"), Some("url")) => ("/source/url", Content::Url),
            (Some("image" | "image_url" | "input_image"), _) => {
                let complaint =
                    "must hold its image as base64 or by a URL, since this server stores no files";
                return Err(ApiError::invalid(path, complaint));
            }
            _ => return Ok(None),
        };
    if part["detail"] == "low" || part["image_url"]["detail"] == "low" {
        fields::log_once("detail".into());
    }
    match part.pointer_mut(pointer).map(Value::take) {
        Some(Value::String(text)) => Ok(Some(wrap(text))),
        _ => Err(ApiError::invalid(&format!("{path}{}", pointer.replace('/', ".")), "must be a string")),
    }
}
