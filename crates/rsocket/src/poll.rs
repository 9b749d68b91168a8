//! `rpoll` and `rselect`, over rsockets and the kernel's descriptors together.

use std::os::fd::RawFd;
use std::time::Duration;

use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, POLLRDNORM, POLLWRNORM, c_ulong, pollfd};
use rustix::io::Errno;
use smallvec::SmallVec;

use crate::{Call, Result, Sleep, Step, kernel, table};

/// As `poll`.
pub fn poll(fds: &mut [pollfd], timeout: Option<Duration>, call: &mut Call) -> Result<Step<usize>> {
    poll_with(fds, None, timeout, call, |_, _| true)
}

/// A sleep also ends when `eventfd` is signalled. `is_news` is given each rsocket's index and its count of changes, and says
/// whether to report what holds for it.
pub fn poll_with(
    fds: &mut [pollfd],
    eventfd: Option<RawFd>,
    timeout: Option<Duration>,
    call: &mut Call,
    mut is_news: impl FnMut(usize, u64) -> bool,
) -> Result<Step<usize>> {
    let sockets: SmallVec<[_; 8]> = fds.iter().map(|entry| table::socket(entry.fd).ok()).collect();
    let others = fds.iter().zip(&sockets).filter(|(_, socket)| socket.is_none()).map(|(entry, _)| *entry);
    let mut others: SmallVec<[_; 8]> = others.collect();
    let (mut idle_since, mut will_sleep) = (None, others.len() == fds.len());
    loop {
        if !others.is_empty() {
            kernel::poll_now(&mut others)?;
        }
        let (mut answers, mut eventfds) = (others.iter(), Vec::new());
        for (index, (entry, socket)) in fds.iter_mut().zip(&sockets).enumerate() {
            let Some(socket) = socket else {
                entry.revents = answers.next().map_or(0, |answer| answer.revents);
                continue;
            };
            let inner = socket.refresh(will_sleep);
            let readiness = if is_news(index, socket.sleepers.changes()) { inner.readiness() } else { 0 };
            entry.revents = with_synonyms(readiness) & (entry.events | POLLERR | POLLHUP | POLLNVAL);
            if will_sleep {
                eventfds.push(socket.sleepers.join(call)?);
            }
        }
        let ready = fds.iter().filter(|entry| entry.revents != 0).count();
        if ready != 0 || call.left_of(timeout) == Some(Duration::ZERO) {
            return Ok(Step::Done(ready));
        }
        if will_sleep {
            eventfds.extend(eventfd);
            return Ok(Step::Sleep(Sleep::poll(eventfds, &others, call.left_of(timeout))));
        }
        will_sleep = call.has_polled_enough(&mut idle_since);
    }
}

fn with_synonyms(events: i16) -> i16 {
    events | if events & POLLIN == 0 { 0 } else { POLLRDNORM } | if events & POLLOUT == 0 { 0 } else { POLLWRNORM }
}

/// As `select`, for the descriptors below `count`. The sets are for reading, writing and exceptions, and may be empty.
pub fn select(
    count: usize,
    mut sets: [&mut [c_ulong]; 3],
    timeout: Option<Duration>,
    call: &mut Call,
) -> Result<Step<usize>> {
    const ASKED: [i16; 3] = [POLLIN, POLLOUT, POLLPRI];
    const ANSWERED: [i16; 3] = [POLLIN | POLLHUP | POLLERR, POLLOUT | POLLHUP | POLLERR, POLLPRI];
    let place = |fd: usize| (fd / c_ulong::BITS as usize, 1 << (fd % c_ulong::BITS as usize));
    let events = |(word, bit): (usize, c_ulong)| {
        sets.iter().zip(ASKED).filter(|(set, _)| set.get(word).is_some_and(|word| word & bit != 0)).map(|it| it.1).sum()
    };
    let all = (0..count).map(|fd| pollfd { fd: fd as RawFd, events: events(place(fd)), revents: 0 });
    let mut fds: Vec<_> = all.filter(|entry| entry.events != 0).collect();
    let answers =
        |entry: pollfd| (0..3).filter(move |&set| entry.events & ASKED[set] != 0 && entry.revents & ANSWERED[set] != 0);
    loop {
        if let sleep @ Step::Sleep(_) = poll(&mut fds, timeout, call)? {
            return Ok(sleep);
        }
        if fds.iter().any(|entry| entry.revents & POLLNVAL != 0) {
            return Err(Errno::BADF.into());
        }
        if fds.iter().all(|entry| entry.revents == 0) || fds.iter().any(|&entry| answers(entry).next().is_some()) {
            break;
        }
        // `poll` reports a hang-up unasked, which is no exception and would end every sleep.
        fds.retain(|entry| entry.revents == 0);
    }
    sets.iter_mut().for_each(|set| set.fill(0));
    let ready = fds.iter().flat_map(|&entry| answers(entry).map(move |set| (set, place(entry.fd as usize))));
    Ok(Step::Done(ready.map(|(set, (word, bit))| sets[set][word] |= bit).count()))
}
