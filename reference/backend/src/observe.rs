//! Reporting the library's state and errors in the protocol's terms.

use offcheck_protocol::{self as wire, BackendError, Refusal, Rest, Seen, Snapshot, Status};
use offcheck_reference::{Error, ErrorKind, Hook, Model, Place, Result, Role, TensorRef, Tier};

use crate::convert;

pub fn snapshot(model: &Model, values: bool) -> Result<Snapshot, BackendError> {
    let tensors = model.tensors().map(|tensor| Ok((tensor.path().to_owned(), seen(&tensor, values)?)));
    let hooked = model.modules().filter_map(|(path, module)| {
        let word = match module.hook()? {
            Hook::Subtree => "loads its subtree",
            Hook::Own if module.is_offloaded() => "loads its tensors",
            Hook::Own => "moves its arguments",
        };
        Some((path, word.to_owned()))
    });
    let mut snapshot = Snapshot::default();
    (snapshot.tensors, snapshot.hooked) = (tensors.collect::<Result<_>>()?, hooked.collect());
    Ok(snapshot)
}

fn seen(tensor: &TensorRef, values: bool) -> Result<Seen> {
    let rest = match tensor.place() {
        None => Rest::Nowhere,
        Some(Place::Resident(_)) => Rest::Resident,
        Some(Place::Offloaded(Tier::Memory)) => Rest::Cpu,
        Some(Place::Offloaded(Tier::Disk)) => Rest::Disk,
    };
    // A store that cannot be read is the library's failure, so it is reported and not returned.
    let mut error = None;
    let mut report =
        |read: Result<Option<tch::Tensor>>| read.map_err(|why| error = Some(why.to_string())).ok()?;
    let in_slot = report(tensor.in_slot());
    let value = if values && rest != Rest::Nowhere { report(tensor.peek().map(Some)) } else { None };
    let meta = tensor.meta();
    let (kind, shape) =
        in_slot.as_ref().map_or((meta.kind, meta.shape.clone()), |real| (real.kind(), real.size()));
    let mut seen = Seen::default();
    seen.role = match tensor.role() {
        Role::Parameter => wire::Role::Parameter,
        Role::Buffer => wire::Role::Buffer,
        Role::NonPersistent => wire::Role::NonPersistent,
    };
    seen.device = in_slot.as_ref().map(|real| convert::wire_device(real.device())).transpose()?;
    seen.dtype = convert::dtype(kind)?;
    seen.shape = shape.into_iter().map(|size| size as usize).collect();
    seen.storage = in_slot.as_ref().filter(|real| real.numel() > 0).map(|real| real.data_ptr() as u64);
    seen.value = value.as_ref().map(convert::value).transpose()?;
    seen.loaded =
        in_slot.as_ref().filter(|_| values && rest != Rest::Resident).map(convert::value).transpose()?;
    (seen.requires_grad, seen.rest, seen.error) = (meta.requires_grad, rest, error);
    Ok(seen)
}

pub fn raised(error: &Error) -> Status {
    let refusal = match error.kind {
        ErrorKind::WrongShape { .. } => Some(Refusal::WrongShape),
        ErrorKind::NotFloat(_) => Some(Refusal::NotFloat),
        ErrorKind::Packed => Some(Refusal::Packed),
        ErrorKind::Replaced => Some(Refusal::Replaced),
        ErrorKind::ReadOnly => Some(Refusal::ReadOnly),
        ErrorKind::NoBacking => Some(Refusal::NoBacking),
        ErrorKind::Superseded => Some(Refusal::Superseded),
        ErrorKind::InvalidMap(_) => Some(Refusal::InvalidMap),
        _ => None,
    };
    let variant = format!("{:?}", error.kind).chars().take_while(char::is_ascii_alphanumeric).collect();
    // libtorch appends a C++ backtrace.
    let message = error.to_string().lines().next().unwrap_or_default().to_owned();
    Status::Raised { error: variant, message, origin: None, refusal }
}
