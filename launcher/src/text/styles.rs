//! The flags that overrule how a model's answers are read.

#[derive(Clone, Default, clap::Args)]
pub struct StyleFlags {}
