//! One request's grammar. The session holds all that its process was told, so it can replace a process that has died
//! or passed a bound, and replay the answers' tokens to the new one.

use super::{
    Grammars, Mask,
    process::{self, Process, Stop, cost, grow},
    turns::Turn,
    wire::{self, Question, Written},
};
use crate::{
    share::{Account, Lease, Shortage},
    text::{
        format::Budget,
        schema::ArgumentTypes,
        specification::{Specification, Width},
    },
};
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;
use tracing::warn;

/// The processor time for writing the rules, for compiling them, for one mask and for one validation.
const BASE_TIME: Duration = Duration::from_secs(2);
const TIME_PER_BYTE: Duration = Duration::from_micros(10);
/// How much slower an unoptimised build is.
const SLOWNESS: u32 = if cfg!(debug_assertions) { 5 } else { 1 };
/// What a usual grammar needs. Taking it at once keeps many compiles from each holding a part and waiting for more.
const USUAL_BYTES: usize = 1 << 20;
const USUAL_BYTES_PER_BYTE: usize = 100;
/// The memory that parsed JSON takes for each of its bytes.
const PARSED_BYTES_PER_BYTE: usize = 16;
/// So often in a row may a process be unavailable, or die, over one question.
const MAX_LOSSES: u32 = 4;
const MAX_DEATHS: u32 = 16;
const LOSS_BACKOFF: Duration = Duration::from_millis(50);
/// A process that has made so many masks may just have a lexer that is full of old states.
const SEASONED_MASKS: usize = 32;

pub struct Session {
    grammars: Arc<Grammars>,
    account: Account,
    /// As JSON.
    specification: Vec<u8>,
    has_lenient_tools: bool,
    /// For the specification and the arguments' types.
    lease: Lease,
    width: Width,
    /// Known once the rules have been written at this width.
    has_fallback: bool,
    process: Option<Process>,
    /// How many masks that process has made.
    masks: usize,
    /// The length of each.
    mask_bytes: usize,
    /// Cleared if draft tokens have led a process past a bound.
    follows_drafts: bool,
    answers: Vec<Answer>,
}

#[derive(Clone, Default)]
struct Answer {
    tokens: Vec<u32>,
    /// How many of them the process has had.
    sent: usize,
    budget: Option<Budget>,
    /// The budget as it would be after each of the latest draft tokens.
    draft_budgets: Vec<Budget>,
}

impl Answer {
    /// Takes the tokens of one step, of which all but the last are accepted draft tokens.
    fn extend(&mut self, tokens: &[u32]) {
        self.tokens.extend(tokens);
        let mut budgets = std::mem::take(&mut self.draft_budgets).into_iter();
        if let Some(budget) = tokens.len().checked_sub(2).and_then(|last_draft| budgets.nth(last_draft)) {
            self.budget = Some(budget);
        }
    }

    /// Narrows the mask for the token after the latest.
    fn narrow(&mut self, mask: Mask) -> Mask {
        match (&mut self.budget, self.tokens.last()) {
            (Some(budget), Some(&token)) => budget.narrow(token, mask),
            _ => mask,
        }
    }

    fn narrow_after_drafts(&mut self, drafts: &[u32], masks: &mut [Mask]) {
        self.draft_budgets.clear();
        let Some(mut budget) = self.budget.clone() else { return };
        for (&token, mask) in drafts.iter().zip(masks) {
            *mask = budget.narrow(token, mask.clone());
            self.draft_budgets.push(budget.clone());
        }
    }
}

impl Session {
    pub async fn new(
        grammars: Arc<Grammars>,
        account: Account,
        specification: Specification,
        answers: usize,
    ) -> Result<Self, Stop> {
        let lease = account.take(super::json_bytes(&specification)).await?;
        let mut json = Vec::with_capacity(lease.bytes());
        serde_json::to_writer(&mut json, &specification).expect("its keys are strings");
        Ok(Self {
            grammars,
            account,
            specification: json,
            has_lenient_tools: specification.has_lenient_tools(),
            lease,
            width: Width::Exact,
            has_fallback: false,
            process: None,
            masks: 0,
            mask_bytes: 0,
            follows_drafts: true,
            answers: vec![Answer::default(); answers],
        })
    }

