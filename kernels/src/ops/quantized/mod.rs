//! Quantized matrices of 4- and 8-bit codes: their matmul, and dequantizing single rows as embeddings.
//! `shardline.weights.packed` writes them, and describes the layout.

pub mod activations;
mod direct;
mod matmul;
mod unpacked;

use super::{Op, check_indexes, matrix::GROUP, output::Output, rowwise::each_row};
use crate::{
    Result,
    array::{Arguments, View},
    element::{Element, Fp8},
    simd::Simd,
};
use matmul::{FLOATS, INT8, INT8_VNNI, build};

/// A line holds this many outputs, one in each 32-bit word.
const PANEL: usize = 16;
/// At most this many inputs share a header.
const MAX_RUN_LENGTH: usize = 128;

// These are the code types.
const NIBBLES: u8 = 0;
const BYTES: u8 = 1;
const TABLE: u8 = 2;
const FP8: u8 = 3;
const FP4: u8 = 4;

const FP4_VALUES: [f32; 16] = [0., 0.5, 1., 1.5, 2., 3., 4., 6., 0., -0.5, -1., -1.5, -2., -3., -4., -6.];

const fn bits_of(code: u8) -> usize {
    if code == BYTES || code == FP8 { 8 } else { 4 }
}

/// A run is the inputs that share a scale. For FP4 that is one group of a stored run.
#[derive(Clone, Copy)]
struct Run {
    length: usize,
    /// This and `first_word` count lines of the panel.
    header: usize,
    first_word: usize,
    /// For FP4, this says which of the header's bytes is the scale.
    byte: usize,
}

struct Matrix {
    panels: View<i32>,
    runs: Vec<Run>,
    /// This gives the input at each place, if the inputs are permuted (GPTQ's act-order).
    order: Option<Vec<u32>>,
    code: u8,
    /// These bits of the header are the scale's. The others add to `zero`.
    scale_mask: u32,
    zero: f32,
    table: [f32; 16],
}

impl Matrix {
    /// Arrays, all of `i32`: panels `[padded outputs / PANEL, lines × PANEL]`, run lengths `[1, runs]`, and
    /// optionally the order `[1, inputs]`. Numbers: bits, the code type as `shardline.weights.quantized`
    /// numbers it, the zero point (or -1 if the headers hold it), and a table's 16 values.
    fn take(arguments: &mut Arguments) -> Result<Self> {
        let (panels, runs) = (arguments.table::<i32>(None)?, arguments.table::<i32>(None)?);
        check_indexes("a run of", runs.row(0).iter().copied(), MAX_RUN_LENGTH + 1)?;
        let lengths = || runs.row(0).iter().map(|&length| length as usize);
        let order = arguments.optional::<i32>(Some(lengths().sum()))?;
        if let Some(order) = &order {
            check_indexes("input", order.row(0).iter().copied(), order.width)?;
        }
        let order = order.map(|order| order.row(0).iter().map(|&input| input as u32).collect());
        let (bits, code_type, zero) = (arguments.count()?, arguments.count()?, arguments.number()? as f32);
        let (code, group) = match (bits, code_type) {
            (4, 0) => (NIBBLES, MAX_RUN_LENGTH),
            (8, 0) => (BYTES, MAX_RUN_LENGTH),
            (4, 1) => (TABLE, MAX_RUN_LENGTH),
            (8, 2) => (FP8, MAX_RUN_LENGTH),
            (4, 3) => (FP4, 16),
            (4, 4) => (FP4, 32),
            _ => return Err(format!("there is no code {code_type} of {bits} bits")),
        };
        let mut table = FP4_VALUES;
        for entry in table.iter_mut().filter(|_| code == TABLE) {
            *entry = arguments.number()? as f32;
        }
        let (mut header, mut all) = (0, Vec::new());
        for length in lengths() {
            require!(length <= 4 * group, "a run of {length} has more than four groups");
            all.extend((0..length).step_by(group).enumerate().map(|(byte, first)| Run {
                length: group.min(length - first),
                header,
                first_word: header + 1 + first * bits / 32,
                byte,
            }));
            header += 1 + length.div_ceil(32 / bits);
        }
        let lines = header + usize::from(code == FP4);
        require!(
            panels.is_contiguous() && panels.width == lines * PANEL,
            "the panels do not hold these runs"
        );
        let scale_mask = if zero < 0.0 { !0xff } else { !0 };
        Ok(Self { panels, runs: all, order, code, scale_mask, zero: zero.max(0.0), table })
    }

