//! Between the protocol's types and the library's.

use offcheck_protocol::{self as wire, DType};
use offcheck_reference::{DeviceMap, Dispatch, Error, ErrorKind, Layout, Result, Role, Target, Weight};
use tch::{Device, Kind, Tensor};

fn off_the_wire(what: impl std::fmt::Debug) -> Error {
    ErrorKind::User(format!("the protocol cannot express {what:?}").into()).into()
}

/// The library's name for an element type.
pub fn kind(dtype: DType) -> Kind {
    match dtype {
        DType::F32 => Kind::Float,
        DType::F16 => Kind::Half,
        DType::Bf16 => Kind::BFloat16,
        DType::F64 => Kind::Double,
        DType::Fp8 => Kind::Float8e4m3fn,
        DType::Int64 => Kind::Int64,
        DType::Int8 => Kind::Int8,
        DType::Bool => Kind::Bool,
    }
}

/// The protocol's name for an element type.
pub fn dtype(of: Kind) -> Result<DType> {
    use DType::*;
    let all = [F32, F16, Bf16, F64, Fp8, Int64, Int8, Bool];
    all.into_iter().find(|dtype| kind(*dtype) == of).ok_or_else(|| off_the_wire(of))
}

/// The library's name for a device.
pub fn device(device: wire::Device) -> Device {
    match device {
        wire::Device::Cpu => Device::Cpu,
        wire::Device::Cuda(index) => Device::Cuda(index.into()),
    }
}

/// The protocol's name for a device.
pub fn wire_device(device: Device) -> Result<wire::Device> {
    match device {
        Device::Cpu => Ok(wire::Device::Cpu),
        Device::Cuda(index) => index.try_into().map(wire::Device::Cuda).map_err(|_| off_the_wire(device)),
        _ => Err(off_the_wire(device)),
    }
}

/// The library's name for a role.
pub fn role(role: wire::Role) -> Role {
    match role {
        wire::Role::Parameter => Role::Parameter,
        wire::Role::Buffer => Role::Buffer,
        wire::Role::NonPersistent => Role::NonPersistent,
    }
}

/// A device map for the library.
pub fn map(map: &wire::DeviceMap) -> DeviceMap {
    let target = |target| match target {
        wire::Target::Device(each) => Target::Device(device(each)),
        wire::Target::Disk => Target::Disk,
    };
    map.iter().map(|(key, each)| (key.clone(), target(*each))).collect()
}

/// A device map for the protocol.
pub fn wire_map(map: DeviceMap) -> Result<wire::DeviceMap> {
    let target = |target| match target {
        Target::Device(device) => wire_device(device).map(wire::Target::Device),
        Target::Disk => Ok(wire::Target::Disk),
    };
    map.into_iter().map(|(key, each)| Ok((key, target(each)?))).collect()
}

/// A hook layout for the library.
pub fn layout(layout: &wire::Layout) -> Layout {
    Layout { buffers: layout.buffers, preload: layout.preload.clone(), ..Layout::in_folder(&layout.folder) }
}

/// The arguments of a dispatch or a load, for the library.
pub fn dispatch(targets: &wire::DeviceMap, main: wire::Device, force: bool, how: &wire::Layout) -> Dispatch {
    Dispatch { map: map(targets), main: Some(device(main)), force, layout: layout(how) }
}

fn shape(value: &wire::Value) -> Vec<i64> {
    value.shape.iter().map(|&size| size as i64).collect()
}

/// A contiguous tensor on the CPU.
pub fn tensor(value: &wire::Value) -> Result<Tensor> {
    // tch would read past the end of the bytes.
    let size = value.shape.iter().try_fold(value.dtype.size(), |size, &each| size.checked_mul(each));
    if size != Some(value.bytes.len()) {
        return Err(ErrorKind::Usage("a value's bytes do not match its dtype and shape").into());
    }
    Ok(Tensor::f_from_data_size(&value.bytes, &shape(value), kind(value.dtype))?)
}

/// The contents of a tensor on any device.
pub fn value(tensor: &Tensor) -> Result<wire::Value> {
    let shape: Vec<_> = tensor.size().into_iter().map(|size| size as usize).collect();
    let (dtype, count) = (dtype(tensor.f_kind()?)?, shape.iter().product());
    let mut bytes = vec![0; count * dtype.size()];
    tensor.f_copy_data_u8(&mut bytes, count)?;
    Ok(wire::Value { dtype, shape, bytes: bytes.into() })
}

/// A tensor to register, on the CPU or meta.
pub fn weight(new: &wire::Tensor) -> Result<Weight> {
    let weight = if new.meta {
        Weight::meta(kind(new.value.dtype), &shape(&new.value))
    } else if new.contiguous {
        Weight::new(tensor(&new.value)?)
    } else {
        let reverse: Vec<_> = (0..new.value.shape.len() as i64).rev().collect();
        Weight::new(tensor(&new.value)?.f_permute(&reverse)?.f_contiguous()?.f_permute(&reverse)?)
    };
    Ok(weight.requires_grad(new.requires_grad).packed(new.packed))
}
