//! What the kernel knows of a network interface beyond its addresses.

use std::io;
use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType};

#[derive(Clone, Copy, Debug)]
pub struct Interface {
    pub mtu: u32,
    pub mac: [u8; 6],
    pub is_up: bool,
}

impl Interface {
    /// Asks the caller's network namespace, which `/sys/class/net` need not show.
    pub fn named(name: &str) -> io::Result<Self> {
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        // SAFETY: all zeroes is a valid request. Each call fills the member of the union that is read after it.
        unsafe {
            let mut request: libc::ifreq = std::mem::zeroed();
            request
                .ifr_name
                .iter_mut()
                .zip(name.bytes().take(libc::IFNAMSIZ - 1))
                .for_each(|(to, from)| *to = from as _);
            let mut ask = |question| match libc::ioctl(socket.as_raw_fd(), question, &raw mut request) {
                0 => Ok(request.ifr_ifru),
                _ => Err(io::Error::last_os_error()),
            };
            let hardware = ask(libc::SIOCGIFHWADDR as _)?.ifru_hwaddr.sa_data;
            Ok(Self {
                mtu: ask(libc::SIOCGIFMTU as _)?.ifru_mtu as u32,
                mac: std::array::from_fn(|index| hardware[index] as u8),
                is_up: i32::from(ask(libc::SIOCGIFFLAGS as _)?.ifru_flags) & libc::IFF_UP != 0,
            })
        }
    }
}
