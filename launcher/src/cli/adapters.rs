//! Reads `--lora-adapters`, in TGI's syntax.

use super::{
    flags::ServeFlags,
    settings::{invalid, model_source},
};
use crate::{
    api,
    failure::Failure,
    proto::control::{ModelSource, NamedAdapter},
};
use std::path::Path;

/// Each keeps two files open.
const MAX_LISTED: usize = 4096;

pub fn listed(flags: &ServeFlags) -> Result<Vec<NamedAdapter>, Failure> {
    let refuse = |cause: String| {
        invalid(format!("`--lora-adapters` {cause}"))
            .with_hint("It reads like org/one,org/two@revision,name=/a/folder")
    };
    let mut adapters: Vec<NamedAdapter> = Vec::new();
    for entry in flags.lora_adapters.iter().map(|entry| entry.trim()).filter(|entry| !entry.is_empty()) {
        let (name, place, revision) = split(entry);
        if name.is_empty() || place.is_empty() || revision == Some("") {
            return Err(refuse(format!("has the incomplete entry `{}`", entry.escape_debug())));
        } else if name == flags.model_id
            || flags.served_model_name.iter().any(|served| served == name)
            || api::BASE_NAMES.contains(&name)
        {
            return Err(refuse(format!(
                "gives an adapter the name `{name}`, which stands for the base model"
            )));
        } else if adapters.iter().any(|earlier| earlier.name == name) {
            return Err(refuse(format!("has the name `{}` twice", name.escape_debug())));
        } else if adapters.len() == MAX_LISTED {
            return Err(refuse(format!("may have at most {MAX_LISTED} entries")));
        }
        let source = ModelSource {
            revision: revision.map(Into::into),
            fetches_code: false,
            ..model_source(place, &flags.hub)
        };
        adapters.push(NamedAdapter { name: name.into(), source: Some(source) });
    }
    Ok(adapters)
}

/// Gives the name, the folder or hub id, and the revision. A folder may have `=` or `@` in its own name.
fn split(entry: &str) -> (&str, &str, Option<&str>) {
    let unless_a_folder = |text: &&str| !Path::new(text).exists();
    let named = Some(entry).filter(unless_a_folder).and_then(|entry| entry.split_once('='));
    let place = named.map_or(entry, |(_, place)| place.trim());
    let revised = Some(place).filter(unless_a_folder).and_then(|place| place.rsplit_once('@'));
    let (place, revision) = revised.map_or((place, None), |(place, revision)| (place, Some(revision)));
    (named.map_or(place, |(name, _)| name.trim()), place, revision)
}

#[test]
fn entries_are_read_as_tgi_reads_them() {
    assert_eq!(split("org/one"), ("org/one", "org/one", None));
    assert_eq!(split("org/one@v2"), ("org/one", "org/one", Some("v2")));
    assert_eq!(split("mine = org/one@refs/pr/1"), ("mine", "org/one", Some("refs/pr/1")));
    let folder = tempfile::Builder::new().prefix("lr=3@").tempdir().unwrap();
    let path = folder.path().to_str().unwrap();
    assert_eq!(split(path), (path, path, None));
    assert_eq!(split(&format!("mine={path}")), ("mine", path, None));
}
