//! How hard a model is asked to think, in the words that its chat template knows.

use super::template::ChatTemplate;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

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

/// The efforts that a template takes. Some raise an error at any other, and agents send theirs unasked.
pub struct Efforts(Vec<Effort>);

impl Efforts {
    pub fn of(template: &ChatTemplate) -> Self {
        use Effort::*;
        let is_taken = |effort: &Effort| {
            let variables = Map::from_iter([("reasoning_effort".into(), json!(effort))]);
            template.render(vec![json!({"role": "user", "content": "Hello"})], &[], &variables).is_ok()
        };
        Self([None, Minimal, Low, Medium, High, Xhigh, Max].into_iter().filter(is_taken).collect())
    }

    /// gpt-oss's template prints any word, and the model was taught only these.
    pub fn of_harmony() -> Self {
        Self(vec![Effort::Low, Effort::Medium, Effort::High])
    }

    /// Sets the variables that the request has not set itself, to the nearest effort or the higher of two.
    pub fn ask(&self, effort: Effort, variables: &mut Map<String, Value>) {
        let distance = |known: &&Effort| {
            (**known == Effort::None && effort != Effort::None, (**known as u8).abs_diff(effort as u8))
        };
        if let Some(nearest) = self.0.iter().rev().min_by_key(distance) {
            variables.entry("reasoning_effort").or_insert(json!(nearest));
        }
        variables.entry("enable_thinking").or_insert((effort != Effort::None).into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_gets_the_nearest_effort_that_it_takes() {
        let source = "{% if reasoning_effort not in ['none', 'medium', 'xhigh'] %}\
            {{ raise_exception('No') }}{% endif %}.";
        let efforts = Efforts::of(&ChatTemplate::new(source, &Default::default(), &[]).unwrap());
        let cases = [
            (Effort::None, "none"),
            (Effort::Minimal, "medium"),
            (Effort::High, "xhigh"),
            (Effort::Max, "xhigh"),
        ];
        for (effort, word) in cases {
            let mut variables = Map::new();
            efforts.ask(effort, &mut variables);
            assert_eq!(
                json!(variables),
                json!({"reasoning_effort": word, "enable_thinking": word != "none"})
            );
        }
    }
}
