//! Notices a checkpoint that changes under a running server: a restart would then continue open
//! answers with another model.

use crate::failure::{Failure, Name};
use std::{fs, time::SystemTime};

type Stamp = Option<(u64, SystemTime)>;

pub struct Stamps(Vec<(String, Stamp)>);

fn stamp(path: &str) -> Stamp {
    fs::metadata(path).and_then(|found| Ok((found.len(), found.modified()?))).ok()
}

impl Stamps {
    pub fn take(paths: &[String]) -> Self {
        Self(paths.iter().map(|path| (path.clone(), stamp(path))).collect())
    }

    pub fn check(&self) -> Result<(), Failure> {
        let Some((path, _)) = self.0.iter().find(|(path, then)| stamp(path) != *then) else { return Ok(()) };
        let how = if stamp(path).is_some() { "has changed" } else { "has gone" };
        Err(Failure::new(Name::ShardFailed, format!("`{path}` {how} since the server started"))
            .with_hint("Start the server again to serve the files as they are now")
            .with(|facts| facts.permanent = true))
    }
}
