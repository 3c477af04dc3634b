//! The calls that come before a request or an adapter is taken on. Like steps, they outlast restarts of the shards.

use super::handle::{Closed, Command, Handle, gone};
use crate::proto::shard::{self, shard_client::ShardClient};
use futures_util::future::try_join_all;
use std::time::Duration;
use tonic::{Status, transport::Channel};

/// A question that fails so often is taken for the cause.
const ATTEMPTS: usize = 3;
/// If a call has failed and no restart begins within this time, it is made again to the same shards.
const RESTART_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub enum Shards {
    Restarting,
    /// A client for each rank.
    Serving(Vec<ShardClient<Channel>>),
    Closed(Closed),
}

pub enum Unanswered {
    Closed(Closed),
    /// The shards failed at every attempt.
    Failed,
}

impl Handle {
    pub async fn describe_image(&self, image: shard::Image) -> Result<shard::ImageLayout, Unanswered> {
        self.ask(|mut ranks| {
            let image = image.clone();
            async move { Ok(ranks[0].describe_image(image).await?.into_inner()) }
        })
        .await
    }

    /// Gives each rank's verdict.
    pub async fn check_adapter(
        &self,
        adapter: shard::Adapter,
    ) -> Result<Vec<shard::AdapterVerdict>, Unanswered> {
        self.ask(|ranks| {
            try_join_all(ranks.into_iter().map(|mut rank| {
                let adapter = adapter.clone();
                async move { Ok(rank.check_adapter(adapter).await?.into_inner()) }
            }))
        })
        .await
    }

    async fn ask<T, Call: Future<Output = Result<T, Status>>>(
        &self,
        call: impl Fn(Vec<ShardClient<Channel>>) -> Call,
    ) -> Result<T, Unanswered> {
        let mut shards = self.shards.clone();
        for _ in 0..ATTEMPTS {
            let present = shards.wait_for(|shards| !matches!(shards, Shards::Restarting)).await;
            let ranks = match present.map(|shards| shards.clone()) {
                Ok(Shards::Serving(ranks)) => ranks,
                Ok(Shards::Closed(closed)) => return Err(Unanswered::Closed(closed)),
                _ => return Err(Unanswered::Closed(gone())),
            };
            tokio::select! {
                answer = call(ranks) => match answer {
                    Ok(answer) => return Ok(answer),
                    Err(_) => _ = tokio::time::timeout(RESTART_PATIENCE, shards.changed()).await,
                },
                _ = shards.changed() => {}
            }
        }
        // Otherwise one client could use up `--max-restarts` with a file that crashes a decoder.
        self.send(Command::NoteProgress);
        Err(Unanswered::Failed)
    }
}
