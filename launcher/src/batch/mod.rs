//! `shardline generate`: a JSON Lines file of requests in, and one record for each out, in the same order.

mod input;
mod output;

use crate::{
    api::{self, App, AppState},
    cli::Settings,
    failure::{Failure, Name},
    launch::Launch,
    logging::Progress,
    signals::Signals,
    status::State,
    traces::Exporter,
};
use input::{Input, Line};
use output::{Output, Record};
use std::{collections::BTreeMap, path::PathBuf};
use tokio::task::JoinSet;
use tracing::{info, warn};

/// How much finished output may wait behind a slow line, before no further line is started.
const MOST_WAITING_BYTES: usize = 64 << 20;

#[derive(clap::Args)]
pub struct Files {
    /// A JSON Lines file, with a completions or chat request on each line
    #[arg(long, value_name = "FILE")]
    input: PathBuf,
    /// Gets one record for each request; a run that was interrupted goes on where this file ends
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
}

struct Batch {
    /// From the first line that has no record.
    input: Input,
    output: Output,
    total: u64,
}

pub async fn generate(settings: Settings, files: Files) -> Result<(), Failure> {
    // Before the model is loaded, so that a wrong file costs no time.
    let mut input = Input::open(&files.input, settings.options.payload_limit)?;
    let (total, output) = (input.count()?, Output::resume(&files, &settings.model_id, &mut input)?);
    let mut batch = Batch { input, output, total };
    if batch.output.records > 0 {
        info!(
            "`{}` already answers {} of the {total} requests",
            files.output.display(),
            batch.output.records
        );
    }
    if batch.output.records < total {
        run(settings, &mut batch).await.map_err(|failure| {
            let saved = format!(
                "{} of {total} records are saved; the same command goes on from there.",
                batch.output.records
            );
            failure.with(|facts| facts.details.extend((batch.output.records > 0).then_some(saved)))
        })?;
    }
    info!("`{}` holds {total} records", files.output.display());
    if let Some(first) = batch.output.first_error {
        warn!("{} of them are errors; the first is for line {first}", batch.output.errors);
    }
    Ok(())
}

async fn run(mut settings: Settings, batch: &mut Batch) -> Result<(), Failure> {
    let (mut signals, exporter) = (Signals::listen()?, Exporter::start(settings.collector.as_ref())?);
    // Nobody is waiting, and a refusal would be written down for good.
    settings.options.recovery_timeout = None;
    let (app, mut launch) =
        (AppState::new(settings.model_id.clone(), settings.options.clone()), Launch::default());
    let outcome = tokio::select! {
        biased;
        name = signals.next() => Err(Failure::new(Name::Interrupted, format!("{name} came before the last record was written"))),
        // The lines in flight are counted instead of their generations, of which each may have several.
        failure = launch.run(&settings, &app, usize::MAX, |_, _| {}) => failure.map(|never| match never {}),
        outcome = batch.answer_all(&app) => outcome,
    };
    launch.stop(&app, &outcome).await;
    exporter.flush().await;
    outcome
}

impl Batch {
    async fn answer_all(&mut self, app: &App) -> Result<(), Failure> {
        let _ = app.status.subscribe().wait_for(|status| status.state != State::Starting).await;
        let (mut running, mut waiting, mut waiting_bytes) =
            (JoinSet::new(), BTreeMap::<u64, Record>::new(), 0);
        let (mut started, mut progress) = (self.output.records, Progress::default());
        loop {
            progress.count("Generating", self.output.records + waiting.len() as u64, self.total);
            while running.len() < app.options.max_concurrent_requests
                && waiting_bytes < MOST_WAITING_BYTES
                && let Some(line) = self.input.next()?
            {
                running.spawn(answer(app.clone(), started, line));
                started += 1;
            }
            let Some(finished) = running.join_next().await else { return self.output.finish() };
            let (place, record) =
                finished.map_err(|panic| Failure::new(Name::WebserverFailed, panic.to_string()))?;
            waiting_bytes += record.text.len();
            waiting.insert(place, record);
            while let Some(record) = waiting.remove(&self.output.records) {
                waiting_bytes -= record.text.len();
                self.output.write(&record)?;
            }
        }
    }
}

async fn answer(app: App, place: u64, line: Line) -> (u64, Record) {
    let (number, checksum) = (line.number, line.checksum(&app.model_id));
    let (custom_id, answer) = api::answer_line(&app, line.bytes).await;
    (place, Record::new(number, checksum, custom_id, answer))
}
