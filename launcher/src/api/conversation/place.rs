//! A part of a request's body that knows its path, so that a complaint can name it.

use crate::api::{
    body::excerpt,
    error::{ApiError, Result},
    images::TAKEN_IMAGE,
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use std::fmt::Display;

pub struct Place<'a> {
    pub value: &'a Value,
    path: String,
}

impl<'a> Place<'a> {
    pub fn of(body: &'a Value) -> Self {
        Self { value: body, path: String::new() }
    }

    pub fn get(&self, key: &str) -> Self {
        let path = if self.path.is_empty() { key.into() } else { format!("{}.{key}", self.path) };
        Self { value: &self.value[key], path }
    }

    /// `None` if it is absent or null.
    pub fn given(self) -> Option<Self> {
        (!self.value.is_null()).then_some(self)
    }

    pub fn invalid(&self, complaint: impl Display) -> ApiError {
        ApiError::invalid(&self.path, complaint)
    }

    fn expected(&self, what: &str) -> ApiError {
        self.invalid(if self.value.is_null() { "is required".into() } else { format!("must be {what}") })
    }

    pub fn text(&self) -> Result<&'a str> {
        self.value.as_str().ok_or_else(|| self.expected("a string"))
    }

    pub fn text_or(&self, usual: &'static str) -> Result<&'a str> {
        if self.value.is_null() { Ok(usual) } else { self.text() }
    }

    pub fn required(self) -> Result<Self> {
        if self.value.is_null() { Err(self.invalid("is required")) } else { Ok(self) }
    }

    /// Reads the value as a `T`, or as `None` if it is left out.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        Option::deserialize(self.value)
            .map_err(|error| self.invalid(format!("is wrong: {}", excerpt(&error.to_string()))))
    }

    pub fn object(self) -> Result<Self> {
        if self.value.is_object() { Ok(self) } else { Err(self.expected("an object")) }
    }

    /// An object that may be left out.
    pub fn options(self) -> Result<Self> {
        if self.value.is_null() { Ok(self) } else { self.object() }
    }

    /// The objects of a list, which may be left out.
    pub fn items(&self) -> Result<Vec<Self>> {
        let item = |(index, value)| Self { value, path: format!("{}[{index}]", self.path) }.object();
        match self.value {
            Value::Null => Ok(Vec::new()),
            Value::Array(items) => items.iter().enumerate().map(item).collect(),
            _ => Err(self.expected("a list")),
        }
    }

    pub fn kind(&self) -> Result<&'a str> {
        self.get("type").text()
    }

    pub fn kind_or(&self, usual: &'static str) -> Result<&'a str> {
        self.get("type").text_or(usual)
    }

    pub fn unsupported(&self, why: &str) -> ApiError {
        self.invalid(format!(
            "has the type `{}`, {why}",
            excerpt(self.value["type"].as_str().unwrap_or_default())
        ))
    }

    pub fn not_text(&self) -> ApiError {
        match self.value["type"].as_str() {
            Some(TAKEN_IMAGE) => {
                self.invalid("is an image, which only a user's message or a tool's result can hold")
            }
            _ => self.unsupported("and only text and images are supported"),
        }
    }

    /// A string, or a list of parts whose texts `read` gives.
    pub fn texts(&self, read: impl Fn(&Self) -> Result<&'a str>) -> Result<Vec<&'a str>> {
        match self.value {
            Value::String(text) => Ok(vec![text]),
            Value::Array(_) => self.items()?.iter().map(read).collect(),
            _ => Err(self.expected("a string or a list of text parts")),
        }
    }
}
