//! The files of a batch, without a model.

use super::*;
use serde_json::{Value, json};
use std::fs;
use std::path::PathBuf;

const REQUESTS: &str = "{\"prompt\": \"a\"}\n\n{\"prompt\": \"b\", \"custom_id\": 7}\r\n{\"prompt\": 1}\n";
const FINGERPRINT: &str = "1-2-3-4-5-6-7-8";

struct Folder {
    files: BatchFiles,
    _removed: tempfile::TempDir,
}

impl Folder {
    fn with(requests: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let files = BatchFiles {
            input: folder.path().join("in"),
            output: folder.path().join("out"),
            chat: false,
            fields: None,
        };
        fs::write(&files.input, requests).unwrap();
        Self { files, _removed: folder }
    }

    fn open(&self) -> Result<(Input, Output), Failure> {
        let mut input = Input::open(&self.files, 1 << 25)?;
        let output = Output::open(&self.files, "org/model/", &mut input)?;
        Ok((input, output))
    }

    /// The whole output, after a run that began with this much of it.
    async fn resumed(&self, saved: &[u8]) -> Result<Vec<u8>, Failure> {
        fs::write(&self.files.output, saved).unwrap();
        let (mut input, mut output) = self.open()?;
        output.go_on(FINGERPRINT)?;
        while let Some(line) = input.next()? {
            output.write(record(line, input.requests())).await?;
        }
        Ok(fs::read(&self.files.output).unwrap())
    }

    async fn refusal(&self, saved: &[u8]) -> String {
        let failure = self.resumed(saved).await.unwrap_err();
        assert_eq!(fs::read(&self.files.output).unwrap(), saved);
        failure.cause.clone()
    }
}

fn record(line: Line, requests: u64) -> Record {
    let request: Value = serde_json::from_slice(&line.bytes).unwrap();
    let answer = match request["prompt"].is_string() {
        true => Ok(json!({"id": "cmpl-1", "text": "Grüße\n\u{0}\"", "numbers": [-1.5e-9, null, true]})),
        false => Err(json!({"error": {"message": "no"}})),
    };
    let run = Run { requests, fingerprint: FINGERPRINT.into(), continues_version_1: false };
    run.record(
        line.number,
        line.checksum,
        request.get("custom_id").cloned(),
        Answer { is_error: answer.is_err(), json: answer.unwrap_or_else(|error| error).to_string() },
    )
}

#[tokio::test]
async fn a_file_that_is_torn_at_any_byte_is_completed() {
    let folder = Folder::with(REQUESTS);
    let whole = folder.resumed(b"").await.unwrap();
    let first_record = whole.iter().position(|&byte| byte == b'\n').unwrap();
    for cut in 0..=whole.len() {
        let (kept, zeros) = (&whole[..cut], &[0; 5000][..]);
        let mut remains = vec![kept.to_vec(), [kept, zeros].concat()];
        // Later pages may have reached the disk before earlier ones.
        remains.extend((cut > first_record).then(|| [kept, zeros, b"9}\n{"].concat()));
        for saved in remains {
            assert!(folder.resumed(&saved).await.unwrap() == whole, "cut at {cut}");
        }
    }
}

#[tokio::test]
async fn a_file_that_only_begins_like_an_output_is_left_alone() {
    let folder = Folder::with(REQUESTS);
    let whole = folder.resumed(b"").await.unwrap();
    let others: [&[u8]; 10] = [
        br#"{"line": 12, "note": "mine"}"#,
        br#"{"line":1,"note":"mine"}"#,
        br#"{"line":1,"note":"mi"#,
        br#"{"line":1,"id":"cmpl-1"}"#,
        br#"{"line":1}"#,
        br#"{"line":2,"id":"cmpl-"#,
        b"{\"line\":1,\n",
        b"\0\0\0an image",
        b"\n",
        &[&whole[..], b"My notes"].concat(),
    ];
    for other in others {
        assert!(folder.refusal(other).await.ends_with("is no record of `generate`"));
    }
}

#[tokio::test]
async fn records_go_on_only_with_their_own_input_and_model() {
    let whole = String::from_utf8(Folder::with(REQUESTS).resumed(b"").await.unwrap()).unwrap();
    let first = whole.split_inclusive('\n').next().unwrap();
    let torn = |saved: String| saved + "{\"li";
    let cases = [
        (REQUESTS.replace('b', "c"), whole.clone(), "is for another input, from its record 2 on"),
        (format!("\n{REQUESTS}"), whole.clone(), "is for another input, from its record 1 on"),
        ("{\"prompt\": \"a\"}".into(), first.into(), "at least 3 requests, and this one has 1"),
        (String::new(), first.into(), "at least 3 requests, and this one has 0"),
        (REQUESTS.into(), torn(whole.replace("1-2-3", "0-2-3")), "was begun with other weights"),
        (REQUESTS.into(), whole.replacen("1-2-3", "0-2-3", 1), "two models, from its record 2 on"),
        (REQUESTS.into(), whole.replace("\"version\":2", "\"version\":3"), "this release writes version 2"),
    ];
    for (requests, saved, cause) in cases {
        let refusal = Folder::with(&requests).refusal(saved.as_bytes()).await;
        assert!(refusal.ends_with(cause), "{refusal}");
    }
    let grown = Folder::with(&format!("{REQUESTS}{REQUESTS}")).resumed(whole.as_bytes()).await.unwrap();
    assert!(grown.starts_with(whole.as_bytes()) && grown.len() > whole.len());
}

