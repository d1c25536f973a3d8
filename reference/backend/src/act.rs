//! Each action of the protocol as a call of the library.

use offcheck_protocol::{self as wire, Action, Answer, BackendError, WrapperStyle};
use offcheck_reference::{Error, Model, Order, Scheme, Scope, Tier};
use tch::Tensor;

use crate::{
    Checkout, ReferenceBackend, convert, modules,
    program::{self, Spec},
};

/// Why an action did not return.
pub enum Failure {
    /// The library refused or failed, which is for the judge to weigh.
    Library(Error),
    /// The request made no sense, which ends the run.
    Backend(BackendError),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Library(error)
    }
}

fn broken(reason: impl Into<BackendError>) -> Failure {
    Failure::Backend(reason.into())
}

fn unbuilt(number: usize) -> Failure {
    broken(format!("model {number} was never built"))
}

impl ReferenceBackend {
    /// `input` is the input of a forward, already on its device.
    pub(crate) fn perform(
        &mut self,
        number: usize,
        action: &Action,
        input: Option<Tensor>,
    ) -> Result<Option<Answer>, Failure> {
        let new = match action {
            Action::Build { tree, device } => {
                Model::new(modules::build(tree, &self.recorder).map_err(broken)?, convert::device(*device))?
            }
            Action::Copy { from } => self.model(*from).ok_or_else(|| unbuilt(*from))?.deep_copy()?,
            _ => {
                let model = self.models.get(&number).ok_or_else(|| unbuilt(number))?;
                return match ask(model, action, input)? {
                    None => self.transact(number, action),
                    answer => Ok(answer),
                };
            }
        };
        self.checkouts.retain(|_, checkout| checkout.model != number);
        self.models.insert(number, new);
        Ok(None)
    }

    /// The actions that need more than the model: its transactions, or the recorder.
    fn transact(&mut self, number: usize, action: &Action) -> Result<Option<Answer>, Failure> {
        let model = self.models.get_mut(&number).ok_or_else(|| unbuilt(number))?;
        let unopened = |txn| broken(format!("transaction {txn} is not open"));
        match action {
            Action::Checkout { txn, tensor } => {
                let (transaction, tensor) = model.checkout(tensor)?;
                let answer = Answer::Value(convert::value(&tensor)?);
                self.checkouts.insert(*txn, Checkout { model: number, transaction, tensor });
                return Ok(Some(answer));
            }
            Action::Edit { txn, value } => {
                let checkout = self.checkouts.get_mut(txn).ok_or_else(|| unopened(txn))?;
                checkout.tensor.f_copy_(&convert::tensor(value)?).map_err(broken)?;
            }
            Action::Commit { txn, value } => {
                let checkout = self.checkouts.get_mut(txn).ok_or_else(|| unopened(txn))?;
                let result = value.as_ref().map(convert::tensor).transpose()?;
                model.commit(&mut checkout.transaction, result.as_ref().unwrap_or(&checkout.tensor))?;
            }
            Action::Rollback { txn } => {
                model.rollback(&mut self.checkouts.get_mut(txn).ok_or_else(|| unopened(txn))?.transaction)?;
            }
            Action::AddModule { module, tree } => {
                model.add_module(module, modules::build(tree, &self.recorder).map_err(broken)?)?;
            }
            Action::AddHook { module, hook, shift, before } => {
                let order = if *before { Order::First } else { Order::Last };
                model.add_hook(
                    module,
                    &hook.to_string(),
                    order,
                    program::hook(*hook, *shift, self.recorder.clone()),
                )?;
            }
            _ => change(model, action)?,
        }
        Ok(None)
    }
}

