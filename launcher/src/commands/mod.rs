//! What each subcommand does once `cli` has parsed it, and the launch that `serve` and `generate` share.

pub mod check;
pub mod download;
pub mod generate;
mod launch;
pub mod quantize;
pub mod serve;
pub mod several;
