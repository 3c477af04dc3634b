//! `shardline download-weights`: fetches a hub model ahead of time.

use crate::{failure::Failure, proto::control::ModelSource, supervisor::Processes};
use std::path::Path;
use tracing::info;

pub async fn download(source: ModelSource) -> Result<(), Failure> {
    // A folder's variant of a GGUF model is written `FOLDER:QUANT`.
    let places = [Some(source.model_id.as_str()), source.model_id.rsplit_once(':').map(|(place, _)| place)];
    if let Some(place) = places.into_iter().flatten().find(|place| Path::new(place).exists()) {
        let kind = if Path::new(place).is_dir() { "folder" } else { "file" };
        info!("`{}` is a {kind}, so there is nothing to download", place.escape_debug());
        return Ok(());
    }
    let mut processes = Processes::default();
    let outcome = processes.download(source).await;
    processes.stop().await;
    outcome
}
