//! One agent's turns, messages and cost. A turn is one run of its program. It takes another for each message
//! that the agent could not hear while at work, after a rate limit, and for each further share of a budget.

use std::time::{Duration, SystemTime};

use sandfan_core::text::shorten;
use serde::{Deserialize, Serialize};

use crate::agent::Agent;
use crate::event::Failure;
use crate::request::Limits;

/// The first wait for a rate limit that names no end.
const FIRST_BACKOFF: Duration = Duration::from_secs(5);
const MAX_BACKOFF: Duration = Duration::from_secs(5 * 60);
/// A subscription's longest limit is a week.
const MAX_WAIT: Duration = Duration::from_secs(8 * 24 * 3600);
/// How many times in a row it may be limited before it has done anything.
const MAX_WAITS: u32 = 30;
/// How many characters of each earlier message go into a recap.
const MAX_RECALLED: usize = 16 * 1024;

/// An agent's conversation between two turns. It does no I/O, and can be stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Conversation {
    /// How many turns there have been.
    pub turn: u32,
    /// How many of the user's later messages the agent has had, once it has had the next turn's.
    pub given: usize,
    /// The most that the next turn may cost.
    pub allowed: Option<f64>,
    /// What to say next.
    message: String,
    /// Whether the agent had begun on that message when it was stopped.
    pub is_interrupted: bool,
    /// What was said before, for an agent that has lost the conversation.
    pub recap: String,
    /// The agent's own name for the conversation.
    pub session: Option<String>,
    /// The sum of the costs that turns have reported.
    pub cost: Option<f64>,
    /// Whether a turn has not reported its cost.
    pub has_unknown_cost: bool,
    /// What counts against budgets. A turn of unknown cost has used all that it was allowed.
    pub charged: f64,
    /// How long its turns have taken.
    pub worked: Duration,
    tool_calls: u32,
    waits: u32,
}

/// How one turn went.
#[derive(Clone, Debug, Default)]
pub struct Turn {
    /// How long it took.
    pub time: Duration,
    /// How many tools the agent called.
    pub tool_calls: u32,
    /// What the agent says it cost.
    pub cost: Option<f64>,
    /// The session that the agent named.
    pub session: Option<String>,
    /// The kind of its failure, if that is known.
    pub failure: Option<Failure>,
    /// The messages that it took while it ran.
    pub heard: Vec<String>,
}

/// What follows a [`Turn`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// The agent is done with its message, whether it succeeded or not.
    Done,
    /// It goes on with the same message, after this pause.
    Again(Duration),
}

impl Turn {
    /// Its cost, if that is known. A request that was refused costs nothing.
    pub fn known_cost(&self, agent: &Agent) -> Option<f64> {
        let was_refused = self.failure.is_some() && self.tool_calls == 0 && agent.reports_cost();
        if was_refused { self.cost.or(Some(0.0)) } else { self.cost }
    }
}

impl Conversation {
    /// A conversation that opens with `message`.
    pub fn new(message: String) -> Self {
        Self { message, ..Self::default() }
    }

    /// A conversation in which the agent has had `prompt` and `messages`, and has given `answer`.
    pub fn follow_up(prompt: &str, messages: &[String], answer: Option<&str>, next: String) -> Self {
        let mut conversation = Self { recap: format!("Your task was:\n{prompt}\n\n"), ..Self::default() };
        for message in messages {
            conversation.recall("You were told:\n", message);
        }
        conversation.go_on(answer, next);
        conversation
    }

    /// What the agent is told in the next turn.
    pub fn prompt(&self) -> String {
        let note = "\n\n(You had begun on this when you were interrupted. Carry on from where you were.)";
        format!("{}{}", self.message, if self.is_interrupted { note } else { "" })
    }

    /// The limits of the next turn: what is left of the turns in `limits`, and the cost that is allowed.
    pub fn limits(&self, mut limits: Limits) -> Limits {
        limits.max_turns = limits.max_turns.map(|turns| turns.saturating_sub(self.tool_calls).max(1));
        limits.max_cost = self.allowed;
        limits
    }

    /// Takes in a turn that has ended at the time `now`.
    pub fn end_turn(&mut self, agent: &Agent, turn: Turn, now: SystemTime) -> Next {
        let cost = turn.known_cost(agent);
        self.turn += 1;
        self.worked += turn.time;
        self.tool_calls += turn.tool_calls;
        self.cost = cost.map(|cost| cost + self.cost.unwrap_or(0.0));
        self.has_unknown_cost |= cost.is_none();
        self.charged += cost.or(self.allowed).unwrap_or(0.0);
        for message in &turn.heard {
            self.message += &format!("\n\n{message}");
        }
        let has_begun = turn.tool_calls > 0 || !matches!(turn.failure, Some(Failure::RateLimited { .. }));
        if has_begun {
            self.session = turn.session.or(self.session.take());
            self.is_interrupted = true;
            self.waits = 0;
        }
        match turn.failure {
            Some(Failure::RateLimited { seconds, until }) if self.waits < MAX_WAITS => {
                Next::Again(self.wait_for_rate_limit(seconds, until, now))
            }
            // It has spent one share of a budget, and there may be another.
            Some(Failure::OverBudget) if self.allowed.is_some() && cost > Some(0.0) => Next::Again(Duration::ZERO),
            _ => Next::Done,
        }
    }

    fn wait_for_rate_limit(&mut self, seconds: Option<u64>, until: Option<u64>, now: SystemTime) -> Duration {
        let backoff = FIRST_BACKOFF.saturating_mul(1 << self.waits.min(10)).min(MAX_BACKOFF);
        self.waits += 1;
        let now = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
        match until.and_then(|until| until.checked_sub(now)).max(seconds) {
            None | Some(0) => backoff,
            Some(seconds) => Duration::from_secs(seconds).min(MAX_WAIT),
        }
    }

    /// Takes in the agent's answer to the present message, and makes `next` the message of the next turn.
    pub fn reply(&mut self, answer: Option<&str>, next: String) {
        if self.recap.is_empty() {
            self.recap += "Your task was:\n";
        }
        self.recap += &format!("{}\n\n", self.message);
        self.go_on(answer, next);
    }

    fn go_on(&mut self, answer: Option<&str>, next: String) {
        self.recall("You answered:\n", answer.unwrap_or("(nothing)"));
        self.recap += "Your work so far is in the work tree. The next message was:\n";
        self.message = next;
        self.is_interrupted = false;
        self.tool_calls = 0;
    }

    fn recall(&mut self, label: &str, text: &str) {
        self.recap += &format!("{label}{}\n\n", shorten(text, MAX_RECALLED));
    }

    /// A copy with each of its texts changed, as to take secrets out.
    pub fn map_texts(&self, change: impl Fn(&str) -> String) -> Self {
        Self { message: change(&self.message), recap: change(&self.recap), ..self.clone() }
    }
}
