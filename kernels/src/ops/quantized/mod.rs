//! Matrices of 4- and 8-bit codes. `shardline.weights.packed` writes them, and describes the layout.

mod product;

use super::{Op, check_indexes, matrix::GROUP, rowwise::each_row, tiles::Output};
use crate::{
    Result,
    array::{Arguments, View},
    simd::Simd,
};
use product::{FP8, INTEGERS, ROUNDED, TABLE, VNNI, build};

/// Outputs in a line, one for each 32-bit word.
const PANEL: usize = 16;
/// The most inputs that share a header.
const LONGEST_RUN: usize = 128;

/// What a code stands for. Numbered as in `shardline.weights.quantized`.
#[derive(Clone, Copy, PartialEq)]
enum Meaning {
    Integer,
    Table,
    Fp8,
}

struct Matrix {
    panels: View<i32>,
    /// Each run's number of inputs.
    runs: Vec<usize>,
    /// The input at each place, if that is not the place itself.
    order: Option<Vec<u32>>,
    bits: usize,
    meaning: Meaning,
    /// The header's bits that are the scale's. The others add to `zero`.
    scale_mask: u32,
    zero: f32,
    table: [f32; 16],
}

impl Matrix {
    /// Arrays: panels, run lengths, and optionally the order. Numbers: bits, meaning, the zero point (or
    /// -1 if the headers hold it), and a table's 16 values.
    fn take(arguments: &mut Arguments) -> Result<Self> {
        let (panels, runs) = (arguments.table::<i32>(None)?, arguments.table::<i32>(None)?);
        check_indexes("a run of", runs.row(0).iter().copied(), LONGEST_RUN + 1)?;
        let runs: Vec<_> = runs.row(0).iter().map(|&length| length as usize).collect();
        let order = arguments.optional::<i32>(Some(runs.iter().sum()))?;
        if let Some(order) = &order {
            check_indexes("input", order.row(0).iter().copied(), order.width)?;
        }
        let order = order.map(|order| order.row(0).iter().map(|&input| input as u32).collect());
        let (bits, meaning, zero) = (arguments.count()?, arguments.count()?, arguments.number()? as f32);
        let meaning = match (bits, meaning) {
            (4 | 8, 0) => Meaning::Integer,
            (4, 1) => Meaning::Table,
            (8, 2) => Meaning::Fp8,
            _ => return Err(format!("there is no code {meaning} of {bits} bits")),
        };
        let mut table = [0.0; 16];
        for entry in table.iter_mut().filter(|_| meaning == Meaning::Table) {
            *entry = arguments.number()? as f32;
        }
        let lines: usize = runs.iter().map(|length| 1 + length.div_ceil(32 / bits)).sum();
        require!(
            panels.is_contiguous() && panels.width == lines * PANEL,
            "the panels do not hold these runs"
        );
        let scale_mask = if zero < 0.0 { !0xff } else { !0 };
        Ok(Self { panels, runs, order, bits, meaning, scale_mask, zero: zero.max(0.0), table })
    }

    fn check_shape(&self, outputs: usize, inputs: usize) -> Result<()> {
        let fits = outputs.next_multiple_of(GROUP) == self.panels.rows * PANEL
            && inputs == self.runs.iter().sum::<usize>();
        require!(fits, "the packed matrix does not hold {outputs} outputs of {inputs} inputs");
        Ok(())
    }

    fn write_row(&self, output: usize, out: &mut [f32]) {
        let mut words = self.panels.row(output / PANEL)[output % PANEL..].iter().step_by(PANEL);
        let mut next_word = || words.next().map_or(0, |&word| word as u32);
        let mut place = 0;
        for &length in &self.runs {
            let (header, mut word) = (next_word(), 0);
            let scale = f32::from_bits(header & self.scale_mask);
            let zero = self.zero + (header & !self.scale_mask) as f32;
            for index in (0..length).map(|index| index % (32 / self.bits)) {
                word = if index == 0 { next_word() } else { word };
                let code = (word >> shift_of(index)) & ((1 << self.bits) - 1);
                let value = match self.meaning {
                    Meaning::Integer => code as f32 - zero,
                    Meaning::Table => self.table[code as usize],
                    Meaning::Fp8 => product::widen_fp8(code),
                };
                out[self.order.as_ref().map_or(place, |order| order[place] as usize)] = value * scale;
                place += 1;
            }
        }
    }
}

/// Where a word keeps its `index`th code: the first four in the low bits of its bytes, the rest above.
#[inline(always)]
const fn shift_of(index: usize) -> usize {
    8 * (index % 4) + 4 * (index / 4)
}

/// Arrays: the matrix's, out, x, and optionally a bias. Numbers: the matrix's, and whether activations may
/// be rounded to 8 bits.
pub fn linear<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let matrix = Matrix::take(arguments)?;
    let (out, x) = (arguments.output::<f32>()?, arguments.input::<f32>(None)?);
    let output = Output { out, bias: arguments.optional(Some(out.width))? };
    matrix.check_shape(out.width, x.width)?;
    let build = match (matrix.meaning, arguments.flag()?, simd.has_vnni(), matrix.bits) {
        (Meaning::Table, ..) => build::<S, 4, TABLE>,
        (Meaning::Fp8, ..) => build::<S, 8, FP8>,
        (_, false, _, 4) => build::<S, 4, INTEGERS>,
        (_, false, _, _) => build::<S, 8, INTEGERS>,
        (_, true, false, 4) => build::<S, 4, ROUNDED>,
        (_, true, false, _) => build::<S, 8, ROUNDED>,
        (_, true, true, 4) => build::<S, 4, VNNI>,
        (_, true, true, _) => build::<S, 8, VNNI>,
    };
    Ok(build(simd, matrix, x, output))
}

/// As the dense `embed`, with the matrix's arrays and numbers first.
pub fn embed<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let matrix = Matrix::take(arguments)?;
    let (out, ids) = (arguments.output::<f32>()?, arguments.input::<i32>(Some(1))?);
    let (first, held) = (arguments.count()?, arguments.count()?);
    matrix.check_shape(held, out.width)?;
    Ok(Box::new(move |machine, rows| {
        each_row(simd, machine, out, rows, |row, out| match (ids.row(row)[0] as usize).wrapping_sub(first) {
            output if output < held => matrix.write_row(output, out),
            _ => out.fill(0.0),
        });
        Ok(())
    }))
}
