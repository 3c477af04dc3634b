//! Whether and how hard a model is asked to think, in the words that its chat template knows.

use super::template::Variables;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The variables by which templates turn thinking on and off. The first is by far the commonest.
pub const THINKING_SWITCHES: [&str; 3] = ["enable_thinking", "thinking", "reasoning"];

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    Max,
}

pub struct Efforts {
    /// Some templates raise an error at any other, and agents send theirs unasked.
    taken: Vec<Effort>,
    switch: &'static str,
}

impl Efforts {
    /// `render` gives a prompt with one variable set, if the template takes that.
    pub fn of(render: impl Fn(&str, Value) -> Option<String>) -> Self {
        use Effort::*;
        let efforts = [None, Minimal, Low, Medium, High, Xhigh, Max].into_iter();
        let has_effect = |switch: &&str| render(switch, true.into()) != render(switch, false.into());
        Self {
            taken: efforts.filter(|effort| render("reasoning_effort", json!(effort)).is_some()).collect(),
            switch: THINKING_SWITCHES.into_iter().find(has_effect).unwrap_or(THINKING_SWITCHES[0]),
        }
    }

    /// gpt-oss's template prints any word, and the model was taught only these.
    pub fn keep_to_harmony(&mut self) {
        self.taken = vec![Effort::Low, Effort::Medium, Effort::High];
    }

    /// Sets the variables that the request has not set itself. An effort becomes the nearest that the template
    /// takes, or the higher of two.
    pub fn ask(&self, effort: Option<Effort>, thinks: Option<bool>, variables: &mut Variables) {
        if let Some(effort) = effort {
            let distance = |known: &&Effort| {
                (**known == Effort::None && effort != Effort::None, (**known as u8).abs_diff(effort as u8))
            };
            if let Some(nearest) = self.taken.iter().rev().min_by_key(distance) {
                variables.entry("reasoning_effort").or_insert(json!(nearest));
            }
        }
        if let Some(thinks) = thinks.or(effort.map(|effort| effort != Effort::None)) {
            variables.entry(self.switch).or_insert(thinks.into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_gets_the_nearest_effort_that_it_takes_and_its_own_switch() {
        let efforts = Efforts::of(|name, value| match name {
            "reasoning_effort" => {
                ["none", "medium", "xhigh"].iter().any(|word| value == *word).then(String::new)
            }
            "thinking" => Some(value.to_string()),
            _ => Some(String::new()),
        });
        let cases = [
            (Effort::None, "none"),
            (Effort::Minimal, "medium"),
            (Effort::High, "xhigh"),
            (Effort::Max, "xhigh"),
        ];
        for (effort, word) in cases {
            let mut variables = Variables::new();
            efforts.ask(Some(effort), None, &mut variables);
            assert_eq!(json!(variables), json!({"reasoning_effort": word, "thinking": word != "none"}));
        }
    }
}