    /// Compiles the narrowest grammar that keeps within the bounds, and gives its first mask.
    pub async fn compile(&mut self) -> Result<(Mask, Vec<ArgumentTypes>), Stop> {
        let (grammars, mut is_slow, mut losses) = (self.grammars.clone(), false, 0);
        loop {
            // Before the turn, which must not be held during this wait.
            let outcome = match grammars.forker.parent(&self.account).await {
                Ok(_) => self.start(&mut grammars.queues.compile(is_slow).await).await,
                Err(stop @ (Stop::Shortage(_) | Stop::Failure(_))) => return Err(stop),
                Err(stop) => Err(stop),
            };
            match outcome {
                Ok(compiled) => return Ok(compiled),
                Err(Stop::Postponed) => {
                    self.end_process().await;
                    is_slow = true;
                }
                // A wider grammar is no answer to a busy moment.
                Err(crowded @ Stop::Shortage(Shortage::Crowded)) => return Err(crowded),
                Err(stop) => self.recover(stop, &mut losses).await?,
            }
        }
    }

    pub fn set_budget(&mut self, answer: usize, budget: Budget) {
        self.answers[answer].budget = Some(budget);
    }

    /// Takes the tokens of one step, and gives the mask for the token after them.
    pub async fn mask_after(&mut self, answer: usize, tokens: &[u32]) -> Result<Mask, Stop> {
        self.answers[answer].extend(tokens);
        let mut losses = 0;
        loop {
            match self.try_mask(answer).await {
                Ok(mask) => return Ok(self.answers[answer].narrow(mask)),
                Err(stop) => self.recover(stop, &mut losses).await?,
            }
        }
    }

    /// Gives the masks after the first so many draft tokens. The answer may never go their way, so whatever stops
    /// the process here neither fails the request nor widens its grammar.
    pub async fn masks_after_drafts(&mut self, answer: usize, drafts: &[u32], due: Instant) -> Vec<Mask> {
        let Answer { tokens, sent, .. } = &self.answers[answer];
        if !self.follows_drafts || self.process.is_none() || *sent < tokens.len() {
            return Vec::new();
        }
        // The other half is for the mask that has been begun, and for the way back.
        let within = due.saturating_duration_since(Instant::now()) / 2;
        let question = wire::json(&Question::Drafts { answer, tokens: drafts.to_vec(), within });
        let grammars = self.grammars.clone();
        match self.ask(&question, &mut grammars.queues.mask()).await {
            Ok(joined) => {
                let mut masks: Vec<Mask> = joined.chunks(self.mask_bytes).map(Mask::from).collect();
                self.answers[answer].narrow_after_drafts(drafts, &mut masks);
                // Its lexer now has states that the answer may not need, so a bound calls for a new process first.
                self.masks = self.masks.max(SEASONED_MASKS);
                masks
            }
            Err(stop) => {
                self.follows_drafts = matches!(stop, Stop::Died | Stop::Unavailable(_));
                self.end_process().await;
                Vec::new()
            }
        }
    }

    async fn try_mask(&mut self, answer: usize) -> Result<Mask, Stop> {
        let grammars = self.grammars.clone();
        let turn = &mut grammars.queues.mask();
        self.revive(turn).await?;
        let Answer { tokens, sent, .. } = &mut self.answers[answer];
        let tokens = tokens[std::mem::replace(sent, tokens.len())..].to_vec();
        let mask = self.ask(&wire::json(&Question::Advance { answer, tokens }), turn).await?;
        self.masks += 1;
        Ok(mask.into())
    }

    /// Why a call's arguments, or else the answer, do not fit their schema.
    pub async fn violation(
        &mut self,
        function: Option<String>,
        json: String,
    ) -> Result<Option<String>, Stop> {
        let question = Question::Validate { function, json };
        let _copy = self.account.take(2 * super::json_bytes(&question)).await?;
        let (question, grammars, mut losses) = (wire::json(&question), self.grammars.clone(), 0);
        loop {
            let attempt = async {
                let turn = &mut grammars.queues.mask();
                self.revive(turn).await?;
                process::parse(&self.ask(&question, turn).await?)
            };
            match attempt.await {
                Ok(violation) => return Ok(violation),
                Err(stop) => self.replace_process(stop, &mut losses).await?,
            }
        }
    }

