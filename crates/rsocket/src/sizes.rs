//! The sizes of a socket's queues and buffers, and the defaults that an administrator may set.

use std::sync::LazyLock;
use std::time::Duration;

use engine::limits::MAX_INLINE;

use crate::protocol::round_mappings;

const DIRECTORY: &str = "/etc/rdma/rsocket";

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub send_buffer: u32,
    pub receive_buffer: u32,
    pub send_queue: u32,
    pub receive_queue: u32,
    pub inline: u32,
    pub mappings: u32,
}

fn configured(name: &str, otherwise: u32) -> u32 {
    let text = std::fs::read_to_string(format!("{DIRECTORY}/{name}"));
    text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(otherwise)
}

impl Sizes {
    pub fn defaults() -> Self {
        static DEFAULTS: LazyLock<Sizes> = LazyLock::new(|| Sizes {
            send_buffer: configured("wmem_default", 128 << 10),
            receive_buffer: configured("mem_default", 128 << 10),
            send_queue: configured("sqsize_default", 384),
            receive_queue: configured("rqsize_default", 384),
            inline: configured("inline_default", 64),
            mappings: configured("iomap_size", 0),
        });
        DEFAULTS.within_limits()
    }

    pub fn within_limits(self) -> Self {
        // The receive buffer is lent in two equal halves.
        let buffer = |bytes: u32| bytes.clamp(4096, 1 << 28).next_multiple_of(2);
        let queue = |requests: u32| requests.clamp(16, 16384);
        Self {
            send_buffer: buffer(self.send_buffer),
            receive_buffer: buffer(self.receive_buffer),
            send_queue: queue(self.send_queue),
            receive_queue: queue(self.receive_queue),
            inline: self.inline.min(MAX_INLINE),
            mappings: round_mappings(self.mappings).into(),
        }
    }
}

/// How long a call polls before it sleeps. The default covers the time that a sleeping peer takes to wake and answer.
pub fn polling_time() -> Duration {
    static MICROSECONDS: LazyLock<u32> = LazyLock::new(|| configured("polling_time", 50));
    Duration::from_micros((*MICROSECONDS).into())
}
