//! `shardline download-weights`: fetches a hub model ahead of time.

use crate::{failure::Failure, proto::control::ModelSource, supervisor::Processes};
use std::path::Path;
use tracing::info;

pub async fn download(source: ModelSource) -> Result<(), Failure> {
    if Path::new(&source.model_id).is_dir() {
        info!("`{}` is a folder, so there is nothing to download", source.model_id.escape_debug());
        return Ok(());
    }
    let mut processes = Processes::default();
    let outcome = processes.download(source).await;
    processes.stop().await;
    outcome
}
