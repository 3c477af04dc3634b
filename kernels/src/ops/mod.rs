//! The ops, which `shardline.graph.nodes` defines. Each builder checks its arguments once and returns a
//! closure that runs on any number of rows. What depends on the arrays' contents (ids, positions, KV cache
//! blocks) is checked on every run.
//!
//! A builder's comment lists its arrays and numbers in the order that it takes them. Arrays are `f32` unless
//! it says otherwise, and `rows` is the number of rows in the step.

mod adapters;
mod attention;
mod experts;
mod linear;
mod matrix;
mod output;
mod quantized;
mod recurrent;
mod rowwise;
mod runs;
mod sample;
mod spans;
mod sparse;
mod streams;
mod superblocks;
mod tiles;

use crate::{
    Result,
    array::Arguments,
    element::{Bf16, F16, Fp8, Scalar},
    limits,
    machine::Machine,
    math,
    simd::Simd,
};

pub type Op = Box<dyn Fn(&mut Machine, usize) -> Result<()>>;

/// Calls a builder for the element type of the next array.
macro_rules! for_element {
    ($($builder:ident)::+, $simd:expr, $arguments:expr) => {
        match $arguments.next_dtype() {
            Some(Bf16::CODE) => $($builder)::+::<S, Bf16>($simd, $arguments),
            Some(F16::CODE) => $($builder)::+::<S, F16>($simd, $arguments),
            _ => $($builder)::+::<S, f32>($simd, $arguments),
        }
    };
}

pub fn build<S: Simd>(simd: S, name: &str, arguments: &mut Arguments) -> Result<Op> {
    match name {
        "pack" => for_element!(matrix::pack, simd, arguments),
        "embed" => for_element!(matrix::embed, simd, arguments),
        "linear" => for_element!(linear::linear, simd, arguments),
        "adapt" => for_element!(adapters::adapt, simd, arguments),
        "clamp" => rowwise::clamp(simd.plain(), arguments),
        "embed_quantized" => quantized::embed(simd, arguments),
        "linear_quantized" => quantized::linear(simd, arguments),
        "embed_superblocks" => superblocks::embed(simd.plain(), arguments),
        "linear_superblocks" => superblocks::linear(simd.plain(), arguments),
        "route" => experts::route(simd, arguments),
        "route_by_token" => experts::route_by_token(simd.plain(), arguments),
        "experts" => experts::experts(simd, arguments),
        "scale" => rowwise::scale(simd, arguments),
        "tanh" => rowwise::activate(simd, arguments, math::tanh),
        "sigmoid" => rowwise::activate(simd, arguments, math::sigmoid),
        "clamped" => rowwise::clamped(simd, arguments),
        "convolve" => recurrent::convolve(simd, arguments),
        "recur" => recurrent::recur(simd, arguments),
        "scan" => recurrent::scan(simd.plain(), arguments),
        "pool" => sparse::pool(simd.plain(), arguments),
        "select_entries" => sparse::select_entries(simd.plain(), arguments),
        "attend_sparse" => sparse::attend_sparse(simd.plain(), arguments),
        "dot_runs" => runs::dot_runs(simd.plain(), arguments),
        "norm_runs" => runs::norm_runs(simd.plain(), arguments),
        "mix_streams" => streams::mix_streams(simd.plain(), arguments),
        "stream_weights" => streams::stream_weights(simd.plain(), arguments),
        "scale_by_position" => rowwise::scale_by_position(simd.plain(), arguments),
        "attend" if arguments.next_dtype() == Some(Fp8::CODE) => attention::attend::<S, Fp8>(simd, arguments),
        "attend" if arguments.next_dtype() == Some(i32::CODE) => attention::integer::attend(simd, arguments),
        "attend" => for_element!(attention::attend, simd, arguments),
        "add" => rowwise::add(simd, arguments),
        "rms_norm" => rowwise::rms_norm(simd, arguments),
        "layer_norm" => rowwise::layer_norm(simd, arguments),
        "rotate" => rowwise::rotate(simd, arguments),
        "pick" => rowwise::select_rows(simd, arguments),
        "silu" => rowwise::activate(simd, arguments, math::silu),
        "gelu" => rowwise::activate(simd, arguments, math::gelu),
        "gelu_tanh" => rowwise::activate(simd, arguments, math::gelu_tanh),
        "relu" => rowwise::activate(simd, arguments, math::relu),
        "relu2" => rowwise::activate(simd.plain(), arguments, math::relu2),
        "root_sigmoid" => rowwise::activate(simd.plain(), arguments, math::root_sigmoid),
        "identity" => rowwise::activate(simd.plain(), arguments, |x| x),
        "sample" => sample::sample(simd, arguments),
        "all_reduce" => all_reduce(simd, arguments),
        "all_gather" => all_gather(arguments),
        "read" => limits::read(simd, arguments),
        _ => Err("there is no such op".into()),
    }
}

const NOT_JOINED: &str = "this machine has not joined a group";

/// Sums `local` over all ranks, and then adds a residual if one is given.
///
/// Arrays: total, local and optionally the residual, all `[rows, width]`.
fn all_reduce<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let total = arguments.output()?;
    let local = arguments.input(Some(total.width))?;
    let residual = arguments.next_dtype().map(|_| arguments.input(Some(total.width))).transpose()?;
    Ok(Box::new(move |machine, rows| {
        machine.exchange.as_mut().ok_or(NOT_JOINED)?.all_reduce(simd, total, local, residual, rows)
    }))
}

/// Joins all ranks' columns.
///
/// Arrays: whole `[rows, width]`, local `[rows, local width]`. Numbers: the first local column.
fn all_gather(arguments: &mut Arguments) -> Result<Op> {
    let (whole, local, start) = (arguments.output()?, arguments.input(None)?, arguments.count()?);
    Ok(Box::new(move |machine, rows| {
        machine.exchange.as_mut().ok_or(NOT_JOINED)?.all_gather(whole, local, start, rows)
    }))
}

/// Checks that every value is an index below `end`.
fn check_indexes(what: &str, values: impl IntoIterator<Item = i32>, end: usize) -> Result<()> {
    match values.into_iter().find(|&value| value < 0 || value as usize >= end) {
        Some(value) => Err(format!("{what} {value} is not below {end}")),
        None => Ok(()),
    }
}
