//! Rules for members that may come in any order.
//!
//! A rule in llguidance can have one parameter of 64 bits. Here it has a bit for each tracked member, which
//! is set once that has come. Counters take the highest bits where they are needed.

use super::forms::Count;
use crate::text::lark::{Lark, either};

const BITS: usize = 64;
const COUNTER_BITS: usize = 12;
const MAX_COUNT: u32 = (1 << COUNTER_BITS) - 1;

/// Expressions for the members.
#[derive(Default)]
pub struct Members {
    /// Each comes at most once, and the first `required` must come.
    pub tracked: Vec<String>,
    pub required: usize,
    /// Required members beyond those that can be tracked. They are counted, so none is missing unless
    /// another comes twice.
    pub counted: Vec<String>,
    pub counted_total: usize,
    /// Each may come any number of times.
    pub repeatable: Vec<String>,
    /// How many members there may be besides the required ones.
    pub optional: Count,
}

/// The limits on the members that are not required, as far as a counter can keep them.
pub fn optional_count(size: Count, required: usize, available: Option<usize>) -> Count {
    let max = size.max.filter(|&max| available.is_none_or(|available| (max as usize) < available));
    let beyond_required = |count: u32| count.saturating_sub(required as u32);
    Count {
        min: beyond_required(size.min).min(MAX_COUNT),
        max: max.map(beyond_required).filter(|&max| max <= MAX_COUNT),
    }
}

/// How many members can be tracked.
pub fn capacity(required: usize, optional: Count) -> usize {
    let bits = if optional == Count::default() { BITS } else { BITS - COUNTER_BITS };
    if required > bits { bits - COUNTER_BITS } else { bits }
}

impl Members {
    /// A rule for the members with separators between them, and then the `end`. If there are no members,
    /// `empty_end` stands for it.
    pub fn rule(&self, lark: &mut Lark, separator: &str, end: &str, empty_end: &str) -> String {
        let has_optional = self.optional.max != Some(0);
        let repeatable =
            (has_optional && !self.repeatable.is_empty()).then(|| lark.rule(either(&self.repeatable)));
        let may_be_empty = self.required == 0 && self.optional.min == 0;
        let mut choices = Vec::from_iter(may_be_empty.then(|| empty_end.to_owned()));
        let has_tracked = self.required > 0 || (has_optional && !self.tracked.is_empty());
        match &repeatable {
            None if !has_tracked => {}
            Some(member) if !has_tracked && self.optional == Count::default() => {
                choices.push(format!("{member} ({separator} {member})* {end}"));
            }
            _ => choices.push(format!("{}::0x0", self.define(lark, repeatable, separator, end))),
        }
        lark.rule(choices.join(" | "))
    }

    /// Gives the name of a rule for one or more members and the end.
    fn define(&self, lark: &mut Lark, repeatable: Option<String>, separator: &str, end: &str) -> String {
        let Count { min, max } = self.optional;
        let is_counting = self.optional != Count::default();
        let top = if is_counting { BITS - COUNTER_BITS } else { BITS };
        let (optional_counter, required_counter) =
            (format!("[{top}:{BITS}]"), format!("[{}:{top}]", top - COUNTER_BITS));
        let (required, tracked) = (self.required, self.tracked.len());
        let counted_total = self.counted_total.min(MAX_COUNT as usize);

        let is_below_max = max.map(|max| format!("lt({optional_counter}, {max})"));
        let has_enough = (min > 0).then(|| format!("ge({optional_counter}, {min})"));
        let lacks_counted = (counted_total > 0).then(|| format!("lt({required_counter}, {counted_total})"));
        let lacks_tracked = (required > 0).then(|| format!("not(is_ones([0:{required}]))"));
        let lacks_required = joined("or", [lacks_tracked, lacks_counted.clone()]);
        let is_complete =
            joined("and", [lacks_required.as_ref().map(|lack| format!("not({lack})")), has_enough.clone()]);
        let optional_left = (tracked > required).then(|| format!("not(is_ones([{required}:{tracked}]))"));
        let optional_left = optional_left.and_then(|left| joined("and", [Some(left), is_below_max.clone()]));
        // A separator is allowed only where a member can follow it.
        let listed_left = joined("or", [lacks_required, optional_left]);
        let any_left = match (&repeatable, &is_below_max) {
            (None, _) => listed_left.clone(),
            (Some(_), Some(_)) => joined("or", [listed_left.clone(), is_below_max.clone()]),
            (Some(_), None) => None,
        };

        let [members, listed, after] = ["members", "listed", "after"].map(|stem| lark.new_name(stem));
        let ending = when(end, is_complete);
        let after_optional = if is_counting { lark.new_name("count") } else { after.clone() };
        if is_counting {
            define(lark, &after_optional, [when(&format!("{after}::incr({optional_counter})"), None)]);
        }
        define(lark, &after, [ending.clone(), when(&format!("{separator} {members}::_"), any_left)]);

        let mut choices = Vec::new();
        for (bit, member) in self.tracked.iter().enumerate() {
            let (next, is_below_max) =
                if bit < required { (&after, None) } else { (&after_optional, is_below_max.clone()) };
            let is_allowed = joined("and", [Some(format!("bit_clear({bit})")), is_below_max]);
            choices.push(when(&format!("{member} {next}::set_bit({bit})"), is_allowed));
        }
        if counted_total > 0 {
            // Beyond the counter's reach there may be more of them than it counts.
            let is_allowed = lacks_counted.filter(|_| counted_total == self.counted_total);
            choices.push(when(
                &format!("{} {after}::incr({required_counter})", either(&self.counted)),
                is_allowed,
            ));
        }
        let Some(member) = repeatable else {
            define(lark, &members, choices);
            return members;
        };

        let mut endings = vec![ending];
        let mut beginnings = Vec::new();
        if !choices.is_empty() {
            define(lark, &listed, choices);
            endings.push(when(&format!("{separator} {listed}::_"), listed_left));
            beginnings.push(when(&format!("{listed}::_"), None));
        }
        if is_counting {
            let still_counts = is_below_max.or(Some(format!("lt({optional_counter}, {min})")));
            beginnings.push(when(&format!("{member} {after_optional}::_"), still_counts));
        }
        if max.is_none() {
            // A loop, since the parser pays for each level of a recursion when that ends.
            let after_run = lark.new_name("after");
            define(lark, &after_run, endings);
            beginnings.push(when(&format!("{member} ({separator} {member})* {after_run}::_"), has_enough));
        }
        define(lark, &members, beginnings);
        members
    }
}

/// Joins those conditions that are given.
fn joined(operator: &str, conditions: [Option<String>; 2]) -> Option<String> {
    conditions.into_iter().flatten().reduce(|first, second| format!("{operator}({first}, {second})"))
}

/// Every alternative gets a condition, since llguidance takes a rule without any for a mere alias.
fn when(expression: &str, condition: Option<String>) -> String {
    format!("{expression} %if {}", condition.as_deref().unwrap_or("ge(_, 0)"))
}

fn define(lark: &mut Lark, name: &str, alternatives: impl IntoIterator<Item = String>) {
    lark.define(&format!("{name}::_ "), &Vec::from_iter(alternatives).join(" | "));
}
