//! Dividing the cases of a run among machines.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The Kth of N shares of a run's cases, written `K/N`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Shard {
    /// K, from 1.
    pub index: u32,
    /// N.
    pub count: u32,
}

impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let shard = text
            .split_once('/')
            .and_then(|(k, n)| Some(Self { index: k.trim().parse().ok()?, count: n.trim().parse().ok()? }));
        shard
            .filter(|shard| (1..=shard.count).contains(&shard.index))
            .ok_or_else(|| "expected K/N with K from 1 to N, such as 2/4".to_owned())
    }
}
