//! Sparse attention: pooling tokens into entries, choosing entries with an indexer, and attending to those.
//! `shardline.graph.nodes` defines the ops.
//!
//! An entry lies in one piece, so reading a few of them touches nothing else. Each op goes row by row, and
//! takes a row's entries in order, so neither chunks nor neighbours change a bit.

mod attend;
mod entries;
mod pool;
mod products;
mod select;

pub use {attend::attend_sparse, pool::pool, select::select_entries};
