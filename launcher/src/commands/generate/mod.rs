//! `shardline generate`: a file of requests in, and one record for each out, in the same order.

mod backlog;
mod fingerprint;
mod input;
mod other_forms;
mod output;
mod record;
#[cfg(test)]
mod tests;

use super::launch::{Launch, start_traces};
use crate::{
    api::{self, App, AppState, LineReply},
    cli::{BatchFiles, Settings},
    failure::{Failure, Name},
    observe::logs::Progress,
    share::Account,
    signals::Signals,
    status::State,
    supervisor::Processes,
};
use backlog::Backlog;
use input::{Input, Line};
use output::Output;
use record::{Answer, Record, Run};
use std::collections::BTreeMap;
use tokio::task::JoinSet;
use tracing::{info, warn};

/// No further line is read while those in flight are this long together. A longer line is answered alone.
/// They and the backlog take the part of the requests' share that a server keeps for connections.
const MAX_OPEN_LINE_BYTES: usize = 2 << 20;

struct Batch {
    /// From the first line that has no record.
    input: Input,
    output: Output,
    backlog: Backlog,
}

pub async fn generate(settings: Settings, files: BatchFiles) -> Result<(), Failure> {
    // Before the model is loaded, so that a wrong file costs no time.
    let mut input = Input::open(&files, settings.options.payload_limit)?;
    let output = Output::open(&files, &settings.model_id, &mut input)?;
    let (total, path) = (input.requests(), files.output.display());
    if output.records > 0 {
        info!("`{path}` already answers {} of the {total} requests", output.records);
    }
    let mut batch = Batch { input, output, backlog: Backlog::beside(&files.output) };
    let outcome = if total > 0 { run(settings, &mut batch).await } else { Ok(()) };
    let Output { records, errors, first_error, .. } = batch.output;
    outcome.map_err(|failure| {
        let is_refused = matches!(failure.name, Name::ArgumentValidation | Name::InputChanged);
        let can_go_on = records > 0 && !is_refused && !failure.permanent;
        let saved = format!("{records} of {total} records are saved; the same command goes on from there.");
        failure.with(|facts| facts.details.extend(can_go_on.then_some(saved)))
    })?;
    info!("`{path}` holds {records} records");
    let Some(first) = first_error else { return Ok(()) };
    let cause = format!(
        "`{path}` holds {records} records, and {errors} of them are errors; the first is for line {first}"
    );
    if errors < records {
        warn!("{cause}");
        return Ok(());
    }
    Err(Failure::new(Name::RequestsFailed, cause).with_hint("Each record has its reason in `error.message`"))
}

async fn run(mut settings: Settings, batch: &mut Batch) -> Result<(), Failure> {
    settings.probe.runs_a_batch = true;
    let (mut signals, exporter) = (Signals::listen()?, start_traces(&settings)?);
    // Nobody is waiting, and a refusal would be written down for good.
    settings.options.recovery_timeout = None;
    let app = AppState::new(vec![settings.for_api()], false);
    let mut launch = Launch::new(app.models[0].clone(), Processes::default());
    let outcome = tokio::select! {
        biased;
        name = signals.next() => Err(Failure::new(Name::Interrupted, format!("{name} came before the last record was written"))),
        outcome = batch.complete(&settings, &app, &mut launch) => outcome,
    };
    launch.stop(&app, &outcome).await;
    exporter.flush().await;
    outcome
}

impl Batch {
    async fn complete(&mut self, settings: &Settings, app: &App, launch: &mut Launch) -> Result<(), Failure> {
        let prepared = launch.check(settings).await?;
        let identity = launch.identify(&prepared).await?;
        let fingerprint = fingerprint::of(settings, &prepared, &identity, launch.pinned_paths().clone());
        let requests = self.input.requests();
        // A full output needs no shards, but passes for this model's only if it is.
        let needs_shards = self.output.records < requests;
        let answering = async {
            let fingerprint = fingerprint.await?;
            self.output.go_on(&fingerprint)?;
            if needs_shards {
                let continues_version_1 = self.output.began_in_version_1;
                self.answer_all(app, Run { requests, fingerprint, continues_version_1 }).await?;
            }
            self.output.finish()?;
            self.input.finish()
        };
        tokio::select! {
            biased;
            // The lines in flight are counted instead of their generations, of which each may have several.
            outcome = launch.serve(prepared, settings, app, usize::MAX, |_, _| {}), if needs_shards => outcome,
            outcome = answering => outcome,
        }
    }

    async fn answer_all(&mut self, app: &App, run: Run) -> Result<(), Failure> {
        let _ = app.status.subscribe().wait_for(|status| status.state != State::Starting).await;
        self.input.cut_lines_at(api::max_line_bytes(app));
        let (mut running, mut open_bytes) = (JoinSet::new(), 0);
        // By their place in the output, the lines that wait until nothing else is in flight.
        let mut alone = BTreeMap::new();
        let (mut next_place, mut progress) = (self.output.records, Progress::default());
        loop {
            progress.count("Generating", self.output.records + self.backlog.len() as u64, run.requests);
            while running.len() < app.max_requests()
                && open_bytes < MAX_OPEN_LINE_BYTES
                && alone.is_empty()
                && !self.backlog.is_full()
                && let Some(line) = self.input.next()?
            {
                if line.bytes.len() > MAX_OPEN_LINE_BYTES {
                    alone.insert(next_place, line);
                } else {
                    open_bytes += line.bytes.len();
                    let (place, answering) = (next_place, answer(app.clone(), run.clone(), line.clone()));
                    running.spawn(async move { (place, line, answering.await) });
                }
                next_place += 1;
            }
            if let Some(finished) = running.join_next().await {
                let (place, line, outcome) =
                    finished.map_err(|panic| Failure::new(Name::WebserverFailed, panic.to_string()))?;
                open_bytes -= line.bytes.len();
                match outcome {
                    Ok((record, _memory)) => self.save(place, record).await?,
                    Err(_) => _ = alone.insert(place, line),
                }
            } else if let Some((place, line)) = alone.pop_first() {
                let (record, _memory) = answer(app.clone(), run.clone(), line).await?;
                self.save(place, record).await?;
            } else {
                return Ok(());
            }
        }
    }

    async fn save(&mut self, place: u64, record: Record) -> Result<(), Failure> {
        if place > self.output.records {
            return self.backlog.put(place, record);
        }
        self.output.write(record).await?;
        while let Some(record) = self.backlog.take(self.output.records)? {
            self.output.write(record).await?;
        }
        Ok(())
    }
}

/// Fails if the server is only too busy for the line. That gets no record, since a record is for good.
async fn answer(app: App, run: Run, line: Line) -> Result<(Record, Account), Failure> {
    let (number, length, checksum) = (line.number, line.length, line.checksum.clone());
    let LineReply { custom_id, has_openai_form, json: reply, memory } =
        api::answer_line(&app, line.into_request(), length).await;
    if let Some(error) = reply.as_ref().err().filter(|error| error.may_pass()) {
        return Err(Failure::new(
            Name::WebserverFailed,
            format!("line {number} cannot be answered now: {}", error.message),
        ));
    }
    let is_wrapped = has_openai_form && !run.continues_version_1;
    let answer = if is_wrapped { Answer::in_openai_form(reply) } else { Answer::plain(reply) };
    Ok((run.record(number, checksum, custom_id, answer), memory))
}
