//! Waiting on several rsockets and descriptors at once.

use std::ffi::{c_int, c_ulong};
use std::time::Duration;

use libc::{epoll_event, fd_set, nfds_t, pollfd, timeval};
use rsocket::Epoll;

use super::{array, blocking};
use crate::failure::Error;
use crate::guard::{OrMinusOne, export};

const INVALID: Error = Error::Silent(libc::EINVAL);

/// A negative count means for ever.
fn milliseconds(count: c_int) -> Option<Duration> {
    count.try_into().ok().map(Duration::from_millis)
}

fn duration(time: &timeval) -> Result<Duration, Error> {
    let (seconds, microseconds) = time.tv_sec.try_into().ok().zip(time.tv_usec.try_into().ok()).ok_or(INVALID)?;
    Ok(Duration::from_secs(seconds).saturating_add(Duration::from_micros(microseconds)))
}

export! {
    cancellable;
    "RDMACM_1.0" fn rpoll(fds: *mut pollfd, nfds: nfds_t, timeout: c_int) -> c_int {
        blocking("rpoll", |call| Ok(rsocket::poll(array(fds, nfds as usize)?, milliseconds(timeout), call)?)) as c_int
    }

    "RDMACM_1.0" fn rselect(nfds: c_int, readfds: *mut fd_set, writefds: *mut fd_set, exceptfds: *mut fd_set, timeout: *mut timeval) -> c_int {
        blocking("rselect", |call| {
            let count = usize::try_from(nfds).map_err(|_| INVALID)?;
            let words = |set: *mut fd_set| array(set.cast(), if set.is_null() { 0 } else { count.div_ceil(c_ulong::BITS as usize) });
            let timeout = array(timeout, usize::from(!timeout.is_null()))?.first().map(duration).transpose()?;
            Ok(rsocket::select(count, [words(readfds)?, words(writefds)?, words(exceptfds)?], timeout, call)?)
        }) as c_int
    }

    "RDMACM_1.5" fn repoll_wait(epfd: c_int, events: *mut epoll_event, maxevents: c_int, timeout: c_int) -> c_int {
        blocking("repoll_wait", |call| {
            let room = array(events, usize::try_from(maxevents).ok().filter(|&most| most != 0).ok_or(INVALID)?)?;
            Ok(rsocket::epoll(epfd)?.wait(room, milliseconds(timeout), call)?)
        }) as c_int
    }
}

export! {
    "RDMACM_1.5" fn repoll_create(_flags: c_int) -> OrMinusOne<c_int> {
        Ok(Epoll::open()?)
    }

    "RDMACM_1.5" fn repoll_ctl(epfd: c_int, op: c_int, fd: c_int, event: *mut epoll_event) -> OrMinusOne {
        let is_given = !event.is_null() && op != libc::EPOLL_CTL_DEL;
        Ok(rsocket::epoll(epfd)?.control(op, fd, array(event, is_given.into())?.first().copied())?)
    }
}
