//! docs/reference/broken.md, from the known failures.

use std::{collections::BTreeSet, fs};

use itertools::Itertools;
use toml::{Table, Value};

use crate::{in_checkout, notice, pages::sections};

fn read(path: &str) -> Table {
    fs::read_to_string(in_checkout(path)).unwrap().parse().unwrap()
}

fn list<'a>(entry: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    entry.get(key).and_then(Value::as_array).into_iter().flatten()
}

fn text<'a>(entry: &'a Value, key: &str) -> &'a str {
    entry.get(key).and_then(Value::as_str).unwrap_or_default()
}

/// With the number of its architectures.
fn row(entry: &Value) -> (usize, String) {
    let forms = [entry].into_iter().chain(list(entry, "also"));
    let witnesses =
        forms.map(|form| Value::Table(read(&format!("known/{}", text(form, "witness"))))).collect_vec();
    let shown = witnesses.iter().filter_map(|it| it.get("real")?.get("model")?.get("source")?.as_str());
    let models = list(entry, "models").filter_map(Value::as_str).chain(shown);
    let models = BTreeSet::from_iter(models.filter_map(|it| it.strip_prefix("type:")));
    let link = witnesses.iter().find_map(|it| it.get("about")?.get("link")?.as_str());
    let link = link.map_or(String::new(), |link| format!(" ([upstream]({link}))"));
    let cell = |key| text(entry, key).replace('|', "\\|");
    let (id, versions, reason, cure) = (cell("id"), cell("versions"), cell("reason"), cell("cure"));
    (
        models.len(),
        format!("| `{id}` | `{versions}` | {reason}{link} | {cure} | {} |\n", models.iter().join(", ")),
    )
}

pub fn page() -> String {
    let files = fs::read_dir(in_checkout("known")).unwrap().map(|entry| entry.unwrap().file_name());
    let libraries = files.filter_map(|name| Some(name.to_str()?.strip_suffix(".toml")?.to_owned())).sorted();
    let rows = libraries.flat_map(|library| {
        let file = Value::Table(read(&format!("known/{library}.toml")));
        let rows = list(&file, "known").map(row).sorted_by_key(|(models, _)| std::cmp::Reverse(*models));
        rows.map(|(_, row)| (library.clone(), row)).collect_vec()
    });
    format!(
        r#"<!-- {} -->
# What is broken today

These are the [known failures](known-failures.md) that come with offcheck, all seen on the CPU or on simulated devices. Search this
page for your model's type. Within a library, the bugs that hit the most architectures come first. A bug that names none needs
something that any model may have, such as a tie. An architecture that is not listed may only not have been tried.

Each cure was seen to work on one shrunk model that has the bug. [Cures](../models.md#cures) has the lines for each kind, and
`offcheck run LIBRARY --model type:NAME` prints those for your architecture.
{}"#,
        notice("known/"),
        sections(
            "\n| Bug | Releases | What goes wrong | Cure | Architectures |\n|---|---|---|---|---|\n",
            rows
        )
    )
}
