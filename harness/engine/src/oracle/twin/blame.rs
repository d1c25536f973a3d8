//! Whose code a real model's failure is due to, and what its line does wrong.

use offcheck_protocol::{
    Status,
    real::{Seen, Spot},
};
use serde::{Deserialize, Serialize};

use super::Sides;

/// The packages whose code, outside their `models` folders, is shared by all architectures.
const LIBRARIES: [&str; 6] =
    ["transformers/", "diffusers/", "accelerate/", "peft/", "compressed_tensors/", "torch/"];

/// The errors with which a program says that something is wrong.
const CHECKS: [&str; 3] = ["AssertionError", "SystemExit", "Failed"];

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

type Blame<'a> = (Option<&'a Spot>, Option<Slip>, Option<Party>);

/// For a failure without any edit of the user's, which was traced to `spot`.
pub(super) fn in_model<'a>(
    sides: Sides<'_>,
    close: Sides<'_>,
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
    let is_unedited = match sides.case.is_program() {
        true => writes_in(close.offloaded).all(|it| it.tensor.is_none()),
        false => !sides.case.is_generated() && sides.case.last_edit(sides.step()).is_none(),
    };
    (
        spot,
        slip.map(|it| it.1),
        Some(if is_the_models && is_unedited { Party::Model } else { Party::Library }),
    )
}

/// For a failure after the user's own code has run, if that was seen to do something wrong or to raise.
///
/// A library may give that code a new copy at each read, whose name is not known. So for a `lost` tensor, the line
/// that writes to it on the twin stands in, if it has written here too.
pub(super) fn in_users_code<'a>(close: Sides<'a>, lost: Option<&str>) -> Option<Blame<'a>> {
    let write =
        |side: &'a [Seen]| writes_in(side).find(|spot| lost.is_some() && spot.tensor.as_deref() == lost);
    let handled = close.offloaded.iter().rev().find_map(|seen| seen.handled.as_ref());
    let now = close.now().1;
    let raised = now.called_at.as_ref().filter(|_| matches!(now.status, Status::Raised { origin: None, .. }));
    let has_run = |spot: &&Spot| writes_in(close.offloaded).any(|it| it.line == spot.line);
    let is_check = matches!(&now.status, Status::Raised { error, .. } if CHECKS.contains(&&**error));
    // Code that has crashed may never have got to that tensor.
    let has_crashed = matches!(now.status, Status::Raised { .. }) && !is_check;
    let stand_in = write(close.twin).filter(|spot| has_run(spot) && !has_crashed);
    match (write(close.offloaded).or(stand_in), handled, raised) {
        (Some(spot), ..) => Some((Some(spot), Some(Slip::WritesCopy), Some(Party::Edit))),
        (_, Some(spot), _) => {
            let writes = close.offloaded.iter().any(|seen| seen.writes.contains(spot));
            Some((
                Some(spot),
                Some(if writes { Slip::WritesCopy } else { Slip::UsesPlaceholder }),
                Some(Party::Edit),
            ))
        }
        // A check also fails for what the model or the library has got wrong.
        (.., Some(spot)) if now.touch.is_none() => {
            Some((Some(spot), None, (!is_check || !close.case.is_program()).then_some(Party::Edit)))
        }
        _ => None,
    }
}

/// What tells one fault of a program's from another.
pub(super) fn key((spot, slip, _): Blame<'_>) -> String {
    let what = match slip {
        Some(Slip::WritesCopy) => "a lost write",
        Some(_) => "a placeholder",
        None => "an error",
    };
    format!("{what} in `{}`", spot.map_or("", |spot| &spot.line.text))
}

/// The line of an edit that has written to a tensor, or else that which was running.
pub(super) fn in_edit<'a>(close: Sides<'a>, tensor: Option<&str>) -> Blame<'a> {
    let written = writes_in(close.offloaded).find(|it| tensor.is_some() && it.tensor.as_deref() == tensor);
    (close.now().1.called_at.as_ref().or(written), None, Some(Party::Edit))
}

fn writes_in(side: &[Seen]) -> impl Iterator<Item = &Spot> {
    side.iter().flat_map(|seen| &seen.writes)
}
