//! One action, as a mutant gets it.

use std::path::{Path, PathBuf};

use offcheck_protocol::{
    Action, Answer, Backend, BackendError, DeviceMap, Fault, Outcome, Refusal, Status, Value,
};
use offcheck_reference::{Error, ErrorKind, Model, Result};
use offcheck_reference_backend::ReferenceBackend;
use tch::Tensor;

use crate::entry::{self, Entry};

/// What a mutant does with an action.
pub type Act = fn(&mut Turn) -> Result<()>;

/// What a mutant remembers during a case.
#[derive(Default)]
pub struct Notes {
    /// The actions that returned, each with its model.
    pub history: Vec<(usize, Action)>,
    /// Tensors that are kept alive.
    pub hoard: Vec<Tensor>,
    /// Old values, by model and name. They are not tensors, so no memory counter sees them.
    pub stale: Vec<(usize, String, Value)>,
    /// A lock that was not released.
    pub locked: bool,
}

/// A mutant may run the action, run another or none, and change the real model before and after.
/// If it does none of the first three, the action runs when it returns. An error that it returns is
/// reported as the library's.
pub struct Turn<'a> {
    pub action: &'a Action,
    /// The number of the model.
    pub number: usize,
    pub notes: &'a mut Notes,
    pub reference: &'a mut ReferenceBackend,
    pub outcome: Outcome,
    /// The other bugs of the backend, which see what this one runs.
    inner: &'a mut [(Act, Notes)],
    fault: Option<Fault>,
    handled: bool,
    broken: Option<BackendError>,
}

/// Takes an action through each bug in turn, and then to the reference.
pub fn play(
    reference: &mut ReferenceBackend,
    bugs: &mut [(Act, Notes)],
    number: usize,
    action: &Action,
    fault: Option<Fault>,
) -> Result<Outcome, BackendError> {
    let [(act, notes), inner @ ..] = bugs else { return reference.act(number, action, fault) };
    let outcome = Outcome::default();
    let turn = Turn { action, number, notes, reference, outcome, inner, fault, handled: false, broken: None };
    let outcome = turn.play(*act)?;
    if outcome.status == Status::Done {
        notes.history.push((number, action.clone()));
    }
    Ok(outcome)
}

