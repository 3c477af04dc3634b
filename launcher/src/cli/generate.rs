//! The flags that `shardline generate` has besides those of `serve`.

use std::path::PathBuf;

#[derive(clap::Args)]
pub struct BatchFiles {
    /// A JSON Lines file, with a completions or chat request on each line
    #[arg(long, value_name = "FILE")]
    pub input: PathBuf,
    /// Gets one record for each request; a run that was interrupted goes on where this file ends
    #[arg(long, value_name = "FILE")]
    pub output: PathBuf,
}
