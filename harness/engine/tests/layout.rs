//! The engine's imports point one way: down the layers, and never in a circle among sibling modules.
//!
//! A name counts as coming from the module that defines it, whatever re-exports lie between. A module
//! and its own children may use each other, and unit tests may use anything.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use proc_macro2::{TokenStream, TokenTree};
use syn::{UseTree, visit::Visit};

/// From low to high.
const LAYERS: [&str; 8] = ["support", "case", "oracle", "source", "worker", "findings", "report", "commands"];

/// A path, as its segments.
type Segments = Vec<String>;

/// What one module says.
#[derive(Default)]
struct Module {
    children: Vec<syn::ItemMod>,
    /// What each name that it imports stands for.
    imports: BTreeMap<String, Segments>,
    mentions: Vec<Segments>,
}

impl Module {
    fn import(&mut self, mut path: Segments, tree: &UseTree) {
        let (name, alias) = match tree {
            UseTree::Path(next) => {
                return self.import([path, vec![next.ident.to_string()]].concat(), &next.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|each| self.import(path.clone(), each));
            }
            UseTree::Glob(_) => return self.mentions.push(path),
            UseTree::Name(used) => (&used.ident, None),
            UseTree::Rename(used) => (&used.ident, Some(used.rename.to_string())),
        };
        path.extend((name != "self").then(|| name.to_string()));
        self.imports.insert(alias.unwrap_or_else(|| path[path.len() - 1].clone()), path.clone());
        self.mentions.push(path);
    }

