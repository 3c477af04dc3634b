//! The packed layout of a dense weight matrix: writing it, and reading single rows back as embeddings.
//!
//! A matrix is cut into panels of `S::PANEL` outputs. A panel holds, for each input in turn, the weights
//! of all its outputs, so each vector lane owns one output and sums its inputs in order. In bf16 a lane
//! holds two neighbouring inputs. Outputs are padded with zeros to whole groups, and inputs to pairs.

use super::{Op, rowwise::each_row};
use crate::{
    Result,
    array::{Arguments, View},
    element::Element,
    simd::Simd,
};

/// One row of the packed array holds this many outputs: a whole number of panels on every instruction set.
pub const GROUP: usize = 64;

/// A matrix of `[outputs, inputs]` is packed as `[⌈outputs / GROUP⌉, GROUP × 2 × pairs]`.
#[derive(Clone, Copy)]
pub struct Packed<E> {
    groups: View<E>,
    /// This is the number of pairs of inputs.
    pub pairs: usize,
}

impl<E: Element> Packed<E> {
    pub fn new(groups: View<E>) -> Result<Self> {
        require!(
            groups.is_contiguous() && groups.width.is_multiple_of(2 * GROUP),
            "this is no packed matrix"
        );
        Ok(Self { groups, pairs: groups.width / (2 * GROUP) })
    }

    pub fn check_shape(&self, outputs: usize, inputs: usize) -> Result<()> {
        let fits = outputs.div_ceil(GROUP) == self.groups.rows && inputs.div_ceil(2) == self.pairs;
        require!(fits, "the packed matrix does not hold {outputs} outputs of {inputs} inputs");
        Ok(())
    }

    /// Returns the start of the panel that holds this output.
    #[inline(always)]
    pub fn panel<S: Simd>(&self, output: usize) -> *mut E {
        let panel = output % GROUP / S::PANEL;
        self.groups.row_ptr(output / GROUP).wrapping_add(panel * S::PANEL * 2 * self.pairs)
    }

    /// Returns where a weight lies within its panel.
    #[inline(always)]
    fn offset<S: Simd>(output: usize, input: usize) -> usize {
        let lane = output % S::PANEL;
        if E::PAIRED { (input / 2 * S::PANEL + lane) * 2 + input % 2 } else { input * S::PANEL + lane }
    }
}

/// Copies a piece, `[outputs, inputs]`, into a packed matrix that started out as zeros.
///
/// Arrays: packed, piece. Numbers: the piece's first output and first input.
pub fn pack<S: Simd, E: Element>(_: S, arguments: &mut Arguments) -> Result<Op> {
    /// This many inputs are copied at a time, so that the lines being filled stay in the first-level cache.
    const STRETCH: usize = 128;
    let matrix = Packed::<E>::new(arguments.state()?)?;
    let piece = arguments.input::<E>(None)?;
    let (first_output, first_input) = (arguments.count()?, arguments.count()?);
    let fits = first_output + piece.rows <= matrix.groups.rows * GROUP
        && first_input + piece.width <= 2 * matrix.pairs;
    require!(fits, "the piece lies outside the matrix");
    Ok(Box::new(move |machine, rows| {
        machine.pool.run(rows.div_ceil(S::PANEL), &|task, _| {
            for start in (0..piece.width).step_by(STRETCH) {
                for row in task * S::PANEL..rows.min((task + 1) * S::PANEL) {
                    let output = first_output + row;
                    let panel = matrix.panel::<S>(output);
                    let weights = &piece.row(row)[start..piece.width.min(start + STRETCH)];
                    for (input, &weight) in (first_input + start..).zip(weights) {
                        // SAFETY: the piece fits the matrix, and this task alone writes this output.
                        unsafe { panel.add(Packed::<E>::offset::<S>(output, input)).write(weight) };
                    }
                }
            }
        });
        Ok(())
    }))
}

/// Looks rows up in a packed matrix, so that a tied head and embedding are stored once. An id that
/// belongs to another shard gives zeros.
///
/// Arrays: packed, out `[rows, hidden]`, ids `[rows, 1]` of `i32`. Numbers: the first local id, and the
/// number of local ids.
pub fn embed<S: Simd, E: Element>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let matrix = Packed::<E>::new(arguments.table(None)?)?;
    let (out, ids) = (arguments.output::<f32>()?, arguments.input::<i32>(Some(1))?);
    let (first, local_ids) = (arguments.count()?, arguments.count()?);
    matrix.check_shape(local_ids, out.width)?;
    Ok(Box::new(move |machine, rows| {
        each_row(simd, machine, out, rows, |row, out| {
            let output = (ids.row(row)[0] as usize).wrapping_sub(first);
            if output >= local_ids {
                return out.fill(0.0);
            }
            let panel = matrix.panel::<S>(output);
            for (input, value) in out.iter_mut().enumerate() {
                // SAFETY: `check_shape` showed that the matrix has this output and input.
                *value = unsafe { panel.add(Packed::<E>::offset::<S>(output, input)).read() }.widen();
            }
        });
        Ok(())
    }))
}
