//! docs/reference/steps.md, from the table of operations and the signatures in the Python `Adapter`.

use std::{collections::BTreeMap, fs};

use indexmap::IndexMap;
use offcheck::{
    case::StoredTies,
    protocol::{Device, Operation, Property, Tier, WrapperStyle, with_operations},
};

use crate::{
    in_checkout, notice,
    pages::{sections, yes_if},
};

const ADAPTER: &str = "harness/python/offcheck/adapter.py";

struct Entry {
    operation: Operation,
    method: &'static str,
    group: &'static str,
    doc: &'static [&'static str],
    /// The name, the default and the meaning of each key in a case file.
    keys: Vec<(&'static str, String, &'static str)>,
}

macro_rules! default {
    ($type:ty) => {
        if stringify!($type).starts_with("Option") { "optional" } else { "required" }.to_owned()
    };
    ($type:ty, $default:ident) => {
        format!("`{}`", toml::Value::try_from(<$type>::$default()).unwrap())
    };
}

macro_rules! entries {
    ($(
        $(#[doc = $doc:literal])+ $name:ident $method:ident [$group:ident $($rest:tt)*]
        $(step { $($key:ident: $type:ty $(= $default:ident)? => $about:literal,)* })? $(action $action:tt)?
    )*) => {
        [$(Entry {
            operation: Operation::$name,
            method: stringify!($method),
            group: stringify!($group),
            doc: &[$($doc),+],
            keys: vec![$($((stringify!($key), default!($type $(, $default)?), $about)),*)?],
        }),*]
    };
}

pub fn page() -> String {
    let entries = with_operations!(entries);
    let mut methods = adapter_methods();
    let steps = sections("", entries.iter().map(|entry| (entry.group.to_owned(), step(entry, &mut methods))));
    let index = entries.iter().fold(IndexMap::<_, Vec<_>>::new(), |mut groups, entry| {
        groups.entry(entry.group).or_default().push(format!("[`{0}`](#{0})", entry.operation));
        groups
    });
    let index: String =
        index.iter().map(|(group, links)| format!("| {group} | {} |\n", links.join(", "))).collect();
    let helpers: String = methods.iter().map(|(name, (_, doc))| format!("| `{name}` | {doc} |\n")).collect();
    let states: String = entries.iter().filter_map(|entry| states(entry.operation)).collect();
    let notice = notice(&format!("harness/protocol/src/operations.rs and {ADAPTER}"));
    format!(
        r#"<!-- {notice} -->
# Steps

A step of a [case](cases.md) does one operation to a model. Its `op` names the operation, and its other keys are listed
below: `{{ op = "offload", to = "disk" }}`. Modules and tensors are named by dotted path, and `""` is the root.
Every step also takes [a few common keys](cases.md#steps). [Terms](../start.md#terms) defines the words.

An [adapter](../adapters.md) offers an operation by defining its method, and its cases use no others. A
[worker](protocol.md) gets each step as an action, whose fields are in [request.json](../schemas/request.json).

| Group | Operations |
|---|---|
{index}{steps}
## Steps in special states

While a model is in one of these states, a case may take only the steps that are marked for it.

| Operation | In a scope | After `protect` | After `lose` | After `convert` |
|---|---|---|---|---|
{states}
## Adapter methods that are not operations

Any adapter that offloads needs `stored`.

| Method | What it does |
|---|---|
{helpers}"#
    )
}

/// Takes the step's method out of `methods`.
fn step(entry: &Entry, methods: &mut IndexMap<String, (String, String)>) -> String {
    let Entry { operation, method, .. } = *entry;
    let doc: Vec<_> = entry.doc.iter().map(|line| line.trim()).collect();
    let mut text = format!("\n### {operation}\n\n{}\n\n", doc.join("\n"));
    if !entry.keys.is_empty() {
        text += "| Key | Default | Meaning |\n|---|---|---|\n";
        text.extend(
            entry.keys.iter().map(|(key, default, about)| format!("| `{key}` | {default} | {about} |\n")),
        );
        text += "\n";
    }
    text += &match (methods.shift_remove(method), operation.is(Property::NoMethod)) {
        (Some((signature, _)), false) => format!("- Adapter method: `{method}({signature}`\n"),
        (None, true) => "- offcheck does this itself, so an adapter has no method for it.\n".to_owned(),
        _ => panic!(
            "`{operation}` needs either the method `{method}` in {ADAPTER}, or `NoMethod` in its entry"
        ),
    };
    text.extend(operation.properties().iter().filter_map(|property| match property {
        Property::Brings(other) => Some(format!("- An adapter that offers it also gets `{other}` steps.\n")),
        Property::Requires(other) => {
            Some(format!("- An adapter that offers it must also offer `{other}`.\n"))
        }
        Property::NoFault => Some("- It cannot have a `fault`.\n".to_owned()),
        _ => None,
    }));
    text
}

fn states(operation: Operation) -> Option<String> {
    use Property::*;
    let marks = [InScope, WhileReadOnly, WhileLost, WhileConverted].map(|state| operation.is(state));
    marks.contains(&true).then(|| format!("| `{operation}` | {} |\n", marks.map(yes_if).join(" | ")))
}

/// Each public method's signature from after `self`, and the first line of its docstring.
fn adapter_methods() -> IndexMap<String, (String, String)> {
    let source = fs::read_to_string(in_checkout(ADAPTER)).unwrap();
    let method = |text: &str| {
        let (head, body) = text.split_once(":\n        \"\"\"")?;
        let (name, signature) = head.split_once('(')?;
        let signature = Vec::from_iter(signature.split_whitespace()).join(" ");
        let signature = signature.trim_start_matches("self").trim_start_matches(", ");
        let doc = body.lines().next()?.trim_end_matches('"');
        Some((name.to_owned(), (signature.replace(", )", ")").replace(" )", ")"), doc.to_owned())))
    };
    source.split("\n    def ").skip(1).filter(|text| !text.starts_with('_')).filter_map(method).collect()
}
