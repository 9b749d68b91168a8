//! What each of the program's descriptors stands for. A forked child starts with none.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};

use rustix::io::Errno;
use sys::{PerProcess, Unpoisoned};

use crate::{Epoll, Result, Socket};

static SOCKETS: PerProcess<Mutex<BTreeMap<RawFd, Arc<Socket>>>> = PerProcess::new();
static EPOLLS: PerProcess<Mutex<BTreeMap<RawFd, Arc<Epoll>>>> = PerProcess::new();

pub fn add_socket(socket: Arc<Socket>) -> RawFd {
    let fd = socket.number();
    let _replaced = SOCKETS.get().locked().insert(fd, socket);
    fd
}

pub fn add_epoll(fd: RawFd, epoll: Arc<Epoll>) {
    EPOLLS.get().locked().insert(fd, epoll);
}

pub fn socket(fd: RawFd) -> Result<Arc<Socket>> {
    Ok(SOCKETS.get().locked().get(&fd).cloned().ok_or(Errno::BADF)?)
}

pub fn epoll(fd: RawFd) -> Result<Arc<Epoll>> {
    Ok(EPOLLS.get().locked().get(&fd).cloned().ok_or(Errno::BADF)?)
}

/// Closes a socket or an epoll set.
pub fn close(fd: RawFd) -> Result<()> {
    let Some(socket) = SOCKETS.get().locked().remove(&fd) else {
        return Ok(EPOLLS.get().locked().remove(&fd).map(drop).ok_or(Errno::BADF)?);
    };
    EPOLLS.get().locked().values().for_each(|epoll| epoll.forget(fd));
    socket.close();
    Ok(())
}
