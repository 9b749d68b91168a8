//! The devices, for `/sys` and netlink.

use engine::Settings;
use intercept::Device;

use crate::umad::adapter::adapter_of;

pub fn describe_devices() -> engine::Result<Vec<Device>> {
    let describe =
        |settings| Ok(Device::of(&settings, adapter_of(&settings)?.map(|it| (it.node.address.lid, it.traffic()))));
    Settings::of_each_device()?.into_iter().map(describe).filter_map(Result::transpose).collect()
}
