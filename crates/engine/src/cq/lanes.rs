//! What other processes have put in a queue's lanes becomes completions. They are collected into its private queue, or
//! go straight to the program when there is one busy lane and nothing older.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::*;

use shm::{Entry, Lane, LaneReader, MAX_LANE_SLOTS, MAX_PROCESSES, Place, ProcessId, Receives};
use smallvec::SmallVec;
use sys::{Backoff, Direction, Span};
use verbs::limits::MAX_QP;
use verbs::{Completion, CompletionFlags};
use wire::{Code, Qpn, WcStatus};

use super::{CompletionQueue, Inner};
use crate::report::report;

/// A lane is no longer polled after this many polls have found nothing in it.
const IDLE_POLLS: u32 = 4096;

/// The receive queue of the last entry, which is usually the next one's too.
type LastQueue<'a> = Option<(usize, Receives<'a>)>;

impl CompletionQueue {
    /// Hands over up to `most` completions from the one busy lane. `None` if the private queue must be used, as it is
    /// also for whatever follows a failure.
    #[inline(always)]
    pub(super) fn take_directly(
        &self,
        inner: &mut Inner,
        most: usize,
        take: &mut impl FnMut(usize, &Completion),
    ) -> Option<usize> {
        let [(process, idle)] = &mut inner.active[..] else { return None };
        if !inner.entries.is_empty() || inner.overrun || self.live.needs_scan.load(Acquire) != 0 {
            return None;
        }
        let (lane, most) = (self.process.arena.lane_of(&self.live, *process)?, most.min(MAX_LANE_SLOTS) as u32);
        if inner.run < most {
            inner.pace.wait();
        }
        if !lane.expect_entry() {
            inner.run = 0;
            // The general path stops polling a lane that stays idle.
            return ((*idle + 1) % IDLE_POLLS != 0).then(|| *idle += 1).map(|()| 0);
        }
        *idle = 0;
        self.take_run(lane, inner, most, take)
    }

    #[inline(never)]
    fn take_run(
        &self,
        lane: Lane<'_>,
        inner: &mut Inner,
        most: u32,
        take: &mut impl FnMut(usize, &Completion),
    ) -> Option<usize> {
        let reader = lane.read(&*self.process)?;
        if inner.run < most {
            inner.run = reader.measure_run(most);
            inner.pace.note_batch(inner.run as usize);
        }
        let mut count = 0;
        self.receive_run(
            &reader,
            (inner.run, most),
            #[inline(always)]
            |completion| {
                let succeeded = completion.status == WcStatus::Success;
                if succeeded {
                    take(count, &completion);
                    count += 1;
                } else {
                    inner.entries.push_back(completion);
                }
                succeeded
            },
        );
        inner.run = inner.run.saturating_sub(count as u32);
        Some(count)
    }

    /// Moves everything that has arrived into the private queue. False if a lane was left for later, because a stopped
    /// process is settling it.
    ///
    /// The program has not asked for these, and may have unmapped buffers that it will never poll for, so the kernel
    /// places their payload. That takes a system call each.
    pub(super) fn collect_unasked(&self, inner: &mut Inner) -> bool {
        self.collect(inner, usize::MAX, |reader| reader.settle(|entry| self.process.place_by_kernel(entry)))
    }

    /// As [`Self::collect_unasked`], for the program's own poll. Each lane gives at least `enough`, if it has that many.
    #[inline(always)]
    pub(super) fn collect_for_poll(&self, inner: &mut Inner, enough: usize) -> bool {
        self.collect(inner, enough, |_| ())
    }

    /// What waits in the lanes counts against the size too, but stays there unless the queue overflows.
    pub(super) fn look_for_overrun(&self, inner: &mut Inner) {
        if self.live.needs_scan.load(Acquire) != 0 {
            self.scan_lanes(inner);
        }
        let lanes = inner.active.iter().filter_map(|&(process, _)| self.process.arena.lane_of(&self.live, process));
        if !self.options.ignore_overrun
            && inner.entries.len() + lanes.map(|lane| lane.waiting() as usize).sum::<usize>() > inner.size as usize
        {
            self.collect_unasked(inner);
        }
    }