    async fn revive(&mut self, turn: &mut Turn<'_>) -> Result<(), Stop> {
        if self.process.is_none() {
            self.start(turn).await?;
        }
        Ok(())
    }

    async fn start(&mut self, turn: &mut Turn<'_>) -> Result<(Mask, Vec<ArgumentTypes>), Stop> {
        let (grammars, bytes) = (self.grammars.clone(), self.specification.len());
        let parent = match grammars.forker.running() {
            Some(parent) => parent,
            None => turn.step_aside(grammars.forker.parent(&self.account)).await?,
        };
        let mut lease = self.account.lease();
        let usual = (USUAL_BYTES + USUAL_BYTES_PER_BYTE * bytes).min(self.account.limit() / 4);
        grow(&mut lease, cost(usual), turn).await?;
        let time_limit = (BASE_TIME + TIME_PER_BYTE * bytes as u32) * SLOWNESS;
        let process =
            self.process.insert(Process::fork(parent, lease, time_limit, self.account.limit()).await?);
        process.ask(&self.specification, turn).await?;

        let length = process.ask(&wire::json(&Question::Write(self.width)), turn).await?;
        grow(&mut self.lease, bytes + PARSED_BYTES_PER_BYTE * length, turn).await?;
        let Written { has_fallback, argument_types } = process::parse(&process.read(length).await?)?;
        self.has_fallback = has_fallback;
        let first_mask = self.ask(&wire::json(&Question::Compile), turn).await?;
        self.mask_bytes = first_mask.len();
        Ok((first_mask.into(), argument_types))
    }

    async fn ask(&mut self, question: &[u8], turn: &mut Turn<'_>) -> Result<Vec<u8>, Stop> {
        let process = self.process.as_mut().expect("it has been started");
        let length = process.ask(question, turn).await?;
        process.read(length).await
    }

    /// Prepares another attempt, with a wider grammar if the same one would stop again.
    async fn recover(&mut self, stop: Stop, losses: &mut u32) -> Result<(), Stop> {
        let Err(stop) = self.replace_process(stop, losses).await else { return Ok(()) };
        self.width = match stop {
            Stop::Flaw(_) | Stop::Unavailable(_) => return Err(stop),
            // Where llguidance gives up by itself, the process has tried the fallback already.
            _ if self.has_fallback && !matches!(stop, Stop::Failure(_)) => Width::Fallback,
            _ if self.has_lenient_tools && self.width < Width::AnyArguments => Width::AnyArguments,
            _ => return Err(stop),
        };
        (self.has_fallback, *losses) = (false, 0);
        warn!("A request goes on under a wider grammar, and the validation checks the rest, since {stop}");
        Ok(())
    }

    /// Ends the process, and gives the stop back unless a new process with the same grammar may get further.
    async fn replace_process(&mut self, stop: Stop, losses: &mut u32) -> Result<(), Stop> {
        let is_seasoned = self.masks >= SEASONED_MASKS;
        self.end_process().await;
        let max_losses = if matches!(stop, Stop::Died) { MAX_DEATHS } else { MAX_LOSSES };
        match stop {
            Stop::Died | Stop::Unavailable(_) if *losses < max_losses => {
                tokio::time::sleep(LOSS_BACKOFF * (*losses).min(3).pow(2)).await;
                *losses += 1;
                Ok(())
            }
            Stop::Shortage(_) | Stop::Failure(_) if is_seasoned => Ok(()),
            stop => Err(stop),
        }
    }

    pub async fn end_process(&mut self) {
        if let Some(process) = &mut self.process {
            process.end().await;
        }
        (self.process, self.masks) = (None, 0);
        self.answers.iter_mut().for_each(|answer| answer.sent = 0);
    }
}
