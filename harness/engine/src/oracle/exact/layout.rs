//! Steps that place a model, run it, or ask where it is.

use std::collections::BTreeMap;

use offcheck_protocol::{Action, Answer, DType, Device, DeviceMap, Feature, Layout, Refusal, Target, Tier};

use super::{
    ABSENT_DEVICE, Hooks, Invalid, OpenScope, StepPlan, Valid, World, accelerators_of,
    devices::{budget_features, check_device, device_features},
    ensure,
    features::{largest_whole, map_features, placement_features},
    forward::forward,
    placement::Hooking,
};
use crate::{case::Tags, support::path};

impl World<'_> {
    pub(super) fn dispatch(
        &mut self,
        model: usize,
        given: &Option<DeviceMap>,
        &force: &bool,
        &buffers: &bool,
        preload: &[String],
    ) -> Valid<StepPlan> {
        let how = &Hooking { force, buffers, preload, main: self.main };
        let map = self.choose_map(model, given.as_ref())?;
        let net = &self.nets[model];
        let action = Action::Dispatch {
            map: map.clone(),
            main: how.main_device(&map),
            force,
            layout: self.layout(how),
        };
        let faults = net.map_faults(&map);
        let mut plan = StepPlan::new(action)
            .refused_if([(!faults.is_empty(), Refusal::InvalidMap), (net.any_lost(), Refusal::NoBacking)])
            .with(!matches!(net.hooks, Hooks::None(_)), Feature::Redispatch)
            .with(force, Feature::ForcedHooks)
            .with(net.has(|node| !node.hooks.is_empty()), Feature::HookThenOffload);
        if plan.is_refused() {
            plan.tags.extend(&map_features(net, &map));
        } else {
            plan.tags.extend(&self.place(model, &map, how, given.is_none())?);
        }
        Ok(plan)
    }

    pub(super) fn choose_map(&self, model: usize, given: Option<&DeviceMap>) -> Valid<DeviceMap> {
        match (given, &self.own_map) {
            (Some(map), _) => check_devices(map).map(|()| map.clone()),
            (None, Some((owner, edition, map)))
                if (*owner, *edition) == (model, self.nets[model].edition) =>
            {
                Ok(map.clone())
            }
            _ => Err(Invalid(
                "give a `map`, or let `plan` or `infer-map` make one for the model as it is now".into(),
            )),
        }
    }

    /// Places a model by a map, and returns the features that this brings.
    pub(super) fn place(
        &mut self,
        model: usize,
        map: &DeviceMap,
        how: &Hooking<'_>,
        own_map: bool,
    ) -> Valid<Tags> {
        ensure!(!own_map || how.preload.is_empty(), "`preload` needs a given `map`");
        self.close_transactions(model);
        let net = &mut self.nets[model];
        net.dispatch(map, how, own_map)?;
        let mut tags = Tags::default();
        tags.add_if(!how.preload.is_empty(), Feature::Preload);
        if own_map {
            // Nothing else about the backend's own map is known before it runs.
            tags.add(Feature::PlannedMap);
            tags.add_if(how.buffers, Feature::OffloadedBuffers);
        } else {
            tags.extend(&map_features(net, map));
            tags.extend(&placement_features(net));
        }
        Ok(tags)
    }

    pub(super) fn layout(&self, how: &Hooking<'_>) -> Layout {
        Layout { buffers: how.buffers, preload: how.preload.to_vec(), folder: self.offload_folder() }
    }

    pub(super) fn offload(
        &mut self,
        model: usize,
        module: &str,
        &to: &Tier,
        &device: &Device,
        &buffers: &bool,
        preload: &[String],
    ) -> Valid<StepPlan> {
        let how = &Hooking { force: true, buffers, preload, main: None };
        check_device(device)?;
        let layout = self.layout(how);
        self.close_transactions(model);
        let net = &mut self.nets[model];
        let again = module.is_empty() && !matches!(net.hooks, Hooks::None(_));
        net.offload(module, to, device, how)?;
        let top = &net.nodes[net.module(module)?];
        let mut plan = StepPlan::new(Action::Offload { module: module.to_owned(), to, device, layout })
            .with(again, Feature::Redispatch)
            .with(!preload.is_empty(), Feature::Preload)
            .with(!module.is_empty(), Feature::PartialOffload)
            .with(top.has_tensors() || top.loader.is_some(), Feature::OffloadedTop)
            .with(net.has_only_lists(net.module(module)?), Feature::TopOfLists)
            .with(matches!(net.hooks, Hooks::Partial(home) if home != device), Feature::PartElsewhere)
            .with(net.has(|node| !node.hooks.is_empty()), Feature::HookThenOffload);
        plan.tags.extend(&device_features(device));
        plan.tags.extend(&placement_features(net));
        Ok(plan)
    }

    pub(super) fn remove(&mut self, model: usize) -> Valid<StepPlan> {
        self.close_transactions(model);
        let net = &mut self.nets[model];
        ensure!(!matches!(net.hooks, Hooks::None(_)), "the model has no offloading to remove");
        net.settle(Device::Cpu);
        net.restored = Some(self.clock);
        Ok(StepPlan::new(Action::Remove).refused_if([(net.any_lost(), Refusal::NoBacking)]))
    }

    pub(super) fn convert(&mut self, model: usize) -> Valid<StepPlan> {
        self.close_transactions(model);
        let net = &mut self.nets[model];
        ensure!(net.hooks == Hooks::Whole, "only a dispatched or wholly offloaded model can be converted");
        net.converted = !net.converted;
        Ok(StepPlan::new(Action::Convert))
    }

    pub(super) fn forward(&mut self, model: usize) -> Valid<StepPlan> {
        let net = &self.nets[model];
        let pass = forward(net, &mut self.dice())?;
        net.check_hand_overs(&pass.entered)?;
        let device = match net.hooks {
            Hooks::None(device) | Hooks::Partial(device) => device,
            Hooks::Whole => Device::Cpu,
        };
        let plan = StepPlan::new(Action::Forward { input: pass.input.clone(), device })
            .refused_if([(pass.needs_lost, Refusal::NoBacking)])
            .with(!net.scopes.is_empty(), Feature::ForwardInScope)
            .with(net.converted, Feature::ForwardWhileConverted);
        Ok(StepPlan { pass: Some(pass), ..plan })
    }

    /// Until a backend answers, later steps are checked against a map that offloads everything.
    fn expect_own_map(&mut self, model: usize) {
        self.adopt_map(model, DeviceMap::from([(String::new(), Target::Disk)]));
    }

    pub(super) fn infer_map(&mut self, model: usize) -> Valid<StepPlan> {
        self.expect_own_map(model);
        self.own_map.take_if(|_| self.nets[model].has_torn_module());
        Ok(StepPlan::new(Action::InferMap))
    }

    pub(super) fn plan(
        &mut self,
        model: usize,
        budgets: &BTreeMap<Device, u64>,
        no_split: &[String],
        &dtype: &Option<DType>,
    ) -> Valid<StepPlan> {
        let net = &self.nets[model];
        ensure!(matches!(net.hooks, Hooks::None(_)), "only a plain model can be planned for");
        net.check_has_parameter("", net.root)?;
        net.check_classes(no_split)?;
        dtype.map(super::build::check_compute_dtype).transpose()?;
        ensure!(
            budgets.is_empty() || budgets.contains_key(&Device::Cpu),
            "`budgets` needs an entry for \"cpu\""
        );
        let devices: Vec<_> = budgets.keys().copied().collect();
        devices.iter().copied().try_for_each(check_device)?;
        let tight = budgets.values().next().is_some_and(|first| *first < largest_whole(net, no_split));
        self.expect_own_map(model);
        let action = Action::Plan { budgets: budgets.clone(), no_split: no_split.to_vec(), dtype };
        Ok(StepPlan { tags: budget_features(&devices), ..StepPlan::new(action) }
            .with(budgets.is_empty(), Feature::DefaultBudgets)
            .with(dtype.is_some(), Feature::PlannedCast)
            .with(budgets.len() > 1, Feature::Accelerator)
            .with(tight, Feature::TightBudget)
            .with(!budgets.is_empty() && !budgets.contains_key(&Device::Cuda(0)), Feature::NoFirstAccelerator)
            .with(!no_split.is_empty(), Feature::NoSplit))
    }

    pub(super) fn check_map(&self, model: usize, map: &DeviceMap) -> Valid<StepPlan> {
        check_devices(map)?;
        let mut net = self.nets[model].clone();
        let mut plan = StepPlan::new(Action::CheckMap { map: map.clone() })
            .refused_if([(!net.map_faults(map).is_empty(), Refusal::InvalidMap)]);
        plan.tags.extend(&map_features(&net, map));
        if !plan.is_refused() {
            // It must be a map that could be dispatched, or a backend may well refuse it.
            net.dispatch(map, &Hooking { force: true, buffers: false, preload: &[], main: None }, false)?;
            plan.tags.add_if(placement_features(&net).has(Feature::SplitTie), Feature::SplitTie);
        }
        Ok(plan)
    }

    fn module_with_tensors(&self, model: usize, module: &str) -> Valid<usize> {
        let id = self.nets[model].module(module)?;
        ensure!(
            self.nets[model].nodes[id].has_tensors(),
            "{} has no tensors of its own",
            path::shown(module)
        );
        Ok(id)
    }

    pub(super) fn usable_device(&self, model: usize, module: &str) -> Valid<StepPlan> {
        let node = &self.nets[model].nodes[self.module_with_tensors(model, module)?];
        Ok(StepPlan::new(Action::UsableDevice { module: module.to_owned() })
            .answering(Answer::Device(node.runs_on)))
    }

    pub(super) fn is_offloaded(&self, model: usize, module: &str) -> Valid<StepPlan> {
        let node = &self.nets[model].nodes[self.module_with_tensors(model, module)?];
        let hooked = node.tier().is_some();
        ensure!(
            node.has_offloaded() || !hooked,
            "{} is hooked but has only resident tensors, so either answer is right",
            path::shown(module)
        );
        Ok(StepPlan::new(Action::IsOffloaded { module: module.to_owned() })
            .answering(Answer::Flag(node.has_offloaded())))
    }

    pub(super) fn load_module(&mut self, model: usize, module: &str) -> Valid<StepPlan> {
        let scope = OpenScope::Load(self.module_with_tensors(model, module)?);
        self.open_scope(model, scope, Action::LoadModule { module: module.to_owned() })
    }

    pub(super) fn keep_loaded(&mut self, model: usize) -> Valid<StepPlan> {
        self.open_scope(model, OpenScope::Keep, Action::KeepLoaded)
    }

    fn open_scope(&mut self, model: usize, scope: OpenScope, action: Action) -> Valid<StepPlan> {
        let scopes = &mut self.nets[model].scopes;
        scopes.push(scope);
        Ok(StepPlan::new(action).with(scopes.len() > 1, Feature::NestedScope))
    }

    pub(super) fn exit_scope(&mut self, model: usize, &error: &bool) -> Valid<StepPlan> {
        ensure!(self.nets[model].scopes.pop().is_some(), "no scope is open");
        Ok(StepPlan::new(Action::ExitScope { error }).with(error, Feature::ErrorInScope))
    }
}

fn check_devices(map: &DeviceMap) -> Valid<()> {
    let mut present = accelerators_of(map).into_iter().filter(|device| *device < Device::Cuda(ABSENT_DEVICE));
    present
        .try_for_each(check_device)
        .map_err(|Invalid(rule)| Invalid(format!("{rule}, and {ABSENT_DEVICE} for one that is absent")))
}
