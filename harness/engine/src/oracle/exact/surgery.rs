//! Steps that write values: transactions, updates, and the accidents that they must refuse.

use offcheck_protocol::{Action, Answer, DType, Feature, Refusal, Role, Value};

use super::{CellId, Invalid, NodeId, StepPlan, Valid, World, ensure, grow::check_shape, net::Cell};
use crate::support::values;

#[derive(Clone, Debug)]
pub struct Txn {
    model: usize,
    /// What the case calls it.
    key: (String, usize),
    slot: (NodeId, usize),
    cell: CellId,
    /// The tensor's count of writes when this transaction last touched it.
    writes: usize,
    /// The checked-out value, which the caller may edit.
    held: Value,
    stage: Stage,
}

#[derive(Clone, Debug, PartialEq)]
enum Stage {
    Open,
    Committed {
        overwritten: Value,
    },
    RolledBack,
    /// The model was placed anew or renamed, which leaves a transaction undefined.
    Closed,
}

impl World<'_> {
    pub(super) fn close_transactions(&mut self, model: usize) {
        self.txns.iter_mut().filter(|txn| txn.model == model).for_each(|txn| txn.stage = Stage::Closed);
    }

    /// The most that the transactions so far may hold: a checked-out value, a result and an undo each.
    pub fn transaction_bytes(&self) -> u64 {
        self.txns.iter().map(|txn| 3 * txn.held.bytes.len() as u64).sum()
    }

    /// The keys of a model's usable transactions, each with whether it has yet to commit.
    pub fn transactions(&self, model: usize) -> impl Iterator<Item = (&(String, usize), bool)> {
        let usable = self.txns.iter().filter(move |txn| txn.model == model && txn.stage != Stage::Closed);
        usable.map(|txn| (&txn.key, txn.stage == Stage::Open))
    }

    fn find_transaction(&self, model: usize, tensor: &str, number: usize) -> Valid<usize> {
        let is_it = |txn: &Txn| txn.model == model && txn.key.0 == tensor && txn.key.1 == number;
        let found = self.txns.iter().rposition(is_it);
        let index = found.ok_or_else(|| Invalid(format!("`{tensor}` is not checked out")))?;
        ensure!(
            self.txns[index].stage != Stage::Closed,
            "the model was placed anew or renamed since `{tensor}` was checked out"
        );
        Ok(index)
    }

    fn was_replaced(&self, txn: &Txn) -> bool {
        self.nets[txn.model].nodes[txn.slot.0].slots[txn.slot.1].cell != Some(txn.cell)
    }

    fn is_read_only(&self, model: usize, cell: CellId) -> bool {
        self.nets[model].read_only
            && self.nets[model].slots_of(cell).iter().any(|slot| slot.rest.is_offloaded())
    }

    /// Contents like those of `cell` that differ from them, wherever its size allows.
    pub(super) fn fresh(&self, cell: &Cell, label: &str) -> Value {
        let (mut dice, Value { dtype, shape, .. }) = (self.dice().with(label), &cell.value);
        let make = if cell.cargo { values::cargo } else { values::integers };
        let mut candidates = std::iter::repeat_with(|| make(*dtype, shape, &mut dice));
        candidates
            .find(|value| value.bytes.is_empty() || *value != cell.value)
            .expect("the iterator is endless")
    }

    /// Writes a value, and marks the plan as a write.
    fn write(&mut self, model: usize, cell: CellId, value: Value, plan: StepPlan) -> StepPlan {
        let net = &mut self.nets[model];
        net.cells[cell].value = value;
        net.cells[cell].writes += 1;
        StepPlan { written: Some(cell), ..plan }
            .with(net.slots_of(cell).len() > 1, Feature::TiedWrite)
            .with(!net.scopes.is_empty(), Feature::WriteInScope)
    }

    pub(super) fn checkout(&mut self, model: usize, tensor: &str, &number: &usize) -> Valid<StepPlan> {
        let net = &self.nets[model];
        let (node, slot, cell) = net.tensor(tensor)?;
        ensure!(
            net.nodes[node].slots[slot].role == Role::Parameter,
            "`{tensor}` is a buffer, and transactions are for parameters"
        );
        let Cell { value, writes, lost, .. } = net.cells[cell].clone();
        let plan = StepPlan::new(Action::Checkout { txn: self.txns.len(), tensor: tensor.to_owned() })
            .answering(Answer::Value(value.clone()))
            .refused_if([
                (is_packed(&net.cells[cell]), Refusal::Packed),
                (self.is_read_only(model, cell), Refusal::ReadOnly),
                (lost, Refusal::NoBacking),
            ]);
        let key = (tensor.to_owned(), number);
        self.txns.push(Txn { model, key, slot: (node, slot), cell, writes, held: value, stage: Stage::Open });
        // What the commit must refuse, the check-out may.
        Ok(if lost { plan } else { plan.leniently() })
    }

    pub(super) fn edit(&mut self, model: usize, tensor: &str, &number: &usize) -> Valid<StepPlan> {
        let txn = self.find_transaction(model, tensor, number)?;
        let value = self.fresh(&self.nets[model].cells[self.txns[txn].cell], tensor);
        self.txns[txn].held = value.clone();
        Ok(StepPlan::new(Action::Edit { txn, value }))
    }

    pub(super) fn commit(
        &mut self,
        model: usize,
        tensor: &str,
        &number: &usize,
        &edited: &bool,
        &dtype: &Option<DType>,
        shape: &Option<Vec<usize>>,
    ) -> Valid<StepPlan> {
        let shape = shape.as_deref();
        let index = self.find_transaction(model, tensor, number)?;
        let txn = &self.txns[index];
        ensure!(txn.stage == Stage::Open, "a transaction commits once: check `{tensor}` out again");
        ensure!(
            !edited || (dtype.is_none() && shape.is_none()),
            "the `edited` value has the dtype and shape of the parameter"
        );
        check_shape(shape.unwrap_or_default())?;
        let (id, cell) = (txn.cell, &self.nets[model].cells[txn.cell]);
        let old = cell.value.clone();
        let result = match (dtype, shape) {
            _ if edited => txn.held.clone(),
            (None, None) => self.fresh(cell, tensor),
            _ => values::integers(dtype.unwrap_or(old.dtype), shape.unwrap_or(&old.shape), &mut self.dice()),
        };
        let plan = StepPlan::new(Action::Commit { txn: index, value: (!edited).then(|| result.clone()) })
            .refused_if([
                (result.shape != old.shape, Refusal::WrongShape),
                (!result.dtype.is_float(), Refusal::NotFloat),
                (is_packed(cell), Refusal::Packed),
                (self.was_replaced(txn), Refusal::Replaced),
                (self.is_read_only(model, id), Refusal::ReadOnly),
                (cell.lost, Refusal::NoBacking),
            ]);
        let plan = self.write(model, id, values::cast(&result, old.dtype), plan);
        let txn = &mut self.txns[index];
        (txn.writes, txn.stage) = (self.nets[model].cells[id].writes, Stage::Committed { overwritten: old });
        Ok(plan)
    }

    pub(super) fn rollback(&mut self, model: usize, tensor: &str, &number: &usize) -> Valid<StepPlan> {
        let index = self.find_transaction(model, tensor, number)?;
        let txn = &self.txns[index];
        let (id, cell) = (txn.cell, &self.nets[model].cells[txn.cell]);
        ensure!(!cell.lost, "a rollback is not defined while the value is lost");
        let plan = StepPlan::new(Action::Rollback { txn: index }).refused_if([
            (cell.writes != txn.writes, Refusal::Superseded),
            (self.was_replaced(txn), Refusal::Replaced),
            (self.is_read_only(model, id), Refusal::ReadOnly),
        ]);
        let Stage::Committed { overwritten } = txn.stage.clone() else {
            // With nothing to undo, refusing and doing nothing come to the same.
            return Ok(plan.leniently());
        };
        let plan = self.write(model, id, overwritten, plan);
        let txn = &mut self.txns[index];
        (txn.writes, txn.stage) = (self.nets[model].cells[id].writes, Stage::RolledBack);
        Ok(plan)
    }

    pub(super) fn update(&mut self, model: usize, tensor: &str) -> Valid<StepPlan> {
        let (_, _, id) = self.nets[model].tensor(tensor)?;
        let cell = &self.nets[model].cells[id];
        ensure!(!cell.lost && !cell.packed, "an update is not defined for a tensor that is lost or packed");
        let value = self.fresh(cell, tensor);
        let plan = StepPlan::new(Action::Update { tensor: tensor.to_owned(), value: value.clone() })
            .refused_if([(self.is_read_only(model, id), Refusal::ReadOnly)]);
        Ok(self.write(model, id, value, plan))
    }

    pub(super) fn validate(&self, model: usize) -> Valid<StepPlan> {
        let net = &self.nets[model];
        let offloaded =
            net.slots().any(|(_, slot, _)| slot.role == Role::Parameter && slot.rest.is_offloaded());
        Ok(StepPlan::new(Action::Validate).refused_if([
            (net.any_lost(), Refusal::NoBacking),
            (net.read_only && offloaded, Refusal::ReadOnly),
        ]))
    }

    pub(super) fn protect(&mut self, model: usize) -> Valid<StepPlan> {
        let net = &mut self.nets[model];
        ensure!(
            net.slots().any(|(_, slot, _)| slot.rest.is_offloaded()),
            "nothing is offloaded, so there is no store to protect"
        );
        net.read_only = true;
        Ok(StepPlan::new(Action::Protect))
    }

    pub(super) fn lose(&mut self, model: usize, tensor: &str) -> Valid<StepPlan> {
        let net = &mut self.nets[model];
        let (_, _, cell) = net.tensor(tensor)?;
        let alone = matches!(net.slots_of(cell)[..], [slot] if slot.role == Role::Parameter && slot.rest.is_offloaded());
        ensure!(alone, "only an offloaded, untied parameter can be lost");
        net.cells[cell].lost = true;
        Ok(StepPlan::new(Action::Lose { tensor: tensor.to_owned() }))
    }
}

fn is_packed(cell: &Cell) -> bool {
    cell.packed || !cell.value.dtype.is_float()
}
