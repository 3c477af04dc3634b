//! The query of a route that has no body.

use super::{
    App, ServedModel,
    error::{ApiError, Result},
    loaded::Named,
};
use axum::http::{HeaderMap, Uri};
use std::{collections::HashMap, sync::Arc};

pub struct Query(HashMap<String, String>);

impl Query {
    pub fn of(uri: &Uri) -> Self {
        Self(form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect())
    }

    /// Refuses any other value for this name.
    pub fn expect(&self, name: &str, values: &[&str]) -> Result<()> {
        match self.0.get(name).filter(|given| !values.contains(&given.as_str())) {
            Some(_) => Err(ApiError::invalid(name, format!("must be {}", values.join(" or ")))),
            None => Ok(()),
        }
    }

    pub fn named_model<'a>(&self, app: &'a App) -> Result<Option<&'a Arc<ServedModel>>> {
        let named = self.0.get("model").map(|model| Named { model: model.clone(), ..Named::default() });
        named.map(|named| app.model_for(&named)).transpose()
    }

    /// The same for a route that needs no key. Naming a model does, or anybody could try names out.
    pub fn model<'a>(&self, app: &'a App, headers: &HeaderMap) -> Result<Option<&'a Arc<ServedModel>>> {
        if self.0.contains_key("model") {
            app.options.keys.check(headers)?;
        }
        self.named_model(app)
    }
}
