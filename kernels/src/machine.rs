//! What ops run on: an instruction set, threads, and the link to the other shards.

use crate::{
    Result,
    exchange::Exchange,
    pool::{Pool, Scratch},
    simd::Isa,
};
use std::sync::atomic::{AtomicBool, AtomicU64};

/// Grows with every op and task. Another thread reports it, to tell a frozen shard from a slow one.
pub static PROGRESS: AtomicU64 = AtomicU64::new(0);
/// Whether this process is waiting for another rank.
pub static WAITING: AtomicBool = AtomicBool::new(false);

pub struct Machine {
    pub isa: Isa,
    pub pool: Pool,
    /// This holds the running matmul's activations, in the order that its tiles read them.
    pub packed_rows: Scratch,
    pub exchange: Option<Exchange>,
}

impl Machine {
    pub fn new(isa: &str, threads: usize) -> Result<Self> {
        let isa = Isa::named(isa).ok_or_else(|| format!("this CPU cannot run `{isa}`"))?;
        let pool = Pool::new(threads).map_err(|error| format!("cannot start {threads} threads: {error}"))?;
        Ok(Self { isa, pool, packed_rows: Scratch::default(), exchange: None })
    }
}
