//! Matrices in the superblock layout, which holds GGUF's types at their own size: their matmul, and
//! dequantizing single rows as embeddings. `shardline.weights.superblocks` writes them, and describes the
//! layout.
//!
//! Every type is decoded to the same form: `weight = scale × (byte - zero) + offset`, where a group of 16 or
//! 32 inputs shares the scale and the offset.

mod activations;
#[cfg(target_arch = "x86_64")]
mod amx;
mod codes;
mod direct;
mod headers;
mod matmul;
mod unpacked;

use super::{Op, matrix::GROUP, output::Output, rowwise::each_row};
use crate::{
    Result,
    array::{Arguments, View},
    simd::Simd,
};
use codes::Codes;
use headers::Header;
use std::mem::MaybeUninit;
use unpacked::Unpacked;

/// A line holds this many outputs, one in each 32-bit word.
const PANEL: usize = 16;
/// A unit has this many lanes, each for one input or for padding.
const UNIT: usize = 32;
/// A step is four lanes of a unit, whose bytes fill a word.
const STEPS: usize = UNIT / 4;
const MAX_UNITS: usize = 8;

/// `header` and `codes` count lines of the panel.
#[derive(Clone, Copy)]
struct Superblock {
    header: usize,
    codes: usize,
    units: usize,
}

struct Matrix {
    panels: View<i32>,
    superblocks: Vec<Superblock>,
    units: usize,
    /// This gives each lane's input, or -1 for padding, unless the lanes are just the inputs.
    sources: Option<View<i32>>,
    /// With `sources`, this has the first input of each unit whose lanes are neighbouring inputs.
    first_inputs: Vec<Option<usize>>,
    header: Header,
    codes: Codes,
}

impl Matrix {
    /// Arrays, all of `i32`: panels `[padded outputs / PANEL, lines × PANEL]`, each superblock's count of
    /// units `[1, superblocks]`, that of [`Codes::take`], and optionally the sources `[1, lanes]`. Numbers:
    /// those of [`Header::take`] and of [`Codes::take`].
    fn take(arguments: &mut Arguments) -> Result<Self> {
        let (panels, sizes) = (arguments.table::<i32>(None)?, arguments.table::<i32>(None)?);
        let header = Header::take(arguments)?;
        let codes = Codes::take(arguments, header.scale_bits_of_a_unit())?;
        require!(codes.record_bits <= 32, "a unit's record has {} bits", codes.record_bits);
        require!(header.groups == 1 || codes::can_halve(codes.kind), "these codes have no groups of 16");
        let (mut lines, mut superblocks) = (0, Vec::new());
        for units in sizes.row(0).iter().map(|&units| units as usize) {
            require!((1..=MAX_UNITS).contains(&units), "a superblock cannot have {units} units");
            let first_codes = lines + (header.factor_bits() + units * codes.record_bits).div_ceil(32);
            superblocks.push(Superblock { header: lines, codes: first_codes, units });
            lines = first_codes + units * codes.lines;
        }
        require!(
            panels.is_contiguous() && panels.width == lines * PANEL,
            "the panels do not hold these superblocks"
        );
        let units = superblocks.iter().map(|superblock| superblock.units).sum::<usize>();
        let sources = arguments.optional::<i32>(Some(units * UNIT))?;
        let first_input = |lanes: &[i32; UNIT]| {
            let in_order = lanes.windows(2).all(|pair| pair[0].checked_add(1) == Some(pair[1]));
            usize::try_from(lanes[0]).ok().filter(|_| in_order)
        };
        let first_inputs =
            sources.iter().flat_map(|sources| sources.row(0).as_chunks().0).map(first_input).collect();
        Ok(Self { panels, superblocks, units, sources, first_inputs, header, codes })
    }

    fn check_shape(&self, outputs: usize, inputs: usize) -> Result<()> {
        let has_inputs = match &self.sources {
            Some(sources) => sources.row(0).iter().all(|&source| (-1..inputs as i32).contains(&source)),
            None => inputs == self.units * UNIT,
        };
        let fits = has_inputs && outputs.next_multiple_of(GROUP) == self.panels.rows * PANEL;
        require!(fits, "the packed matrix does not hold {outputs} outputs of {inputs} inputs");
        Ok(())
    }

