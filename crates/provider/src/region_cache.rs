//! Keeps regions on the buffers that a program uses again and again.
//!
//! Only the kernel may touch a buffer of which nothing is known. Once its mapping has been checked, the engine copies it
//! without a system call, and on one host both processes copy at once. The regions are paged on demand and follow their
//! addresses, so one whose pages have gone is slow but never wrong.
//!
//! A source stays readable by its rkey between operations. That key is random, and only peers on this host are told it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use engine::{Access, OwnedRegion};

use crate::domain::Device;
use crate::memory::Buffer;

/// When it has seen this many buffers, it forgets them all. Those that are still in use soon earn their regions again.
const MAX_BUFFERS: usize = 4096;
/// What a region saves in one operation: a system call, and a nanosecond for this many bytes.
const SYSTEM_CALL: Duration = Duration::from_micros(1);
const BYTES_PER_NANOSECOND: u64 = 32;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Use {
    Source,
    Sink,
}

/// A region that an operation holds until it completes.
pub enum Held {
    Own(OwnedRegion),
    Cached(Arc<OwnedRegion>),
}

impl std::ops::Deref for Held {
    type Target = OwnedRegion;

    fn deref(&self) -> &OwnedRegion {
        match self {
            Self::Own(region) => region,
            Self::Cached(region) => region,
        }
    }
}

enum Known {
    /// What a region would have saved so far.
    Seen(Duration),
    Registered(Arc<OwnedRegion>),
}

#[derive(Default)]
pub struct RegionCache {
    buffers: HashMap<(Buffer, Use), Known>,
    /// How long a registration takes. That differs a hundredfold between kernels.
    cost: Duration,
}

impl RegionCache {
    /// Counts one use of a buffer. It gets a region once that would have paid for itself.
    pub fn region(&mut self, device: &Device, buffer: Buffer, usage: Use) -> Option<Held> {
        if self.buffers.len() >= MAX_BUFFERS.min(device.settings.limits.mr / 8) {
            sys::with_enough_stack(|| self.buffers.clear());
        }
        // Short buffers that move about in an array then share regions.
        let (length, buffer) = (buffer.len() as u64, buffer.pages());
        let known = self.buffers.entry((buffer, usage)).or_insert(Known::Seen(Duration::ZERO));
        match known {
            Known::Registered(region) if region.is_plain() => return Some(Held::Cached(region.clone())),
            Known::Seen(saved) if *saved <= self.cost => {
                *saved += SYSTEM_CALL + Duration::from_nanos(length / BYTES_PER_NANOSECOND);
            }
            Known::Seen(_) => {
                let (began, access) =
                    (Instant::now(), if usage == Use::Sink { Access::LOCAL_WRITE } else { Access::REMOTE_READ });
                let (memory, start) = (buffer.memory(), buffer.address() as u64);
                let region = sys::with_enough_stack(|| {
                    OwnedRegion::new(&device.domain, memory, start, access | Access::ON_DEMAND)
                });
                // It rises in steps, as the thread may have been held up this once.
                self.cost = began.elapsed().min(2 * self.cost + SYSTEM_CALL);
                *known = region.map_or(Known::Seen(Duration::ZERO), |region| Known::Registered(Arc::new(region)));
            }
            Known::Registered(_) => sys::with_enough_stack(|| *known = Known::Seen(Duration::ZERO)),
        }
        None
    }
}
