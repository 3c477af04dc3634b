//! Branch-free functions and fixed-order reductions, written so that the compiler vectorises them.
//! It may not reorder float arithmetic, so they give the same bits on every instruction set.

/// Reductions keep this many running values, each over the positions equal modulo it.
const STRANDS: usize = 16;

/// e^x within 2 ulp; exactly 0 below -87, and held at e^88 above 88.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding 1.5 × 2^23 rounds to an integer, and leaves that integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2 in two parts, the first short enough for an exact product.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;
    let held = if x > 88.0 { 88.0 } else { x };
    let rounded = held * std::f32::consts::LOG2_E + ROUNDER;
    let doublings = rounded - ROUNDER;
    let r = held - doublings * LN_2_HIGH - doublings * LN_2_LOW;
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * tail)));
    let power = f32::from_bits((rounded.to_bits() << 23).wrapping_add(1f32.to_bits()));
    if x < -87.0 { 0.0 } else { series * power }
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// ln(1 + e^x)
pub fn softplus(x: f32) -> f32 {
    x.max(0.0) + exp(-x.abs()).ln_1p()
}

/// Within 2e-7.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    2.0 * sigmoid(2.0 * x) - 1.0
}

/// GELU's tanh form, using (1 + tanh u) / 2 = sigmoid(2u).
#[inline(always)]
pub fn gelu_tanh(x: f32) -> f32 {
    const TWICE_ROOT_OF_2_OVER_PI: f32 = 1.595_769;
    x / (1.0 + exp(-TWICE_ROOT_OF_2_OVER_PI * (x + 0.044715 * x * x * x)))
}

/// Exact GELU, with erfc from Abramowitz and Stegun's formula 7.1.26 (error below 1.5e-7).
#[inline(always)]
pub fn gelu(x: f32) -> f32 {
    let z = x.abs() * std::f32::consts::FRAC_1_SQRT_2;
    let t = 1.0 / (1.0 + 0.327_591_1 * z);
    let series =
        t * (0.254_829_6 + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4))));
    let tail = 0.5 * series * exp(-z * z);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

#[inline(always)]
pub fn relu(x: f32) -> f32 {
    if x < 0.0 { 0.0 } else { x }
}

#[inline(always)]
pub fn relu2(x: f32) -> f32 {
    relu(x) * relu(x)
}

/// The sigmoid of the square root, which keeps the sign.
#[inline(always)]
pub fn root_sigmoid(x: f32) -> f32 {
    let root = if x.abs() < 1e-6 { 1e-3 } else { x.abs().sqrt() };
    sigmoid(if x == 0.0 { 0.0 } else { root.copysign(x) })
}

#[inline(always)]
fn reduce(values: &[f32], start: f32, term: impl Fn(f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let mut strands = [start; STRANDS];
    let (chunks, rest) = values.as_chunks::<STRANDS>();
    for chunk in chunks {
        for (strand, &value) in strands.iter_mut().zip(chunk) {
            *strand = join(*strand, term(value));
        }
    }
    // Going through memory here keeps the loop above in whole vectors.
    let mut strands = std::hint::black_box(strands);
    for (strand, &value) in strands.iter_mut().zip(rest) {
        *strand = join(*strand, term(value));
    }
    for half in [8, 4, 2, 1] {
        for strand in 0..half {
            strands[strand] = join(strands[strand], strands[strand + half]);
        }
    }
    strands[0]
}

#[inline(always)]
pub fn sum_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    reduce(values, 0.0, term, |a, b| a + b)
}

/// The largest value that is not NaN, or minus infinity.
#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    reduce(values, f32::NEG_INFINITY, |value| value, |a, b| if b > a { b } else { a })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_over_its_whole_range() {
        for step in -87_000..=88_000 {
            let x = step as f32 / 1000.0;
            let ratio = f64::from(exp(x)) / f64::from(x).exp();
            assert!((ratio - 1.0).abs() < 2.4e-7, "exp({x}) is off by a factor of {ratio}");
        }
        assert_eq!((exp(0.0), exp(-1000.0), exp(f32::NEG_INFINITY)), (1.0, 0.0, 0.0));
        assert!(exp(f32::NAN).is_nan());
    }
}
