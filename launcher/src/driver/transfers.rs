//! Carries the scheduler's transfers to every rank, beside the steps.

use crate::{
    observe::metrics::{BLOCKS_LOADED, BLOCKS_SAVED},
    proto::shard::{self, shard_client::ShardClient},
    scheduler::{StoredBlock, Transfer},
};
use futures_util::future::join_all;
use std::collections::HashMap;
use tokio::task::{Id, JoinSet};
use tonic::transport::Channel;

#[derive(Default)]
pub struct Transfers {
    open: HashMap<Id, Transfer>,
    calls: JoinSet<Vec<bool>>,
}

#[derive(Clone)]
enum Call {
    Find(shard::BlockKeys),
    Load(shard::StoredBlocks),
    Save(shard::StoredBlocks),
}

impl Transfers {
    pub fn start(&mut self, transfer: Transfer, ranks: Vec<ShardClient<Channel>>) {
        let call = match &transfer {
            Transfer::Find(_, keys) => {
                Call::Find(shard::BlockKeys { keys: keys.iter().map(Vec::from).collect() })
            }
            Transfer::Load(blocks) => Call::Load(message(blocks)),
            Transfer::Save(blocks) => Call::Save(message(blocks)),
        };
        self.open.insert(self.calls.spawn(ask_all(call, ranks)).id(), transfer);
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// A transfer that has ended, with its verdicts. It is `None` at once if none is open. Safe to cancel.
    pub async fn next(&mut self) -> Option<(Transfer, Vec<bool>)> {
        let (id, done) =
            self.calls.join_next_with_id().await?.unwrap_or_else(|panic| (panic.id(), Vec::new()));
        let (transfer, count) = (self.open.remove(&id)?, done.iter().filter(|&&done| done).count() as u64);
        match transfer {
            Transfer::Find(..) => {}
            Transfer::Load(_) => metrics::counter!(BLOCKS_LOADED).increment(count),
            Transfer::Save(_) => metrics::counter!(BLOCKS_SAVED).increment(count),
        }
        Some((transfer, done))
    }

    /// The shards are dead.
    pub fn abandon(&mut self) -> impl Iterator<Item = Transfer> + use<> {
        std::mem::take(self).open.into_values()
    }
}

fn message(blocks: &[StoredBlock]) -> shard::StoredBlocks {
    let block = |block: &StoredBlock| shard::stored_blocks::Block {
        group: block.pool as u32,
        id: block.id,
        key: block.key.into(),
        index: block.index as u32,
    };
    shard::StoredBlocks { blocks: blocks.iter().map(block).collect() }
}

/// It waits for every rank even if one fails, since the others may still be writing to the blocks.
async fn ask_all(call: Call, ranks: Vec<ShardClient<Channel>>) -> Vec<bool> {
    let ask = |mut rank: ShardClient<Channel>| {
        let call = call.clone();
        async move {
            let answer = match call {
                Call::Find(keys) => rank.find_blocks(keys).await,
                Call::Load(blocks) => rank.load_blocks(blocks).await,
                Call::Save(blocks) => rank.save_blocks(blocks).await,
            };
            // The supervisor hears of a shard's death by itself.
            answer.map_or(Vec::new(), |verdicts| verdicts.into_inner().done)
        }
    };
    let both = |one: Vec<bool>, other: Vec<bool>| {
        one.into_iter().zip(other).map(|(one, other)| one && other).collect()
    };
    join_all(ranks.into_iter().map(ask)).await.into_iter().reduce(both).unwrap_or_default()
}
