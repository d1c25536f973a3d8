//! Whose code a real model's failure is due to, and what its line does wrong.

use offcheck_protocol::{
    Status,
    real::{Seen, Spot},
};
use serde::{Deserialize, Serialize};

use super::Sides;

/// The packages whose code, outside their `models` folders, is shared by all architectures.
const LIBRARIES: [&str; 5] = ["transformers/", "diffusers/", "accelerate/", "peft/", "torch/"];

/// Whose code is at fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Party {
    /// The library that offloads.
    Library,
    /// The architecture's own code.
    Model,
    /// The user's edit or program.
    Edit,
}

/// What a line does wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Slip {
    /// It computes with a placeholder, or on the device of one.
    UsesPlaceholder,
    /// It writes to a placeholder or a loaded copy, and not to the store.
    WritesCopy,
    /// It computes with tensors from two accelerators.
    MixesDevices,
}

type Blame<'a> = (Option<&'a Spot>, Option<Slip>, Party);

/// For a failure without any edit of the user's, which was traced to `spot`.
pub(super) fn in_model<'a>(
    sides: Sides<'_>,
    spot: Option<&'a Spot>,
    touches: bool,
    mixes: bool,
) -> Blame<'a> {
    let slip = [(touches, Slip::UsesPlaceholder), (mixes, Slip::MixesDevices)].into_iter().find(|it| it.0);
    let raises = |spot: &Spot| match &sides.now().1.status {
        Status::Raised { origin: Some(origin), .. } => origin.ends_with(&spot.line.function),
        _ => false,
    };
    let is_shared =
        |file: &str| LIBRARIES.iter().any(|top| file.starts_with(top)) && !file.contains("/models/");
    let is_the_models =
        spot.is_some_and(|spot| (slip.is_some() || raises(spot)) && !is_shared(&spot.line.file));
    let is_unedited = !sides.case.is_generated() && sides.case.last_edit(sides.step()).is_none();
    (spot, slip.map(|it| it.1), if is_the_models && is_unedited { Party::Model } else { Party::Library })
}

/// For a failure after the user's own code has run. A library may give that a new copy at each read, whose name
/// is not known. If the `tensor` `is_unedited`, the line that writes to it on the twin stands in.
pub(super) fn in_edit<'a>(close: Sides<'a>, tensor: Option<&str>, is_unedited: bool) -> Blame<'a> {
    let write = |side: &'a [Seen]| {
        side.iter().flat_map(|seen| &seen.writes).find(|spot| spot.tensor.as_deref() == tensor)
    };
    let handled = close.offloaded.iter().find_map(|seen| seen.handled.as_ref());
    match (write(close.offloaded).or_else(|| write(close.twin)).filter(|_| is_unedited), handled) {
        (Some(spot), _) => (Some(spot), Some(Slip::WritesCopy), Party::Edit),
        (_, Some(spot)) => (Some(spot), spot.tensor.as_ref().map(|_| Slip::UsesPlaceholder), Party::Edit),
        _ => (write(close.offloaded), None, Party::Edit),
    }
}
