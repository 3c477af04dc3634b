//! A list of ops over fixed buffers, built once and replayed for any number of rows.

use crate::{
    Result,
    array::Arguments,
    machine::{Machine, PROGRESS},
    ops::{self, Op},
    simd::{Isa, with_simd},
};
use std::sync::atomic::Ordering::Relaxed;

struct Instruction {
    name: String,
    op: Op,
    /// Which of the step's row counts the op runs on.
    counter: usize,
    capacity: usize,
}

#[derive(Default)]
pub struct Program(Vec<Instruction>);

impl Program {
    pub fn push(&mut self, isa: Isa, name: &str, counter: usize, mut arguments: Arguments) -> Result<()> {
        let op = with_simd!(isa, simd => ops::build(simd, name, &mut arguments))
            .and_then(|op| arguments.finish().map(|()| op))
            .map_err(|cause| format!("`{name}`: {cause}"))?;
        self.0.push(Instruction { name: name.into(), op, counter, capacity: arguments.capacity });
        Ok(())
    }

    pub fn run(&self, machine: &mut Machine, row_counts: &[usize]) -> Result<()> {
        self.run_and(machine, row_counts, || ())
    }

    pub fn run_and(
        &self,
        machine: &mut Machine,
        row_counts: &[usize],
        mut after_each: impl FnMut(),
    ) -> Result<()> {
        for Instruction { name, op, counter, capacity } in &self.0 {
            let rows = *row_counts.get(*counter).ok_or_else(|| format!("`{name}` was given no row count"))?;
            require!(rows <= *capacity, "`{name}` has room for {capacity} rows, not {rows}");
            if rows > 0 {
                op(machine, rows).map_err(|cause| format!("`{name}`: {cause}"))?;
            }
            PROGRESS.fetch_add(1, Relaxed);
            after_each();
        }
        Ok(())
    }
}
