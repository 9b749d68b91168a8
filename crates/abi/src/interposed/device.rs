//! The devices, for `/sys` and netlink.

use engine::{Adapter, Settings};
use intercept::Device;

use crate::umad::adapter::adapter_of;

pub fn describe_devices() -> engine::Result<Vec<Device>> {
    let describe = |settings| Device::of(&settings, adapter_of(&settings)?.as_deref().map(Adapter::subnet));
    Settings::of_each_device()?.into_iter().map(describe).filter_map(Result::transpose).collect()
}
