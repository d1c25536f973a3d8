//! Which accelerators a case may use, and the features that they bring.

use std::collections::BTreeSet;

use offcheck_protocol::{Device, Feature};

use super::{Valid, ensure};
use crate::case::{MOST_ACCELERATORS, Tags};

pub fn check_device(device: Device) -> Valid<()> {
    ensure!(
        !matches!(device, Device::Cuda(MOST_ACCELERATORS..)),
        "cases use the accelerators 0 to {}",
        MOST_ACCELERATORS - 1
    );
    Ok(())
}

/// The features that come with using a device beyond the first accelerator.
pub fn device_features(device: Device) -> Tags {
    let mut tags = Tags::default();
    tags.add_if(matches!(device, Device::Cuda(1..MOST_ACCELERATORS)), Feature::SeveralDevices);
    tags.add_if(matches!(device, Device::Cuda(2..MOST_ACCELERATORS)), Feature::ManyDevices);
    tags
}

/// Whether an accelerator is left out between two of these.
pub fn has_gap(devices: impl IntoIterator<Item = Device>) -> bool {
    let index = |device| match device {
        Device::Cuda(index @ ..MOST_ACCELERATORS) => Some(index),
        _ => None,
    };
    let indices: BTreeSet<_> = devices.into_iter().filter_map(index).collect();
    indices.iter().zip(indices.iter().skip(1)).any(|(low, high)| high - low > 1)
}

/// The features of the devices that a plan has budgets for. Planners count from accelerator 0.
pub fn budget_features(devices: &[Device]) -> Tags {
    let mut tags = Tags::default();
    devices.iter().for_each(|device| tags.extend(&device_features(*device)));
    let starts_late = matches!(devices.iter().min(), Some(Device::Cuda(1..)));
    tags.add_if(starts_late || has_gap(devices.iter().copied()), Feature::DeviceGap);
    tags
}
