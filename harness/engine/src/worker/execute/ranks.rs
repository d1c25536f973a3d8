//! Asking all the processes of a case, which is one or several.

use std::{fmt, time::Duration};

use offcheck_protocol::{
    Reply, Request, Snapshot, Status,
    ranks::{Ask, Halted, Told},
    real,
};
use serde::Serialize;

use crate::{oracle::evidence::Breakdown, support::error::Result, worker::Worker};

/// What the worker gets beyond the time of a step, to start its ranks and to say which of them hangs.
const GRACE: Duration = Duration::from_secs(10);

/// The one of several processes that has shown a failure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Rank {
    pub number: usize,
    /// Whether it had yet to come to the step, which the others had begun.
    pub early: bool,
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "on rank {}{}", self.number, if self.early { ", before it began the step" } else { "" })
    }
}

#[derive(Default)]
pub struct Replies {
    /// Each with its rank. If a step was not done on some rank, there is only the first of those.
    pub each: Vec<(usize, Reply)>,
    pub early: Option<Vec<Snapshot>>,
    pub shared: u64,
}

pub fn to_all(processes: usize, request: &Request) -> Ask {
    Ask { requests: vec![request.clone(); processes], ..Ask::default() }
}

pub fn ask(worker: &mut Worker, ask: Ask) -> Result<std::result::Result<Replies, Breakdown>> {
    if let [request] = &ask.requests[..] {
        let alone = |reply| Replies { each: vec![(0, reply)], ..Replies::default() };
        return Ok(worker.ask(request)?.map(alone));
    }
    let limit = worker.limits.step;
    let request = Request::Ranks(Ask { seconds: limit.as_secs_f64(), ..ask });
    let Told { replies, early, halted, shared } =
        match worker.with_step_limit(limit + GRACE, |worker| worker.ask(&request))? {
            Ok(Reply::Ranks(told)) => told,
            Ok(_) => return Err(worker.broken("it owes the reply `ranks`")),
            Err(how) => return Ok(Err(how)),
        };
    let mut each = Vec::from_iter(replies.into_iter().enumerate().filter_map(|(rank, it)| Some((rank, it?))));
    // The others then wait for it in vain, or fail with it. But all fail if one has died.
    let undone = each.iter().position(|(_, reply)| status(reply).is_some_and(|it| *it != Status::Done));
    match (halted, undone) {
        (Some(Halted { died, how }), _) if died || undone.is_none() => {
            return Ok(Err(if died { Breakdown::Crashed(how) } else { Breakdown::Stuck(how) }));
        }
        (_, Some(first)) => each = vec![each.swap_remove(first)],
        _ => {}
    }
    Ok(Ok(Replies { each, early, shared }))
}

fn status(reply: &Reply) -> Option<&Status> {
    match reply {
        Reply::Acted(outcome) => Some(&outcome.status),
        Reply::Real(told) => match &**told {
            real::Told::Seen(seen) => Some(&seen.status),
            _ => None,
        },
        _ => None,
    }
}
