//! Pools each group of tokens into one entry.

use super::entries::Entries;
use crate::{Result, array::Arguments, math, ops::Op, simd::Simd};

/// Arrays: out `[rows, dim]`, those of [`Entries::take`], and optionally the gates' biases
/// `[1, ratio × halves × dim]`. Numbers: those of [`Entries::take`], the ratio, and the halves (2 if groups
/// overlap, else 1).
pub fn pool<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let (out, earlier) = (arguments.output::<f32>()?, Entries::take(simd, arguments)?);
    let (ratio, halves, dim) = (arguments.count()?, arguments.count()?, out.width);
    let biases = arguments.optional::<f32>(Some(ratio * halves * dim))?;
    let width = halves * dim * (1 + usize::from(biases.is_some()));
    require!(ratio > 0 && earlier.ratio == 1 && earlier.width() == width, "the rows are not {width} wide");
    Ok(Box::new(move |machine, rows| {
        let tokens = earlier.store(rows)?;
        machine.pool.run(rows, &|row, scratch| {
            // SAFETY: this task alone has this row.
            let (token, out) = (&tokens[row], unsafe { out.row_mut(row) });
            out.fill(0.0);
            if !(token.position + 1).is_multiple_of(ratio) {
                return;
            }
            let visible = earlier.visible(token);
            let members = visible.end.saturating_sub(halves * ratio).max(visible.start)..visible.end;
            let (entry, rest) = scratch.floats(width + 2 * dim).split_at_mut(width);
            let (highest, totals) = rest.split_at_mut(dim);
            highest.fill(f32::MIN);
            totals.fill(0.0);
            for position in members {
                earlier.read(&[earlier.place(token, position)], 0..width, entry, width);
                // The group before this one gives its first half, and this one its last.
                let first = (halves - 1 - (token.position - position) / ratio) * dim;
                let (values, gates) = entry.split_at_mut(halves * dim);
                let values = &values[first..][..dim];
                simd.enter(
                    #[inline(always)]
                    || {
                        let Some(biases) = &biases else {
                            totals.iter_mut().for_each(|total| *total += 1.0);
                            return out.iter_mut().zip(values).for_each(|(out, value)| *out += value);
                        };
                        let biases = &biases.row(0)[position % ratio * halves * dim + first..][..dim];
                        for (at, (gate, bias)) in gates[first..].iter().zip(biases).enumerate() {
                            let higher = highest[at].max(gate + bias);
                            let (kept, weight) =
                                (math::exp(highest[at] - higher), math::exp(gate + bias - higher));
                            out[at] = out[at] * kept + weight * values[at];
                            (highest[at], totals[at]) = (higher, totals[at] * kept + weight);
                        }
                    },
                );
            }
            out.iter_mut().zip(&*totals).for_each(|(out, total)| *out /= total);
        });
        Ok(())
    }))
}
