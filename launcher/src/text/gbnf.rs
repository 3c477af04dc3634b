//! Translates GBNF, the grammars of llama.cpp and of vLLM's `structured_outputs.grammar`, to llguidance's Lark.
//!
//! GBNF has no lexer, and llguidance's is greedy. So a grammar without recursion becomes one lexeme, which is quick,
//! and any other gets a lexeme for each character.

use super::lark::{Lark, quoted};
use regex::Regex;
use std::{collections::HashMap, sync::LazyLock};

const ROOT: &str = "root";
const MAX_DEPTH: usize = 200;

static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let source = r#"\A(?:\s+|#.*|::=|[\w-]+|"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\{[\d\s,]+\}|[()|*+?.])"#;
    Regex::new(source).expect("a valid pattern")
});

type Rules<'a> = HashMap<&'a str, &'a [&'a str]>;

/// Gives the expression for the grammar's `root`. An error goes on from "cannot be enforced: ".
pub fn rule(lark: &mut Lark, grammar: &str) -> Result<String, String> {
    let tokens = tokens(grammar)?;
    let starts: Vec<_> = (1..tokens.len()).filter(|&at| tokens[at] == "::=").map(|at| at - 1).collect();
    if starts.first() != Some(&0) || starts.iter().any(|&start| !is_name(tokens[start])) {
        return Err("a grammar must be in GBNF, whose rules read like `root ::= \"yes\" | \"no\"`".into());
    }
    let ends = starts.iter().skip(1).copied().chain([tokens.len()]);
    let rules: Rules =
        starts.iter().zip(ends).map(|(&start, end)| (tokens[start], &tokens[start + 2..end])).collect();

    let mut reached = Vec::new();
    let is_recursive = visit(ROOT, &rules, &mut Vec::new(), &mut reached)?;
    let stem = if is_recursive { "rule" } else { "TERMINAL" };
    let names: HashMap<_, _> = reached.iter().map(|&name| (name, lark.new_name(stem))).collect();
    for name in reached {
        let body = translate(rules[name], &names, is_recursive)
            .map_err(|cause| format!("in the rule `{name}`, {cause}"))?;
        lark.define(&names[name], &body);
    }
    Ok(names[ROOT].clone())
}

fn tokens(mut rest: &str) -> Result<Vec<&str>, String> {
    let mut tokens = Vec::new();
    while !rest.is_empty() {
        let Some(found) = TOKEN.find(rest) else {
            return Err(format!("the grammar is no GBNF at `{}`", &rest[..rest.floor_char_boundary(30)]));
        };
        if !found.as_str().starts_with(|first: char| first == '#' || first.is_whitespace()) {
            tokens.push(found.as_str());
        }
        rest = &rest[found.end()..];
    }
    Ok(tokens)
}

fn is_name(token: &str) -> bool {
    token.starts_with(|first: char| first.is_alphanumeric() || matches!(first, '_' | '-'))
}

/// Adds the rules that this one leads to, and says whether any of them leads to itself.
fn visit<'a>(
    name: &'a str,
    rules: &Rules<'a>,
    path: &mut Vec<&'a str>,
    reached: &mut Vec<&'a str>,
) -> Result<bool, String> {
    if reached.contains(&name) {
        return Ok(path.contains(&name));
    }
    let body = rules.get(name).ok_or_else(|| format!("the grammar has no rule `{name}`"))?;
    if path.len() == MAX_DEPTH {
        return Err(format!("the grammar's rules are nested more than {MAX_DEPTH} deep"));
    }
    reached.push(name);
    path.push(name);
    let mut is_recursive = false;
    for used in body.iter().filter(|token| is_name(token)) {
        is_recursive |= visit(used, rules, path, reached)?;
    }
    path.pop();
    Ok(is_recursive)
}

fn translate(body: &[&str], names: &HashMap<&str, String>, by_character: bool) -> Result<String, String> {
    let (mut parts, mut depth) = (Vec::<String>::new(), 0usize);
    let mut previous = "(";
    for &token in body.iter().chain(&[")"]) {
        let follows_nothing = matches!(previous, "(" | "|");
        if follows_nothing && matches!(token, ")" | "|") {
            parts.push(quoted(""));
        }
        let inside = || characters(&token[1..token.len() - 1]);
        parts.push(match token.as_bytes()[0] {
            b'*' | b'+' | b'?' | b'{' if follows_nothing => return Err(format!("`{token}` repeats nothing")),
            b'{' => token.split_whitespace().collect(),
            b'"' if by_character && token.len() > 2 => {
                let each = inside()?.into_iter().map(|(character, _)| class(false, &code(character)));
                format!("({})", Vec::from_iter(each).join(" "))
            }
            b'"' => quoted(&String::from_iter(inside()?.into_iter().map(|(character, _)| character))),
            b'[' => character_class(&inside()?),
            b'.' => class(false, r"\s\S"),
            _ if is_name(token) => names[token].clone(),
            _ => token.into(),
        });
        depth += usize::from(token == "(");
        if token == ")" {
            depth = depth.wrapping_sub(1);
        }
        previous = token;
    }
    // The parenthesis that was added above closes nothing.
    parts.pop();
    if depth == usize::MAX { Ok(parts.join(" ")) } else { Err("the parentheses do not match".into()) }
}

fn code(character: char) -> String {
    format!(r"\x{{{:x}}}", u32::from(character))
}

fn class(is_negated: bool, members: &str) -> String {
    format!("/[{}{members}]/", if is_negated { "^" } else { "" })
}

fn character_class(characters: &[(char, bool)]) -> String {
    let is_negated = characters.first() == Some(&('^', false));
    let (mut rest, mut members) = (&characters[usize::from(is_negated)..], String::new());
    while let [(first, _), after @ ..] = rest {
        members += &code(*first);
        rest = after;
        if let [('-', false), (last, _), after @ ..] = rest {
            members += &format!("-{}", code(*last));
            rest = after;
        }
    }
    if members.is_empty() { class(!is_negated, r"\s\S") } else { class(is_negated, &members) }
}

/// Each character comes with whether it was escaped.
fn characters(text: &str) -> Result<Vec<(char, bool)>, String> {
    let (mut rest, mut found) = (text.chars(), Vec::new());
    while let Some(character) = rest.next() {
        if character != '\\' {
            found.push((character, false));
            continue;
        }
        let kind = rest.next().unwrap_or('\\');
        let mut hex = |digits| {
            let digits: String = rest.by_ref().take(digits).collect();
            u32::from_str_radix(&digits, 16).ok().and_then(char::from_u32)
        };
        let meant = match kind {
            'n' => Some('\n'),
            'r' => Some('\r'),
            't' => Some('\t'),
            'x' => hex(2),
            'u' => hex(4),
            'U' => hex(8),
            _ => Some(kind).filter(char::is_ascii_punctuation),
        };
        found.push((meant.ok_or_else(|| format!("`\\{kind}` begins no valid escape"))?, true));
    }
    Ok(found)
}
