//! Mends a history as agents really send it, whatever the template.

use super::python_json;
use crate::text::conversation::{Call, Message, Part, Role};
use std::collections::{BTreeMap, HashMap, VecDeque};

/// Longer arguments, such as a file's contents, are not worth their tokens a second time.
const MAX_REPEATED_BYTES: usize = 200;

/// Gives every call an id, and puts each result right after its call's message, in the order of the calls,
/// since most templates show no ids. A result whose call has been cut from the history becomes the user's text.
pub fn pair_results_with_calls(messages: Vec<Message>) -> Vec<Message> {
    // Each turn is a message, and the results of its calls by the calls' places.
    let mut turns: Vec<(Message, BTreeMap<usize, Message>)> = Vec::new();
    // The turn and the places of the latest calls with each id. Some clients give all calls the same one.
    let mut by_id: HashMap<String, (usize, VecDeque<usize>)> = HashMap::new();
    // The id and the name of each call, by turn and place.
    let mut calls: HashMap<(usize, usize), (String, String)> = HashMap::new();
    // The latest turn with calls, and a place before which all of those have their results.
    let mut first_open = None;
    for mut message in messages {
        let Role::Tool { call_id } = &message.role else {
            let turn = turns.len();
            for (place, call) in message.calls_mut().enumerate() {
                if call.id.is_empty() {
                    call.id = format!("call_{turn}_{place}");
                }
                let known = by_id.entry(call.id.clone()).or_default();
                if known.0 != turn {
                    *known = (turn, VecDeque::new());
                }
                known.1.push_back(place);
                calls.insert((turn, place), (call.id.clone(), call.name.clone()));
                first_open = Some((turn, 0));
            }
            turns.push((message, BTreeMap::new()));
            continue;
        };
        let answered = match by_id.get_mut(call_id) {
            Some((turn, places)) if places.len() > 1 => places.pop_front().map(|place| (*turn, place)),
            Some((turn, places)) => places.front().map(|&place| (*turn, place)),
            // Without a known id, it answers the first open call of the message before it.
            None => {
                first_open.as_mut().filter(|(turn, _)| turn + 1 == turns.len()).and_then(|(turn, place)| {
                    while turns[*turn].1.contains_key(place) {
                        *place += 1;
                    }
                    Some((*turn, *place)).filter(|open| calls.contains_key(open))
                })
            }
        };
        let Some((turn, place)) = answered else {
            turns.push((result_as_text(message, None), BTreeMap::new()));
            continue;
        };
        let ((id, name), results) = (&calls[&(turn, place)], &mut turns[turn].1);
        message.role = Role::Tool { call_id: id.clone() };
        message.extra.entry("name").or_insert(name.as_str().into());
        match results.get_mut(&place) {
            Some(earlier) => earlier.absorb(message),
            None => _ = results.insert(place, message),
        }
    }
    turns
        .into_iter()
        .flat_map(|(message, results)| [message].into_iter().chain(results.into_values()))
        .collect()
}

/// A tool's result as a message from the user. It names no tag, which a model would go on to write itself. It
/// repeats the call's arguments, without which a small model overlooks some of several results.
pub fn result_as_text(result: Message, call: Option<&Call>) -> Message {
    let name = result.extra.get("name").and_then(|name| name.as_str());
    let source = name.map_or("A function".into(), |name| format!("The function {name}"));
    let arguments = call.filter(|call| !call.arguments.is_empty()).map(|call| python_json(&call.arguments));
    let given =
        arguments.filter(|json| json.len() <= MAX_REPEATED_BYTES).map(|json| format!(", given {json},"));
    let parts = if result.has_images() { result.parts } else { vec![Part::Text(result.text())] };
    let mut message = Message::new(Role::User, parts);
    message.prefix(&format!("{source}{} returned: ", given.unwrap_or_default()));
    message
}
