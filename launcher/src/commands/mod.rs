//! The commands that start a model, and the launch that they share.

pub mod check;
pub mod generate;
pub mod launch;
pub mod serve;
