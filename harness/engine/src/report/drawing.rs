//! A tree as rows, with its ties, hooks and placement.

use std::collections::HashMap;

use itertools::Itertools;
use offcheck_protocol::{Kind, Role};
use serde::{Deserialize, Serialize};

use super::phrases::columns;
use crate::{
    oracle::exact::{CellId, Net, NodeId},
    support::{path, values::type_of},
};

/// Nobody reads more, and an unreduced model may have a million.
const MOST_ROWS: usize = 200;

/// A module, or a tensor of the module above it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Row {
    pub depth: usize,
    pub name: String,
    pub path: String,
    pub tensor: bool,
    pub what: String,
    pub placement: Option<String>,
    pub hooks: Vec<String>,
    pub tied_to: Vec<String>,
}

pub fn draw(net: &Net) -> Vec<Row> {
    let names = net.names().into_iter().map(|named| (named.cell, named.path)).into_group_map();
    let mut artist = Artist { net, names, drawn: HashMap::new(), rows: Vec::new() };
    artist.module("", Some(net.root));
    if artist.rows.len() >= MOST_ROWS {
        artist.rows.push(Row { name: "...".into(), what: "and perhaps more".into(), ..Row::default() });
    }
    artist.rows
}

/// The rows as a terminal shows them.
pub fn as_text(rows: &[Row]) -> String {
    let cells = |row: &Row| {
        let label = format!("{}{}{}", "  ".repeat(row.depth), if row.tensor { "." } else { "" }, row.name);
        let hooks = row.hooks.iter().map(|hook| format!("hook: {hook}"));
        let ties = (!row.tied_to.is_empty()).then(|| format!("tied to {}", row.tied_to.join(" and ")));
        vec![label, row.what.clone(), row.placement.iter().cloned().chain(hooks).chain(ties).join(", ")]
    };
    columns(&rows.iter().map(cells).collect_vec(), "  ")
}

struct Artist<'a> {
    net: &'a Net,
    names: HashMap<CellId, Vec<String>>,
    drawn: HashMap<NodeId, String>,
    rows: Vec<Row>,
}

impl Artist<'_> {
    fn row(at: &str, what: String) -> Row {
        let name = if at.is_empty() { "(root)" } else { path::split(at).1 };
        Row { depth: path::depth(at), name: name.to_owned(), path: at.to_owned(), what, ..Row::default() }
    }

    fn module(&mut self, at: &str, id: Option<NodeId>) {
        if self.rows.len() >= MOST_ROWS {
            return;
        }
        let Some(id) = id else { return self.rows.push(Self::row(at, "None".into())) };
        if let Some(first) = self.drawn.get(&id) {
            return self.rows.push(Self::row(at, format!("the same module as {first}")));
        }
        self.drawn.insert(id, at.to_owned());
        let node = &self.net.nodes[id];
        let named_class = node.kind == Kind::Block && !matches!(node.class.as_str(), "Block" | "Model");
        let what = if named_class { format!("block {}", node.class) } else { node.kind.to_string() };
        let own_hook = match node.loader {
            Some(loader) => (loader == id).then_some("loads its subtree"),
            None => node.has_offloaded().then_some("loads its own tensors"),
        };
        let hooks =
            own_hook.into_iter().chain(node.hooks.iter().map(|_| "the user's")).map(str::to_owned).collect();
        let placement = node.has_offloaded().then(|| format!("runs on {}", node.runs_on));
        self.rows.push(Row { hooks, placement, ..Self::row(at, what) });
        self.tensors(at, id);
        node.children.iter().for_each(|(name, child)| self.module(&path::join(at, name), *child));
    }

    fn tensors(&mut self, at: &str, id: NodeId) {
        for (slot, cell) in self.net.nodes[id].tensors() {
            let (at, value) = (path::join(at, &slot.name), &self.net.cells[cell].value);
            let role = match slot.role {
                Role::Parameter if !self.net.cells[cell].packed => "",
                Role::Parameter => " packed",
                Role::Buffer => " buffer",
                Role::NonPersistent => " non-persistent buffer",
            };
            let tied_to = self.names[&cell].iter().filter(|other| **other != at).take(8).cloned().collect();
            let base = self.net.cells[cell].view_of.and_then(|base| self.names.get(&base)?.first());
            let view = base.map(|base| format!(", a view of {base}")).unwrap_or_default();
            let row = Self::row(&at, type_of(value.dtype, &value.shape) + role + &view);
            self.rows.push(Row { tensor: true, placement: Some(slot.rest.to_string()), tied_to, ..row });
        }
    }
}
