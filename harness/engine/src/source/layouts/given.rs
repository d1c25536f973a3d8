//! A map that somebody else has made, perhaps for the model at its full size.

use std::collections::BTreeMap;

use offcheck_protocol::{
    DeviceMap,
    real::{Layout, Outline, Takes, Way},
};

use super::Named;
use crate::{
    case::real::target_of,
    support::{path, suggest::suggest},
};

/// The most maps that one is shrunk to.
const MOST_FORMS: usize = 6;

/// A map in each way that takes one.
pub fn layouts(outline: &Outline, map: &DeviceMap) -> Vec<Named> {
    let device = map.values().filter_map(|target| target.accelerator()).min().unwrap_or_default();
    let named = |way: &Way| {
        let (name, map) = (way.name.clone(), Some(map.clone()));
        let layout = Layout { way: name, device, dtype: outline.dtype, map, ..Layout::default() };
        Named { core: true, ..Named::new(format!("{} given", way.name), layout) }
    };
    outline.ways.iter().filter(|way| way.takes == Takes::Map).map(named).collect()
}

/// Why no library would take it.
pub fn misfit(map: &DeviceMap, outline: &Outline) -> Option<String> {
    let names = || outline.modules.iter().chain(outline.tensors.keys());
    if let Some(key) = map.keys().find(|key| names().all(|name| name != *key)) {
        return Some(format!("it has no `{key}`{}", suggest(key, names())));
    }
    let uncovered = outline.tensors.keys().find(|name| target_of(map, name).is_none());
    let split = || outline.tensors.iter().find(|(name, tie)| target_of(map, name) != target_of(map, tie));
    let apart =
        || split().map(|(name, tie)| format!("it sends `{name}` and `{tie}`, which are tied, to two places"));
    uncovered.map(|name| format!("no key covers `{name}`")).or_else(apart)
}

/// The map for a model with fewer layers. Layers that follow each other in one place become one layer. If there
/// are still too many, there are several maps, and each border between two places is in one of them.
pub fn shrunk(map: &DeviceMap, outline: &Outline) -> Vec<DeviceMap> {
    let length =
        |list: &str| (0..).take_while(|at| outline.modules.contains(&format!("{list}.{at}"))).count();
    let is_beyond = |key: &&str| {
        let (list, last) = path::split(key);
        last.parse::<usize>().is_ok_and(|index| (1..=index).contains(&length(list)))
    };
    let Some(beyond) = map.keys().flat_map(|key| path::ancestors(key)).find(is_beyond) else {
        return vec![map.clone()];
    };
    let (list, mut layers, mut others) =
        (path::split(beyond).0, BTreeMap::<usize, DeviceMap>::new(), map.clone());
    for (key, target) in map {
        let inside = path::relative(key, list).map(|rest| rest.split_once('.').unwrap_or((rest, "")));
        if let Some((Ok(index), rest)) = inside.map(|(index, rest)| (index.parse(), rest)) {
            layers.entry(index).or_default().insert(rest.to_owned(), *target);
            others.remove(key);
        }
    }
    // A gap is a slip, which the user is to hear of.
    if layers.keys().next_back() != Some(&(layers.len() - 1)) {
        return vec![map.clone()];
    }
    let mut runs = Vec::from_iter(layers.into_values());
    runs.dedup();
    runs.resize(runs.len().max(length(list)), runs[runs.len() - 1].clone());
    let with = |window: &[DeviceMap]| {
        let mut map = others.clone();
        for (index, layer) in window.iter().enumerate() {
            map.extend(layer.iter().map(|(rest, to)| (path::join(&format!("{list}.{index}"), rest), *to)));
        }
        shrunk(&map, outline)
    };
    runs.windows(length(list)).flat_map(with).take(MOST_FORMS).collect()
}

#[cfg(test)]
mod tests {
    use offcheck_protocol::{Device, Target};

    use super::*;

    #[test]
    fn a_shrunk_map_keeps_every_border_between_two_places() {
        let outline = Outline {
            modules: ["", "e", "h", "h.0", "h.1", "h.2"].map(Into::into).into(),
            ..Outline::default()
        };
        let places =
            [Target::Device(Device::Cuda(0)), Target::Device(Device::Cuda(1)), Target::CPU, Target::Disk];
        let map_of = |layers: &[usize]| {
            let layers =
                layers.iter().enumerate().map(|(index, place)| (format!("h.{index}"), places[*place]));
            DeviceMap::from_iter(layers.chain([("e".into(), places[0])]))
        };
        let long = map_of(&[0, 0, 0, 1, 1, 1, 1, 2, 2, 3, 3, 3]);
        assert_eq!(shrunk(&long, &outline), [map_of(&[0, 1, 2]), map_of(&[1, 2, 3])]);
        assert_eq!(shrunk(&map_of(&[0, 0, 0, 0, 3]), &outline), [map_of(&[0, 3, 3])]);
        assert_eq!(shrunk(&map_of(&[3, 0, 0]), &outline), [map_of(&[3, 0, 0])]);
        let mut slip = map_of(&[0, 1, 2]);
        slip.insert("h.30".into(), Target::Disk);
        assert!(misfit(&shrunk(&slip, &outline)[0], &outline).unwrap().contains("h.30"));
    }
}