/// The answer, if the action is a question.
fn ask(model: &Model, action: &Action, input: Option<Tensor>) -> Result<Option<Answer>, Error> {
    Ok(Some(match (action, input) {
        (Action::Forward { .. }, Some(input)) => {
            let output = model.forward(program::arguments(model.module("")?, input))?;
            Answer::Output {
                value: convert::value(output.tensor()?)?,
                container: program::container(&output),
            }
        }
        (Action::InferMap, _) => Answer::Map(convert::wire_map(model.infer_map())?),
        (Action::Plan { budgets, no_split, dtype }, _) => {
            let budgets: Vec<_> =
                budgets.iter().map(|(device, bytes)| (convert::device(*device), *bytes)).collect();
            Answer::Map(convert::wire_map(model.plan(&budgets, no_split, dtype.map(convert::kind))?)?)
        }
        (Action::UsableDevice { module }, _) => {
            Answer::Device(convert::wire_device(model.module(module)?.usable_device())?)
        }
        (Action::IsOffloaded { module }, _) => Answer::Flag(model.module(module)?.is_offloaded()),
        (Action::ReadState, _) => {
            let entry = |(name, tensor)| Ok((name, Some(convert::value(&tensor)?)));
            Answer::State(model.state()?.into_iter().map(entry).collect::<Result<_, Error>>()?)
        }
        _ => return Ok(None),
    }))
}

fn change(model: &mut Model, action: &Action) -> Result<(), Failure> {
    Ok(match action {
        Action::Dispatch { map, main, force, layout } => {
            model.dispatch(&convert::dispatch(map, *main, *force, layout))
        }
        Action::Offload { module, to, device, layout } => {
            let tier = if *to == wire::Tier::Disk { Tier::Disk } else { Tier::Memory };
            model.offload(module, tier, convert::device(*device), &convert::layout(layout))
        }
        Action::Remove => model.remove_offload(),
        Action::Convert => {
            model.convert(if model.scheme() == Scheme::OnRead {
                Scheme::BeforeForward
            } else {
                Scheme::OnRead
            });
            Ok(())
        }
        Action::CheckMap { map } => model.check_map(&convert::map(map)),
        Action::Validate => model.validate(),
        Action::Protect => {
            model.protect();
            Ok(())
        }
        Action::Lose { tensor } => model.discard(tensor),
        Action::Update { tensor, value } => model.update(tensor, &convert::tensor(value)?),
        Action::Replace { tensor, new } => model.replace_tensor(tensor, convert::weight(new)?),
        Action::AddTensor { tensor, role, folded, new } => {
            model.add_tensor(tensor, convert::role(*role), convert::weight(new)?)?;
            set_folded(model, tensor, *folded)
        }
        Action::DeleteTensor { tensor } => model.delete_tensor(tensor),
        Action::SetNone { tensor } => model.set_none(tensor),
        Action::DeleteModule { module } => model.delete_module(module),
        Action::LoadModule { module } => model.open_scope(Scope::Load(module)),
        Action::KeepLoaded => model.open_scope(Scope::KeepLoaded),
        // A scope closes in the same way whether or not its caller failed.
        Action::ExitScope { .. } => model.close_scope(),
        Action::RemoveHook { module, hook } => model.remove_hook(module, &hook.to_string()),
        Action::Load { checkpoint, map, main, dtype, layout } => {
            model.load(checkpoint, dtype.map(convert::kind), &convert::dispatch(map, *main, false, layout))
        }
        Action::Save { folder, shard_bytes } => model.save(folder, *shard_bytes),
        Action::Wrap { module, style, .. } => match style {
            WrapperStyle::DataParallel => model.wrap(module, "DataParallel", "module"),
            WrapperStyle::Compiled => model.wrap(module, "OptimizedModule", "_orig_mod"),
        },
        Action::Unwrap => model.unwrap_all(),
        _ => return Err(broken(format!("the reference does not know the action {action:?}"))),
    }?)
}

fn set_folded(model: &mut Model, tensor: &str, folded: bool) -> Result<(), Error> {
    let (module, name) = tensor.rsplit_once('.').unwrap_or(("", tensor));
    let Some(mut spec) = model.module(module)?.config::<Spec>().cloned() else { return Ok(()) };
    if folded {
        spec.folded.insert(name.to_owned());
    } else {
        spec.folded.remove(name);
    }
    model.set_config(module, spec)
}
