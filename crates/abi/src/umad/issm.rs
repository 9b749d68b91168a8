//! The `issm` device, which a subnet manager holds open to say that it runs on a port.

use std::ffi::{c_char, c_int};
use std::os::fd::IntoRawFd;

use engine::Settings;
use engine::subnet::SubnetError;
use intercept::sysfs::mad_device_number;

use super::adapter::{adapter_of, find};
use crate::failure::Error;
use crate::guard::{OrNegativeErrno, export};
use crate::verbs::*;

/// A number follows.
pub const PATH: &str = "/dev/infiniband/issm";

/// Returns the pipe that stands for the device with this number.
#[cfg_attr(test, expect(dead_code, reason = "the unit tests interpose nothing"))]
pub fn open(number: &[u8]) -> Result<c_int, Error> {
    for settings in Settings::of_each_device()? {
        let is_its = |&port: &u8| mad_device_number(settings.index, port).to_string().as_bytes() == number;
        if let Some(port) = (1..=settings.device().ports).find(is_its).filter(|_| settings.node.is_some()) {
            return Ok(adapter_of(&settings)?.ok_or(SubnetError::NotAttached)?.open_issm(port)?.into_raw_fd());
        }
    }
    Err(Error::Silent(libc::ENOENT))
}

export! {
    "IBUMAD_1.0" fn umad_get_issm_path(name: *const c_char, portnum: c_int, path: *mut c_char, most: c_int) -> OrNegativeErrno {
        let (settings, port) = find(name, portnum)?;
        settings.node.as_ref().ok_or(SubnetError::NotAttached)?;
        let text = format!("{PATH}{}\0", mad_device_number(settings.index, port));
        engine::Error::at_most("the path's length", text.len() as u32, count("max", most)?, "max")?;
        output_list(path.cast::<u8>(), text.len(), "path")?.copy_from_slice(text.as_bytes());
        Ok(())
    }
}
