//! Makes a failure of a list of problems, however long.

use super::{Failure, Name};
use crate::proto::control::Problem;
use regex::Regex;

/// Up to this many problems of one pattern are each listed.
const LISTED_ALIKE: usize = 3;
const MAX_DETAILS: usize = 20;
const MAX_IN_LAST_LINE: usize = 3;

struct Line<'a> {
    text: String,
    count: usize,
    hint: &'a str,
}

pub fn from_problems(problems: &[Problem]) -> Failure {
    let name = match problems.first().map(|first| first.kind.as_str()) {
        Some("arguments") => Name::ArgumentValidation,
        Some("gpus") => Name::NotEnoughGpus,
        Some("download") => Name::DownloadError,
        Some("port") => Name::WebserverFailed,
        _ => Name::ShardCannotStart,
    };
    let lines = by_pattern(problems);
    let beyond = |shown: usize| match lines.iter().skip(shown).map(|line| line.count).sum() {
        0 => None,
        1 => Some("and 1 more problem".to_owned()),
        more => Some(format!("and {more} more problems")),
    };
    let cause: Vec<_> = lines
        .iter()
        .take(MAX_IN_LAST_LINE)
        .map(|line| line.text.clone())
        .chain(beyond(MAX_IN_LAST_LINE))
        .collect();
    let failure = Failure::new(name, cause.join("; "));
    if let [only] = problems {
        return failure.with_hint(&only.hint);
    }
    let mut details = vec![format!("{} problems were found:", problems.len())];
    for line in lines.iter().take(MAX_DETAILS) {
        details.push(format!("- {}", line.text));
        details.extend((!line.hint.is_empty()).then(|| format!("  hint: {}", line.hint)));
    }
    details.extend(beyond(MAX_DETAILS).map(|more| format!("- {more}")));
    failure.with(|facts| facts.details = details).with_hint("`shardline check --json` lists every problem")
}

/// Problems that differ only in their numbers share a line.
fn by_pattern(problems: &[Problem]) -> Vec<Line<'_>> {
    let [numbers, indexes] =
        [r"\d+", r"\b\d+\b"].map(|pattern| Regex::new(pattern).expect("the pattern is valid"));
    let mut groups: Vec<Vec<&Problem>> = Vec::new();
    let mut places = std::collections::HashMap::new();
    for problem in problems {
        let place = *places.entry(numbers.replace_all(&problem.message, "*")).or_insert(groups.len());
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push(problem);
    }
    let mut lines = Vec::new();
    for group in groups {
        if group.len() <= LISTED_ALIKE {
            lines.extend(group.iter().map(|problem| Line {
                text: problem.message.clone(),
                count: 1,
                hint: &problem.hint,
            }));
        } else {
            let (first, pattern) = (group[0], indexes.replace_all(&group[0].subject, "*"));
            let text = format!("{}, and likewise {} more `{pattern}`", first.message, group.len() - 1);
            lines.push(Line { text, count: group.len(), hint: &first.hint });
        }
    }
    lines
}