    /// Cuts the runs into pieces of at most so many inputs, a whole number of words.
    fn shorten_runs(&mut self, longest: usize) {
        let bits = bits_of(self.code);
        let pieces = |&run: &Run| {
            (0..run.length).step_by(longest).map(move |first| Run {
                length: longest.min(run.length - first),
                first_word: run.first_word + first * bits / 32,
                ..run
            })
        };
        self.runs = self.runs.iter().flat_map(pieces).collect();
    }

    fn check_shape(&self, outputs: usize, inputs: usize) -> Result<()> {
        let fits = outputs.next_multiple_of(GROUP) == self.panels.rows * PANEL
            && inputs == self.runs.iter().map(|run| run.length).sum::<usize>();
        require!(fits, "the packed matrix does not hold {outputs} outputs of {inputs} inputs");
        Ok(())
    }

    /// Returns the line in which FP4 keeps its factors.
    #[inline(always)]
    fn last_line(&self) -> usize {
        self.panels.width / PANEL - 1
    }

    fn dequantize_row(&self, output: usize, out: &mut [f32]) {
        let word = |line: usize| self.panels.row(output / PANEL)[line * PANEL + output % PANEL] as u32;
        let (bits, mut place) = (bits_of(self.code), 0);
        for run in &self.runs {
            let header = word(run.header);
            let scale = match self.code {
                FP4 => Fp8(header.to_le_bytes()[run.byte]).widen() * f32::from_bits(word(self.last_line())),
                _ => f32::from_bits(header & self.scale_mask),
            };
            let zero = self.zero + (header & !self.scale_mask) as f32;
            for index in 0..run.length {
                let codes = word(run.first_word + index * bits / 32);
                let code = (codes >> shift_of(index & (32 / bits - 1))) & ((1 << bits) - 1);
                let value = match self.code {
                    NIBBLES | BYTES => code as f32 - zero,
                    FP8 => Fp8(code as u8).widen(),
                    _ => self.table[code as usize],
                };
                out[self.order.as_ref().map_or(place, |order| order[place] as usize)] = value * scale;
                place += 1;
            }
        }
    }
}

/// Returns where a word keeps its `index`th code: the first four in the low bits of its bytes, the rest
/// above.
#[inline(always)]
const fn shift_of(index: usize) -> usize {
    8 * (index % 4) + 4 * (index / 4)
}

/// Takes the arrays and numbers of [`Matrix::take`], whether activations may be quantized to int8, and then
/// those of [`Output::take`].
pub fn linear<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let matrix = Matrix::take(arguments)?;
    let mode = match (arguments.flag()?, simd.has_vnni()) {
        (false, _) => FLOATS,
        (true, false) => INT8,
        (true, true) => INT8_VNNI,
    };
    let (output, x) = Output::take(arguments)?;
    matrix.check_shape(output.outputs(), x.width)?;
    macro_rules! any_mode {
        ($code:ident) => {
            match mode {
                INT8_VNNI => build::<S, $code, INT8_VNNI>,
                INT8 => build::<S, $code, INT8>,
                _ => build::<S, $code, FLOATS>,
            }
        };
    }
    let build = match matrix.code {
        TABLE => build::<S, TABLE, FLOATS>,
        FP8 => build::<S, FP8, FLOATS>,
        NIBBLES => any_mode!(NIBBLES),
        BYTES => any_mode!(BYTES),
        _ => any_mode!(FP4),
    };
    Ok(build(simd, matrix, x, output))
}

/// Works as the dense `embed`, with the arrays and numbers of [`Matrix::take`] first.
pub fn embed<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let matrix = Matrix::take(arguments)?;
    let (out, ids) = (arguments.output::<f32>()?, arguments.input::<i32>(Some(1))?);
    let (first, local_ids) = (arguments.count()?, arguments.count()?);
    matrix.check_shape(local_ids, out.width)?;
    Ok(Box::new(move |machine, rows| {
        each_row(simd, machine, out, rows, |row, out| match (ids.row(row)[0] as usize).wrapping_sub(first) {
            output if output < local_ids => matrix.dequantize_row(output, out),
            _ => out.fill(0.0),
        });
        Ok(())
    }))
}