    /// `prepare` sees each lane before its entries are taken.
    #[inline(always)]
    fn collect(&self, inner: &mut Inner, enough: usize, prepare: impl Fn(&LaneReader<'_>) + Copy) -> bool {
        let (own, live, before) = (&*self.process, &*self.live, inner.entries.len());
        if live.needs_scan.load(Acquire) != 0 {
            self.scan_lanes(inner);
        }
        inner.run = 0;
        let Inner { active, entries, .. } = inner;
        let mut complete = true;
        let mut index = 0;
        while let Some((process, idle)) = active.get_mut(index) {
            let stays_active = match own.arena.lane_of(live, *process) {
                None => false,
                Some(lane) if lane.expect_entry() => {
                    *idle = 0;
                    complete &= self.collect_lane(lane, entries, enough, prepare);
                    true
                }
                Some(lane) => {
                    *idle += 1;
                    *idle % IDLE_POLLS != 0 || !lane.deactivate(own)
                }
            };
            if stays_active {
                index += 1;
            } else {
                active.swap_remove(index);
            }
        }
        if entries.len() != before && entries.len() > inner.size as usize {
            self.overflow(inner);
        }
        inner.batch = inner.entries.len();
        complete
    }

    #[inline(never)]
    fn collect_lane(
        &self,
        lane: Lane<'_>,
        entries: &mut VecDeque<Completion>,
        enough: usize,
        prepare: impl Fn(&LaneReader<'_>),
    ) -> bool {
        self.live.holds_unpolled.value.store(1, Relaxed);
        let Some(reader) = lane.read(&*self.process) else {
            return false;
        };
        let run = reader.measure_run(enough.try_into().unwrap_or(u32::MAX));
        prepare(&reader);
        self.receive_run(
            &reader,
            (run, run),
            #[inline(always)]
            |completion| {
                entries.push_back(completion);
                true
            },
        );
        true
    }

    /// Finishes up to `most` receives of a run, for as long as `deliver` wants more.
    #[inline(always)]
    fn receive_run(
        &self,
        reader: &LaneReader<'_>,
        (run, most): (u32, u32),
        mut deliver: impl FnMut(Completion) -> bool,
    ) {
        let (mut last, off_subnet) = (None, self.process.node.is_none());
        reader.consume(
            run,
            most,
            #[inline(always)]
            |entry, unsettled| {
                if unsettled
                    && off_subnet
                    && let Some(completion) = self.receive_in_line(entry, &mut last)
                {
                    deliver(completion)
                } else {
                    self.receive(entry, unsettled).is_none_or(&mut deliver)
                }
            },
        );
    }

    /// As [`Self::receive`], for a message in the entry's own line and an ordinary buffer. Otherwise nothing happens.
    #[inline(always)]
    fn receive_in_line<'a>(&'a self, entry: Entry<'_>, last: &mut LastQueue<'a>) -> Option<Completion> {
        let (place, (arrival, payload)) = (entry.place(), entry.in_line()?);
        if last.as_ref().is_none_or(|(queue, _)| *queue != place.queue) {
            *last = Some((place.queue, self.process.arena.receives(place.queue)?));
        }
        let receives = &last.as_ref()?.1;
        let receive = receives.at(place.slot);
        let id = receive.id();
        self.process.plain_buffer(receives, &receive, arrival.length)?.fill(payload);
        receives.prefetch_after(&receive);
        receives.release(&receive, place.queue >= MAX_QP);
        Some(arrival.completion(id, WcStatus::Success))
    }

    #[cold]
    fn scan_lanes(&self, inner: &mut Inner) {
        self.live.needs_scan.store(0, SeqCst);
        for process in self.live.newly_active.drain() {
            if inner.active.iter().all(|&(known, _)| known != process) {
                inner.active.push((process, 0));
            }
        }
    }

    /// Finishes one receive: places its payload if that is still owed, and frees its slot.
    #[inline(never)]
    fn receive(&self, entry: Entry<'_>, unsettled: bool) -> Option<Completion> {
        let (place, arrival) = (entry.place(), entry.arrival());
        let receives = self.process.arena.receives(place.queue)?;
        let (receive, mut status) = (receives.at(place.slot), arrival.status);
        if unsettled && let Some(payload) = entry.payload() {
            match self.process.plain_buffer(&receives, &receive, payload.len() as u32) {
                Some(buffer) => buffer.fill(payload),
                None => status = self.scatter(place, payload, arrival.qpn),
            }
        }
        receives.prefetch_after(&receive);
        let mut completion = arrival.completion(receive.id(), status);
        if self.process.node.is_some() {
            self.process.set_origin(&mut completion);
        }
        // A datagram queue's slots are freed by the wire too.
        receives.release(&receive, place.queue >= MAX_QP || arrival.flags.contains(CompletionFlags::GRH));
        Some(completion)
    }

    #[inline(never)]
    fn scatter(&self, place: Place, payload: Span<'_>, qpn: Qpn) -> WcStatus {
        let Some(receives) = self.process.arena.receives(place.queue) else { return WcStatus::General };
        match self.process.own.scatter(receives.domain, receives.at(place.slot).list(), 0, payload.len() as u32) {
            Ok(buffers) if buffers.transfer(&self.process, Direction::ToPeer, &[payload]).is_ok() => {
                return WcStatus::Success;
            }
            Ok(_) => {}
            Err(reason) => report(
                WcStatus::LocalProtection.name(),
                format_args!("QP {qpn}: a message arrived as its region was deregistered: {reason}"),
            ),
        }
        WcStatus::LocalProtection
    }

    /// Waits for the messages under way, whose writers may have seen the queue unarmed. Giving up would
    /// take an event with no completion, which programs that poll once for each event do not survive.
    pub(super) fn wait_for_writers(&self) {
        let mut inner = self.inner.lock();
        if self.live.needs_scan.load(SeqCst) != 0 {
            self.look_for_overrun(&mut inner);
        }
        let is_writing = |&process: &usize| {
            self.process.arena.lane_of(&self.live, process).is_some_and(|lane| lane.is_being_written())
        };
        let writers: SmallVec<[_; 4]> = inner.active.iter().map(|&(process, _)| process).filter(is_writing).collect();
        // Other threads go on polling while a writer is stopped.
        drop(inner);
        writers.into_iter().for_each(|process| _ = self.wait_for_writer(process, true));
    }

    /// Waits for a message that this process is writing under its lane's lock alone. Unless `patient`, gives up if it
    /// is stopped.
    pub(crate) fn wait_for_writer(&self, process: usize, patient: bool) -> bool {
        let mut backoff = Backoff::default();
        while self.process.arena.lane_of(&self.live, process).is_some_and(|lane| !lane.wait_for_writer(&*self.process))
        {
            if !patient {
                return false;
            }
            backoff.wait();
        }
        true
    }

    /// Collects everything that has arrived. Unless `patient`, gives up on a stopped process that holds a lane.
    pub(crate) fn drain_lanes(&self, patient: bool) -> bool {
        let mut backoff = Backoff::default();
        loop {
            let mut inner = self.inner.lock();
            if inner.block.is_none() || self.collect_unasked(&mut inner) {
                return true;
            } else if !patient {
                return false;
            }
            drop(inner);
            backoff.wait();
        }
    }

    /// Frees the lanes of processes that have ended. One that was `interrupted` may also have owed an event.
    pub(crate) fn recover(&self, has_ended: impl Fn(ProcessId) -> bool, interrupted: bool) {
        let mut inner = self.inner.lock();
        if inner.block.is_none() {
            return;
        }
        let lanes =
            (0..MAX_PROCESSES).filter_map(|process| Some((process, self.process.arena.lane_of(&self.live, process)?)));
        for (process, lane) in lanes.filter(|(_, lane)| has_ended(lane.writer())) {
            let interrupted = interrupted || lane.is_being_written();
            self.collect_unasked(&mut inner);
            lane.close(&*self.process, &self.live, process, |writer| !has_ended(writer));
            if let Some(channel) =
                self.options.channel.as_ref().filter(|_| interrupted && self.expects_event.load(SeqCst))
            {
                let events = &self.live.events;
                let lost = if events.is_armed() {
                    !inner.entries.is_empty() && events.disarm(true)
                } else {
                    !channel.fd.is_readable()
                };
                if lost {
                    self.process.arena.record_event(self.slot, &self.live);
                }
                channel.recover_events();
            }
        }
    }
}