impl Turn<'_> {
    fn play(mut self, mutant: Act) -> Result<Outcome, BackendError> {
        if let Err(error) = mutant(&mut self) {
            let message = error.to_string().lines().next().unwrap_or_default().to_owned();
            self.outcome.status =
                Status::Raised { error: "Error".into(), message, origin: None, refusal: None };
        } else if !self.handled {
            self.run();
        }
        self.broken.map_or(Ok(self.outcome), Err)
    }

    /// Runs the action, and says whether it returned.
    pub fn run(&mut self) -> bool {
        self.run_instead(self.action)
    }

    pub fn run_instead(&mut self, action: &Action) -> bool {
        self.handled = true;
        match play(self.reference, self.inner, self.number, action, self.fault.take()) {
            Ok(outcome) => self.outcome = outcome,
            Err(error) => self.broken = Some(error),
        }
        self.broken.is_none() && self.outcome.status == Status::Done
    }

    /// Runs the action with other arguments.
    pub fn run_edited(&mut self, edit: impl FnOnce(&mut Action)) -> Result<()> {
        let mut action = self.action.clone();
        edit(&mut action);
        self.run_instead(&action);
        Ok(())
    }

    /// Reports success, whatever was or was not done.
    pub fn succeed(&mut self) {
        (self.handled, self.outcome.status) = (true, Status::Done);
    }

    /// Runs the action, and says whether it was refused for this reason.
    pub fn refused(&mut self, reason: Refusal) -> bool {
        !self.run()
            && matches!(self.outcome.status, Status::Raised { refusal: Some(why), .. } if why == reason)
    }

    /// Runs the action, and says whether an injected fault made it fail.
    pub fn faulted(&mut self) -> bool {
        !self.run() && matches!(self.outcome.status, Status::Raised { refusal: None, .. })
    }

    /// Runs the action if it is a dispatch or an offload, and says whether the model was placed.
    pub fn placed(&mut self) -> bool {
        self.is_placing() && self.run()
    }

    pub fn is_placing(&self) -> bool {
        matches!(self.action, Action::Dispatch { .. } | Action::Offload { .. })
    }

    /// Runs the action, and gives the map that it answers with.
    pub fn answered_map(&mut self) -> Option<DeviceMap> {
        self.run();
        if let Some(Answer::Map(map)) = &self.outcome.answer { Some(map.clone()) } else { None }
    }

    pub fn answer(&mut self, answer: Answer) {
        self.outcome.answer = Some(answer);
    }

    /// The real model. Only a build or a copy comes before there is one.
    pub fn model(&mut self) -> &mut Model {
        self.reference.model_mut(self.number).expect("the model is built")
    }

    pub fn entries(&mut self, wanted: impl Fn(&Entry) -> bool) -> Vec<Entry> {
        entry::entries(self.model()).into_iter().filter(wanted).collect()
    }

    /// Does something to each of the wanted tensors.
    pub fn each(
        &mut self,
        wanted: impl Fn(&Entry) -> bool,
        change: impl Fn(&Entry, &mut Model) -> Result<()>,
    ) -> Result<()> {
        self.entries(wanted).iter().try_for_each(|entry| change(entry, self.model()))
    }

    /// The name that the action is about, or that its transaction checked out.
    pub fn name(&self) -> Option<String> {
        match self.action {
            Action::Edit { txn, .. } | Action::Commit { txn, .. } | Action::Rollback { txn } => {
                self.past().rev().find_map(|past| match past {
                    Action::Checkout { txn: opened, tensor } if opened == txn => Some(tensor.clone()),
                    _ => None,
                })
            }
            Action::Checkout { tensor, .. }
            | Action::Update { tensor, .. }
            | Action::Replace { tensor, .. }
            | Action::AddTensor { tensor, .. }
            | Action::DeleteTensor { tensor }
            | Action::SetNone { tensor } => Some(tensor.clone()),
            _ => None,
        }
    }

    /// The tensor of that name, if it has a value.
    pub fn subject(&mut self) -> Option<Entry> {
        let name = self.name()?;
        entry::find(self.model(), &name)
    }

    /// What was done to this model so far, oldest first.
    pub fn past(&self) -> impl DoubleEndedIterator<Item = &Action> {
        self.notes.history.iter().filter(|(number, _)| *number == self.number).map(|(_, action)| action)
    }

    /// The actions that opened the scopes which are still open, outermost first.
    pub fn scopes(&self) -> Vec<&Action> {
        let mut open = Vec::new();
        for action in self.past() {
            match action {
                Action::LoadModule { .. } | Action::KeepLoaded => open.push(action),
                Action::ExitScope { .. } => drop(open.pop()),
                _ => {}
            }
        }
        open
    }

    /// The offload folder that a model was last given.
    pub fn folder(&self, model: usize) -> Option<PathBuf> {
        let history = self.notes.history.iter().map(|(number, action)| (*number, action));
        history.chain([(self.number, self.action)]).rev().find_map(|(number, action)| match action {
            Action::Dispatch { layout, .. }
            | Action::Offload { layout, .. }
            | Action::Load { layout, .. } => (number == model).then(|| layout.folder.clone()),
            _ => None,
        })
    }
}

/// An error of the mutant's own making.
pub fn raise(message: &'static str) -> Result<()> {
    Err(ErrorKind::Usage(message).into())
}

/// For `map_err`: an error in a file that the mutant reads or writes.
pub fn in_file(file: &Path) -> impl Fn(std::io::Error) -> Error {
    move |error| ErrorKind::File(file.to_owned(), error).into()
}
