//! Evidence in English.

use std::fmt::Display;

use itertools::Itertools;
use offcheck_protocol::{
    Clause, Device, Line, Role, Value,
    race::{Access, AccessKind, Stream, Wait},
};

use crate::{
    oracle::evidence::{Fact, Layout, Mismatch, Name, Thrown, Topic, When, Work},
    support::{
        path,
        values::{decode, type_of},
    },
};

/// The subject, what was expected and what was observed. A few clauses put these in their own way.
pub fn words(clause: Clause, mismatch: &Mismatch) -> [String; 3] {
    let Mismatch { subject: topic, expected: wanted, observed: seen } = mismatch;
    let [mut subject, mut expected, mut observed] =
        [subject(topic, wanted), fact(topic, wanted, true), fact(topic, seen, false)];
    match (clause, topic, wanted, seen) {
        // Two NaNs read alike.
        (.., Fact::Values { dtype, bytes: a, .. }, Fact::Values { bytes: b, .. }) if expected == observed => {
            for (text, bytes) in [(&mut expected, a), (&mut observed, b)] {
                *text += &format!(" with bytes {:02x?}", &bytes[..bytes.len().min(dtype.size())]);
            }
        }
        (.., Fact::Refusal(_), Fact::Error(Some(Thrown { r#type, message, refusal }))) => {
            observed = format!("{type} ({}): {message}", or(*refusal, "", "untyped"));
        }
        (Clause::RollbackStale, ..) => (subject, expected) = ("a stale rollback".into(), "a refusal".into()),
        (Clause::RemovalPlain, Topic::Tensor(name), Fact::Rest(_), _) => subject.clone_from(&name.path),
        (Clause::RecoversMemory, ..) => {
            expected += ", as before";
            if let Topic::Memory { device, .. } = topic {
                subject = device.to_string();
            }
        }
        _ => {}
    }
    [subject, expected, observed]
}

fn subject(topic: &Topic, expected: &Fact) -> String {
    let of_values =
        matches!(expected, Fact::Values { .. } | Fact::Type { .. } | Fact::AsTwin | Fact::Shape { .. });
    match topic {
        Topic::Tensor(name) => tensor(name),
        Topic::LoadedCopy(name) => format!("the loaded copy of {}", tensor(name)),
        Topic::CheckedOut => "the checked-out value".into(),
        Topic::Module { path } => path::shown(path).into(),
        Topic::Input { path } => {
            format!("the input of {}", path.as_deref().map_or("a deleted module", path::shown))
        }
        Topic::Output => "the output".into(),
        Topic::Answer => "the answer".into(),
        Topic::Step { operation } => operation.to_string(),
        Topic::Function { given } => format!("a function given {}", given.iter().join(" and ")),
        Topic::Caller => "the tensors of a function's caller".into(),
        Topic::Models => "the number of models".into(),
        Topic::HookedModules => "the hooked modules".into(),
        Topic::UserHook => "a hook of the user's".into(),
        Topic::Map => "the map".into(),
        Topic::MapKey { key } => format!("the key {key}"),
        Topic::MapTarget { path } if *expected != Fact::Present(true) => format!("the target of {path}"),
        Topic::MapLoad { device } => device.to_string(),
        Topic::Checkpoint => "the checkpoint".into(),
        Topic::SavedKey { path } if of_values => format!("the saved {path}"),
        Topic::CheckpointFile { file } => file.clone(),
        Topic::Store if matches!(expected, Fact::AtMost(_)) => "the reopened store".into(),
        Topic::Store => "the store".into(),
        Topic::StoreKey { path, written: true } if of_values => format!("{path}, against the new value"),
        Topic::StoreKey { path, .. } if of_values => format!("{path}, against the old value"),
        Topic::MapTarget { path }
        | Topic::StateKey { path }
        | Topic::SavedKey { path }
        | Topic::StoreKey { path, .. } => path.clone(),
        Topic::SharedMemory => "shared memory with no model left".into(),
        Topic::OffloadFolders => "the offload folders".into(),
        Topic::Memory { device, when } => {
            let place = if *device == Device::Cpu { "the host".into() } else { device.to_string() };
            match when {
                When::Live => format!("live on {place}"),
                When::Peak => format!("the peak on {place}"),
                When::End => format!("live on {place} with no model left"),
            }
        }
        Topic::Worker => "the worker".into(),
        Topic::Work { work: Work::MovedToDevices } => "what the step copied to accelerators".into(),
        Topic::Work { work: Work::MovedToHost } => "what the step copied to the host".into(),
        Topic::Work { work: Work::Read } => "what the step read from disk".into(),
        Topic::Work { work: Work::Allocated } => "what the step allocated in all".into(),
        Topic::Unnamed { device, shape } => format!("a tensor of shape {shape:?} on {device}"),
        Topic::Call { name } => name.clone(),
        Topic::OutputPart { path } if path.is_empty() => "the output".into(),
        Topic::OutputPart { path } => format!("the output's {path}"),
    }
}

/// `wanted` says that it is the expected side.
fn fact(topic: &Topic, fact: &Fact, wanted: bool) -> String {
    match (fact, topic) {
        (Fact::Present(present), _) => presence(topic, *present, wanted).into(),
        (Fact::Unreadable(error), _) => or(error.as_ref(), "", "a meta tensor with no value behind it"),
        (Fact::Slot(None), Topic::StateKey { .. }) => "a meta tensor".into(),
        (Fact::Slot(device), _) => {
            or(*device, if wanted { "loaded on " } else { "a real tensor on " }, "a meta placeholder")
        }
        (Fact::Rest(rest), _) => or(*rest, "", NOWHERE),
        (Fact::Role(Some(Role::NonPersistent)), _) => "a non-persistent buffer".into(),
        (Fact::Role(role), _) => or(*role, "a ", "no such tensor"),
        (Fact::Type { dtype, shape }, _) => type_of(*dtype, shape),
        (Fact::RequiresGrad(flag), _) => format!("requires_grad={flag}"),
        (Fact::Storage(other), Topic::SavedKey { .. }) => {
            or(other.as_ref().map(|other| &other.path), "saved once, with ", "saved again")
        }
        (Fact::Storage(Some(other)), _) if wanted => format!("the storage of {}", other.path),
        (Fact::Storage(other), _) => or(other.as_ref().map(tensor), "that of ", "a storage of its own"),
        (Fact::Values { dtype, from, bytes, more }, _) => {
            let excerpt = Value { dtype: *dtype, shape: Vec::new(), bytes: bytes.clone() };
            let number = |n: f64| {
                if n == 0.0 || (1e-4..1e6).contains(&n.abs()) { format!("{n}") } else { format!("{n:e}") }
            };
            let lead = if *from > 0 { format!("from element {from}: ") } else { String::new() };
            let rest = if *more { ", ..." } else { "" };
            format!("{lead}[{}{rest}]", decode(&excerpt).map(number).join(", "))
        }
        (Fact::Layout(None), _) => "no such tensor".into(),
        (Fact::Layout(Some(Layout { dtype, shape, requires_grad, rest, loaded_on, tied_to })), _) => {
            let trainable = if *requires_grad { "trainable " } else { "" };
            let notes = or(*loaded_on, ", loaded on ", "") + &or(tied_to.as_ref(), ", tied to ", "");
            format!("{trainable}{}, {}{notes}", type_of(*dtype, shape), or(*rest, "", NOWHERE))
        }
        (Fact::Hook(hook), _) => or(hook.as_ref(), "", "no hook or wrapper"),
        (Fact::Paths(paths), _) => format!("{paths:?}"),
        (Fact::Count(count), _) => count.to_string(),
        (Fact::Device(device), Topic::Function { .. }) => format!("all on {device}"),
        (Fact::Device(device), _) => device.to_string(),
        (Fact::Devices(devices), _) => devices.iter().join(" and "),
        (Fact::AnyDevice, _) => "a device of the machine".into(),
        (Fact::Flag(flag), _) => flag.to_string(),
        (Fact::Container(container), _) => or(*container, "a ", "another type"),
        (Fact::Map(map), _) => serde_json::to_string(map).unwrap_or_default(),
        (Fact::Target(target), _) => or(*target, "", "none"),
        (Fact::Together { target, path }, _) => format!("{target}, with {path}"),
        (Fact::AtMost(bytes), _) => format!("at most {bytes} bytes"),
        (Fact::Bytes(bytes), _) => format!("{bytes} bytes"),
        (Fact::Refusal(reasons), _) => format!("a refusal ({})", reasons.iter().join(" or ")),
        (Fact::Error(None), _) => "no error".into(),
        (Fact::Error(Some(Thrown { r#type, message, .. })), _) => format!("{type}: {message}"),
        (Fact::Breakdown(breakdown), _) => breakdown.to_string(),
        (Fact::AsTwin, _) => "the same values as without offloading".into(),
        (Fact::Unlike { by }, _) => {
            or(by.map(|by| format!("{by:.2e}")), "values that differ by up to ", "other values")
        }
        (Fact::Shared(true), _) => "the shared memory that rank 0 has it in".into(),
        (Fact::Shared(false), _) => "a copy of its own".into(),
        (Fact::Written(true), _) => "values that the step has written".into(),
        (Fact::Written(false), _) => "NaN, or nothing new".into(),
        (Fact::NearSource { by }, _) if wanted => format!("the source model's values, to within {by:.2e}"),
        (Fact::NearSource { by }, _) => format!("a median difference of {by:.2e}"),
        (Fact::Unedited, _) => "the values that it was loaded with".into(),
        (Fact::Shape { dtype, shape }, _) => format!("{dtype}{shape:?}"),
        (Fact::Class(class), _) => format!("a {class}"),
        (Fact::Wait(Wait { waiter, awaited, or_record_stream }), _) => {
            let other_way = if *or_record_stream { ", or `record_stream` before the free" } else { "" };
            format!("a wait of {} for {}{other_way}", stream(*waiter), stream(Some(*awaited)))
        }
        (Fact::Race(race), _) => {
            let [first, second] = [&race.first, &race.second]
                .map(|it| format!("{} {} ({})", stream(it.stream), deed(it), place(&it.lines)));
            let freed = match race.second.kind {
                AccessKind::Reuse => {
                    format!(", it is freed{}", or(race.freed_at.first().map(line), " at ", ""))
                }
                _ => String::new(),
            };
            format!("none: {first}{freed}, and then {second}")
        }
    }
}

pub fn stream(stream: Option<Stream>) -> String {
    match stream {
        None => "the host".into(),
        Some(Stream { device, number: 0 }) => format!("the default stream of {device}"),
        Some(Stream { device, number }) => format!("side stream {number} of {device}"),
    }
}

pub fn deed(Access { kind, operator, .. }: &Access) -> String {
    match kind {
        AccessKind::Read => format!("reads it in `{operator}`"),
        AccessKind::Write => format!("writes it in `{operator}`"),
        AccessKind::Reuse => format!("may overwrite it in `{operator}`"),
        AccessKind::Free => "frees it".into(),
    }
}

/// Where an access was made.
pub fn place(lines: &[Line]) -> String {
    or(lines.first().map(line), "", "outside the library")
}

fn line(line: &Line) -> String {
    format!("{}:{}", line.file, line.line)
}

fn presence(topic: &Topic, present: bool, wanted: bool) -> &'static str {
    let (there, gone) = match topic {
        Topic::StateKey { .. } => (if wanted { "a value" } else { "a key" }, "no such key"),
        Topic::SavedKey { .. } if wanted => ("in the checkpoint", "not in the checkpoint"),
        Topic::SavedKey { .. } => ("a key", "missing"),
        Topic::StoreKey { .. } => ("a value in the reopened store", "none"),
        Topic::Store | Topic::Checkpoint => ("it opens", "none"),
        Topic::CheckpointFile { .. } => ("the file as it was written", "changed or gone"),
        Topic::UserHook => ("it still runs", "it is gone"),
        Topic::MapKey { .. } => ("a module or tensor", "no such name"),
        Topic::MapTarget { .. } => ("a key that covers it", "none"),
        Topic::Worker => ("a reply", "none"),
        _ => ("a value", "none"),
    };
    if present { there } else { gone }
}

const NOWHERE: &str = "meta, with no value behind it";

fn tensor(Name { model, path }: &Name) -> String {
    if *model == 0 { path.clone() } else { format!("{path} of model {model}") }
}

/// The item after its `lead`, or else the words for its absence.
fn or(item: Option<impl Display>, lead: &str, absent: &str) -> String {
    item.map_or(absent.into(), |item| format!("{lead}{item}"))
}

#[cfg(test)]
mod tests;
