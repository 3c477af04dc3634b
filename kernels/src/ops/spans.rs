//! Spans say which sequence each row of a step belongs to.

use crate::{Result, array::View};
use std::ops::Range;

/// A span is one sequence's tokens in this step.
pub struct Span<'a> {
    pub first_row: usize,
    pub positions: Range<usize>,
    /// This is the sequence's row of the block tables, unchecked.
    pub blocks: &'a [i32],
}

impl Span<'_> {
    pub fn rows(&self) -> Range<usize> {
        self.first_row..self.first_row + self.positions.len()
    }
}

/// A row of `spans` is a sequence's slot (its row of the tables), first position and token count. They cover
/// the step's rows in order.
pub fn read<'a>(spans: &View<i32>, tables: &'a View<i32>, rows: usize) -> Result<Vec<Span<'a>>> {
    let (mut found, mut first_row) = (Vec::new(), 0);
    while first_row < rows {
        require!(found.len() < spans.rows, "the spans cover fewer than {rows} rows");
        let [slot, start, count] = [0, 1, 2].map(|field| spans.row(found.len())[field] as u32 as usize);
        require!(slot < tables.rows, "slot {slot} is not below {}", tables.rows);
        require!(count > 0 && first_row + count <= rows, "a span of {count} does not fit {rows} rows");
        found.push(Span { first_row, positions: start..start + count, blocks: tables.row(slot) });
        first_row += count;
    }
    Ok(found)
}

pub fn check_distinct(mut written: Vec<i32>) -> Result<()> {
    written.sort_unstable();
    require!(written.windows(2).all(|pair| pair[0] != pair[1]), "a block is written twice");
    Ok(())
}