    #[inline(always)]
    fn lines(&self) -> usize {
        self.panels.width / PANEL
    }

    /// Gives the activations that a unit's lanes meet, which it may have to gather.
    #[inline(always)]
    fn unit_of<'a>(&self, x: &'a [f32], unit: usize, gathered: &'a mut [f32; UNIT]) -> &'a [f32; UNIT] {
        let Some(sources) = &self.sources else { return &x.as_chunks().0[unit] };
        if let Some(first) = self.first_inputs[unit] {
            return &x[first..].as_chunks().0[0];
        }
        for (value, &source) in gathered.iter_mut().zip(&sources.row(0).as_chunks::<UNIT>().0[unit]) {
            *value = x.get(source as usize).copied().unwrap_or(0.0);
        }
        gathered
    }

    /// Returns the lines of one group of outputs.
    #[inline(always)]
    fn group(&self, group: usize) -> Lines {
        Lines { first: self.panels.row_ptr(group * GROUP / PANEL).cast(), panel_words: self.panels.width }
    }

    fn dequantize_row<S: Simd>(&self, simd: S, output: usize, out: &mut [f32]) {
        let mut buffer = MaybeUninit::<Unpacked>::uninit();
        let (unpacked, column, mut lane) = (buffer.as_mut_ptr(), output % GROUP, 0);
        for superblock in &self.superblocks {
            // SAFETY: `unpack` writes all that is read here.
            unsafe {
                self.unpack(simd, self.group(output / GROUP), superblock, unpacked);
                for within in 0..superblock.units * UNIT {
                    let byte = (*unpacked).bytes[within / 4][column].to_le_bytes()[within % 4];
                    let group =
                        within / UNIT * self.header.groups + within % UNIT * self.header.groups / UNIT;
                    let scales = &raw const (*unpacked).scales;
                    let mut weight =
                        (*scales).scales[group][column] * (i32::from(byte) - self.codes.zero) as f32;
                    if self.header.has_offsets() {
                        weight += (*scales).offsets[group][column];
                    }
                    let source = self.sources.as_ref().map_or(lane, |sources| sources.row(0)[lane] as usize);
                    if let Some(place) = out.get_mut(source) {
                        *place = weight;
                    }
                    lane += 1;
                }
            }
        }
    }
}

/// This points to the panels of one group of outputs.
#[derive(Clone, Copy)]
struct Lines {
    first: *const f32,
    panel_words: usize,
}

impl Lines {
    /// Returns where one of the group's outputs has its word of this line.
    #[inline(always)]
    fn at(self, line: usize, column: usize) -> *const f32 {
        self.first.wrapping_add(column / PANEL * self.panel_words + line * PANEL + column % PANEL)
    }
}

/// Takes the arrays and numbers of [`Matrix::take`], whether activations may be quantized to int8, and then
/// those of [`Output::take`].
pub fn linear<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let matrix = Matrix::take(arguments)?;
    let may_quantize = arguments.flag()?;
    let (output, x) = Output::take(arguments)?;
    matrix.check_shape(output.outputs(), x.width)?;
    Ok(matmul::build(simd, matrix, x, output, may_quantize))
}

/// Works as the dense `embed`, with the arrays and numbers of [`Matrix::take`] first.
pub fn embed<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let matrix = Matrix::take(arguments)?;
    let (out, ids) = (arguments.output::<f32>()?, arguments.input::<i32>(Some(1))?);
    let (first, local_ids) = (arguments.count()?, arguments.count()?);
    matrix.check_shape(local_ids, out.width)?;
    Ok(Box::new(move |machine, rows| {
        each_row(simd, machine, out, rows, |row, out| match (ids.row(row)[0] as usize).wrapping_sub(first) {
            output if output < local_ids => matrix.dequantize_row(simd, output, out),
            _ => out.fill(0.0),
        });
        Ok(())
    }))
}
