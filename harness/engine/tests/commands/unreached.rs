//! What searches leave of each library, against the excuses in `tests/unreached`.

use std::{collections::BTreeMap, fs};

use offcheck::report::{Coverage, Function};

/// The functions and parameters that were neither driven nor excused, and the excuses for what is not there.
pub fn complaints(library: &str, coverage: &Coverage) -> Vec<String> {
    let file = format!("{}/tests/unreached/{library}.toml", env!("CARGO_MANIFEST_DIR"));
    let excuses: BTreeMap<String, String> = toml::from_str(&fs::read_to_string(file).unwrap()).unwrap();
    assert!(excuses.values().all(|reason| !reason.is_empty()));
    let covers = |key: &str, it: &Function| key == it.name || (key.contains('/') && it.file.starts_with(key));
    let gaps = |function: &Function| {
        let parameters = function.always_default.iter().chain(&function.never_default);
        match function.missed.len() as u64 == function.statements {
            true => vec![function.name.clone()],
            false => parameters.map(|name| format!("{}({name})", function.name)).collect(),
        }
    };
    let left = coverage.functions.iter().filter(|function| !excuses.keys().any(|key| covers(key, function)));
    let unexcused = left.flat_map(gaps).filter(|gap| !excuses.contains_key(gap));
    let is_there = |key: &str| coverage.functions.iter().any(|it| covers(key.split('(').next().unwrap(), it));
    let stale = excuses.keys().filter(|key| !is_there(key)).map(|key| format!("there is no {key}"));
    unexcused.chain(stale).collect()
}