    /// The arguments of a macro are only tokens, so any names joined by `::` are taken for a path.
    fn scan(&mut self, tokens: TokenStream) {
        let (mut path, mut colons) = (Vec::new(), 0);
        for token in tokens {
            match token {
                TokenTree::Punct(sign) if sign.as_char() == ':' => colons += 1,
                TokenTree::Ident(name) => {
                    if std::mem::take(&mut colons) != 2 {
                        path.clear();
                    }
                    path.push(name.to_string());
                    self.mentions.extend((path.len() > 1).then(|| path.clone()));
                }
                TokenTree::Group(group) => self.scan(group.stream()),
                _ => colons = 0,
            }
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item_mod(&mut self, child: &syn::ItemMod) {
        let is_test = |meta: &syn::MetaList| meta.path.is_ident("cfg") && meta.tokens.to_string() == "test";
        if !child.attrs.iter().any(|attribute| attribute.meta.require_list().is_ok_and(is_test)) {
            self.children.push(child.clone());
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.import(Vec::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.mentions.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        syn::visit::visit_path(self, path);
    }

    fn visit_token_stream(&mut self, tokens: &TokenStream) {
        self.scan(tokens.clone());
    }
}

struct Crate(BTreeMap<Segments, Module>);

impl Crate {
    /// `read` gives the text of a module's file, by the module's path with `/` between its names.
    fn parse(read: &dyn Fn(&str) -> String) -> Self {
        let (mut modules, mut pending) = (BTreeMap::new(), vec![(Segments::new(), None)]);
        while let Some((path, inline)) = pending.pop() {
            let items: Vec<_> =
                inline.unwrap_or_else(|| syn::parse_file(&read(&path.join("/"))).unwrap().items);
            let mut module = Module::default();
            items.iter().for_each(|item| module.visit_item(item));
            for child in module.children.drain(..) {
                let inline = child.content.map(|(_, items)| items);
                pending.push(([path.clone(), vec![child.ident.to_string()]].concat(), inline));
            }
            modules.insert(path, module);
        }
        Self(modules)
    }

    /// The module that defines what `path` names in the module `at`.
    fn resolve(&self, at: &[String], path: &[String]) -> Segments {
        let Some((first, rest)) = path.split_first() else { return at.to_vec() };
        let child = [at, &path[..1]].concat();
        match (first.as_str(), self.0[at].imports.get(first)) {
            ("crate", _) => self.resolve(&[], rest),
            ("self", _) => self.resolve(at, rest),
            ("super", _) => self.resolve(&at[..at.len() - 1], rest),
            _ if self.0.contains_key(&child) => self.resolve(&child, rest),
            (_, Some(import)) if import[0] != *first => self.resolve(at, &[import, rest].concat()),
            _ => at.to_vec(),
        }
    }

    /// Each pair of siblings of which the first, or a module in it, uses the second.
    fn uses(&self) -> BTreeSet<(String, String)> {
        let mut uses = BTreeSet::new();
        for (from, module) in &self.0 {
            for to in module.mentions.iter().map(|path| self.resolve(from, path)) {
                let fork = from.iter().zip(&to).position(|(a, b)| a != b);
                uses.extend(fork.map(|fork| (from[..=fork].join("::"), to[..=fork].join("::"))));
            }
        }
        uses
    }

    fn offences(&self, layers: &[&str]) -> Vec<String> {
        let height = |name: &str| layers.iter().position(|layer| *layer == name);
        let tops = self.0.keys().filter(|path| path.len() == 1 && height(&path[0]).is_none());
        let mut offences: Vec<_> = tops.map(|path| format!("{} is no layer", path[0])).collect();
        let uses = self.uses();
        for (from, to) in &uses {
            match height(from).zip(height(to)) {
                Some((low, high)) if low < high => {
                    offences.push(format!("{from} uses the higher layer {to}"))
                }
                None if leads(&uses, to, from) => {
                    offences.push(format!("{from} uses {to}, which leads back"))
                }
                _ => {}
            }
        }
        offences
    }
}

fn leads(uses: &BTreeSet<(String, String)>, start: &str, goal: &str) -> bool {
    let (mut reached, mut pending) = (BTreeSet::new(), vec![start]);
    while let Some(at) = pending.pop() {
        let next = uses.iter().filter(|(from, _)| from == at).map(|(_, to)| to.as_str());
        pending.extend(next.filter(|to| reached.insert(*to)));
    }
    reached.contains(goal)
}

#[test]
fn the_imports_of_the_engine_point_one_way() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let engine = Crate::parse(&|module| {
        let files = if module.is_empty() {
            vec!["lib.rs".into()]
        } else {
            vec![format!("{module}.rs"), format!("{module}/mod.rs")]
        };
        files.iter().find_map(|file| fs::read_to_string(source.join(file)).ok()).unwrap()
    });
    assert!(engine.uses().contains(&("oracle::invariants".into(), "oracle::exact".into())));
    assert_eq!(engine.offences(&LAYERS), [""; 0]);
}

const CYCLE: &[&str] = &["low::a uses low::b, which leads back", "low::b uses low::a, which leads back"];

#[rstest::rstest]
#[case::one_way("mod a { use super::b::B; } mod b {}", &[])]
#[case::parent_and_child("use a::A; mod a { use super::Own; }", &[])]
#[case::unit_test("#[cfg(test)] mod tests { use crate::high::H; }", &[])]
#[case::upward("use crate::high::H;", &["low uses the higher layer high"])]
#[case::upward_through_the_root("fn f(_: crate::H) {}", &["low uses the higher layer high"])]
#[case::cycle("mod a { use super::b::B; } mod b { use crate::low::{a::{self, A}}; }", CYCLE)]
#[case::behind_a_re_export("pub use a::A as Z; mod a { use super::b::*; } mod b { use super::Z; }", CYCLE)]
#[case::in_a_macro("mod a { use super::b; } mod b { fn f() { vec![(1, super::a::A)]; } }", CYCLE)]
#[case::from_deep_inside("mod a { mod x { use crate::low::b::B; } } mod b { use super::a::x::X; }", CYCLE)]
#[case::of_three(
    "mod a { use super::b; } mod b { use super::c; } mod c { use super::a; }",
    &["low::a uses low::b, which leads back", "low::b uses low::c, which leads back", "low::c uses low::a, which leads back"],
)]
fn a_planted_offence_is_found(#[case] low: &str, #[case] expected: &[&str]) {
    let planted =
        Crate::parse(&|_| format!("pub use high::H; mod low {{ {low} }} mod high {{ use crate::low; }}"));
    assert_eq!(planted.offences(&["low", "high"]), expected);
}

#[test]
fn a_module_outside_the_layers_is_found() {
    assert_eq!(Crate::parse(&|_| "mod low {} mod stray {}".into()).offences(&["low"]), ["stray is no layer"]);
}
