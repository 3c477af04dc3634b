//! A schema's numbers as decimal digits, so that the bounds of an int64 or a double stay exact.

use std::{cmp::Ordering, fmt};

/// The value is `0.DIGITS` times ten to the power of `point`.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Decimal {
    pub is_negative: bool,
    /// With no zero at either end, and so empty for zero.
    pub digits: String,
    pub point: i32,
}

impl Decimal {
    pub fn new(number: &serde_json::Number) -> Self {
        Self::parse(&number.to_string())
    }

    pub fn of_integer(integer: i128) -> Self {
        Self::parse(&integer.to_string())
    }

    fn parse(text: &str) -> Self {
        let unsigned = text.trim_start_matches('-');
        let (mantissa, exponent) = unsigned.split_once('e').unwrap_or((unsigned, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let all = format!("{whole}{fraction}");
        let significant = all.trim_start_matches('0');
        if significant.is_empty() {
            return Self::default();
        }
        let point = significant.len() as i32 - fraction.len() as i32 + exponent.parse().unwrap_or(0);
        Self { is_negative: text.starts_with('-'), digits: significant.trim_end_matches('0').into(), point }
    }

    pub fn is_zero(&self) -> bool {
        self.digits.is_empty()
    }

    pub fn is_integer(&self) -> bool {
        self.point >= self.digits.len() as i32
    }

    pub fn negated(&self) -> Self {
        Self { is_negative: !self.is_negative && !self.is_zero(), ..self.clone() }
    }

    pub fn magnitude(&self) -> Self {
        Self { is_negative: false, ..self.clone() }
    }

    /// `None` if it is too large.
    pub fn floor(&self) -> Option<i128> {
        let text = self.to_string();
        let truncated: i128 = text.split('.').next().filter(|_| self.point < 37)?.parse().ok()?;
        Some(truncated - i128::from(self.is_negative && !self.is_integer()))
    }

    /// `None` if the two are too far apart to tell.
    pub fn is_multiple_of(&self, divisor: &Self) -> Option<bool> {
        let decimals = |number: &Self| number.digits.len() as i32 - number.point;
        let shift = decimals(self).max(decimals(divisor));
        let scaled = |number: &Self| Self { point: number.point + shift, ..number.clone() }.floor();
        Some(self.is_zero() || scaled(self)?.checked_rem(scaled(divisor)?)? == 0)
    }
}

impl Ord for Decimal {
    fn cmp(&self, other: &Self) -> Ordering {
        let magnitudes =
            (!self.is_zero(), self.point, &self.digits).cmp(&(!other.is_zero(), other.point, &other.digits));
        let signs = other.is_negative.cmp(&self.is_negative);
        signs.then(if self.is_negative { magnitudes.reverse() } else { magnitudes })
    }
}

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Without an exponent.
impl fmt::Display for Decimal {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (sign, digits) = (if self.is_negative { "-" } else { "" }, &self.digits);
        let places = self.point.unsigned_abs() as usize;
        match self.point {
            _ if self.is_zero() => write!(out, "0"),
            _ if self.is_integer() => write!(out, "{sign}{digits:0<places$}"),
            1.. => write!(out, "{sign}{}.{}", &digits[..places], &digits[places..]),
            _ => write!(out, "{sign}0.{}{digits}", "0".repeat(places)),
        }
    }
}