#[tokio::test]
async fn version_1_goes_on_past_a_line_that_it_had_cut() {
    let long = json!({"prompt": "a".repeat(2_100_000)}).to_string();
    let checksum = crc32fast::hash(format!("org/model{}", &long[..2_000_002]).as_bytes());
    let saved =
        format!("{{\"line\":1,\"error\":{{\"message\":\"too long\"}},\"checksum\":\"{checksum:08x}\"}}\n");
    let whole = Folder::with(&format!("{long}\n{REQUESTS}")).resumed(saved.as_bytes()).await.unwrap();
    assert!(whole.starts_with(format!("{saved}{{\"line\":2,").as_bytes()));
}

#[test]
fn an_input_that_changes_during_the_run_is_noticed_and_one_that_is_saved_again_is_not() {
    let outcome = |text: &str, is_replaced: bool| {
        let folder = Folder::with(REQUESTS);
        let (mut input, _) = folder.open()?;
        input.next()?;
        if is_replaced {
            fs::remove_file(&folder.files.input).unwrap();
        }
        fs::write(&folder.files.input, text).unwrap();
        while input.next()?.is_some() {}
        input.finish()
    };
    for is_replaced in [false, true] {
        assert!(outcome(REQUESTS, is_replaced).is_ok());
        for text in ["", &REQUESTS[..16], &REQUESTS.replace('b', "c"), &REQUESTS.repeat(2)] {
            assert_eq!(outcome(text, is_replaced).unwrap_err().name, Name::InputChanged);
        }
    }
}

#[tokio::test]
async fn an_output_that_somebody_else_touches_ends_the_run() {
    let meddlers: [fn(&PathBuf); 2] =
        [|path| fs::write(path, "x").unwrap(), |path| fs::remove_file(path).unwrap()];
    for meddle in meddlers {
        let folder = Folder::with(REQUESTS);
        let (mut input, mut output) = folder.open().unwrap();
        assert!(folder.open().is_err_and(|second| second.cause.ends_with("by another run")));
        meddle(&folder.files.output);
        assert!(output.write(record(input.next().unwrap().unwrap(), 3)).await.is_err());
        assert!(output.finish().is_err());
    }
}

#[test]
fn an_array_and_plain_prompts_become_requests_and_other_forms_are_refused_whole() {
    let read = |name: &str, bytes: &[u8]| {
        let mut folder = Folder::with("");
        folder.files.input.set_file_name(name);
        fs::write(&folder.files.input, bytes).unwrap();
        let mut input = folder.open().map_err(|failure| failure.cause.clone())?.0;
        let lines = std::iter::from_fn(|| input.next().unwrap());
        Ok::<_, String>(Vec::from_iter(
            lines.map(|line| (line.number, serde_json::from_slice(&line.bytes).ok())),
        ))
    };
    let prompt = |number: u64, text: &str| (number, Some(json!({"prompt": text})));
    let arrays = [
        r#"[{"prompt": "a"}, "b"]"#,
        "[\r\n{\r\n  \"prompt\": \"a\"\r\n},\r\n{\"prompt\": \"b\"}\r\n]\r\n",
        "\u{feff}[{\"prompt\": \"a\"},\n{\"prompt\": \"b\"}]",
    ];
    for array in arrays {
        assert_eq!(read("in.json", array.as_bytes()).unwrap(), [prompt(1, "a"), prompt(2, "b")]);
    }
    let utf16: Vec<_> = "\u{feff}a \"x\"\r\n\r\nGrüße".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read("in", &utf16).unwrap(), [prompt(1, "a \"x\""), prompt(3, "Grüße")]);
    assert_eq!(read("in.txt", b"[INST] a\n{b}").unwrap(), [prompt(1, "[INST] a"), prompt(2, "{b}")]);
    assert_eq!(read("in", b"# A title\n{\"prompt\": \"a\"}").unwrap(), [(1, None), prompt(2, "a")]);
    let refused: [(_, &[u8], _); 4] = [
        ("in", b"{\n  \"prompt\": \"a\"\n}\n", "over several lines"),
        ("in.csv", b"prompt,max_tokens\na,5\n", "no line that begins"),
        ("in.json", b"[\"a\",\n\"b\"", "begins as a JSON array"),
        ("in.txt", b"a\nGr\xfc\xdfe", "not UTF-8 text in line 2"),
    ];
    for (name, bytes, cause) in refused {
        assert!(read(name, bytes).unwrap_err().contains(cause), "{cause}");
    }
}

#[test]
fn a_huge_line_is_cut_as_it_is_read_and_keeps_its_checksum() {
    let line = json!({"prompt": "a".repeat(100_000)}).to_string();
    let folder = Folder::with(&format!("{line}{}\r\n", " ".repeat(20_000)));
    let read = Input::open(&folder.files, 100).unwrap().next().unwrap().unwrap();
    assert_eq!((read.bytes.len(), read.checksum.finalize()), (102, crc32fast::hash(line.as_bytes())));
}
