//! Passes an answer's events on, and takes memory for them as the answer grows, however slowly its client reads.
//!
//! An answer may usually run to the context length, and seldom does. So it starts with memory for its first
//! tokens only.

use super::error::{ApiError, Result};
use crate::{driver::Events, scheduler::Event, share::Account};
use tokio::sync::mpsc;

/// The tokens for which an answer has memory before it starts.
pub const ASSURED_TOKENS: usize = 1024;
/// It takes memory for this many more at a time, while it still has as many to go.
const STEP_TOKENS: usize = 256;

/// Dropping it cancels the sequence.
pub enum Relay {
    Direct(Events),
    Growing(mpsc::UnboundedReceiver<Result<Event>>),
}

impl Relay {
    pub fn new(mut events: Events, account: Account, max_tokens: usize, token_bytes: usize) -> Self {
        if max_tokens <= ASSURED_TOKENS {
            return Self::Direct(events);
        }
        let (sender, receiver) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let forward = async {
                for tokens in 1.. {
                    let event = events.next().await?;
                    let is_last = event.is_last();
                    if sender.send(Ok(event)).is_err() || is_last {
                        break;
                    } else if tokens % STEP_TOKENS == 0 && tokens + STEP_TOKENS >= ASSURED_TOKENS {
                        account.keep(STEP_TOKENS * token_bytes).await?;
                    }
                }
                Ok(())
            };
            tokio::select! {
                biased;
                () = sender.closed() => {}
                outcome = forward => if let Err(error) = outcome {
                    let _ = sender.send(Err(error));
                },
            }
        });
        Self::Growing(receiver)
    }

    pub async fn next(&mut self) -> Result<Event> {
        match self {
            Self::Direct(events) => Ok(events.next().await?),
            Self::Growing(events) => {
                events.recv().await.unwrap_or_else(|| Err(ApiError::generation("it was cancelled")))
            }
        }
    }

    pub fn cancel(&mut self) {
        match self {
            Self::Direct(events) => events.cancel(),
            Self::Growing(events) => events.close(),
        }
    }
}
