//! Shardline's CPU kernels.
//!
//! Python describes a model's step once, as a [`program::Program`] of ops over fixed buffers, and
//! replays it through [`ffi`]. Every output element has one summation order, whatever the number of
//! rows or threads, so a sequence's bits do not depend on its neighbours.

/// Returns an error with this message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

mod array;
mod element;
mod exchange;
pub mod ffi;
mod limits;
mod machine;
mod math;
mod ops;
mod pool;
mod program;
mod simd;
mod wait;

type Result<T> = std::result::Result<T, String>;
