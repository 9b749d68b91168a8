//! What `fi_getinfo` advertises, and the calls enforce.

pub const MAX_MESSAGE: usize = engine::limits::MAX_MESSAGE as usize;
/// The longest message that is sent eagerly, without a rendezvous. It is also the inject size.
pub const MAX_EAGER: usize = 4096;
/// Pieces of one operation's local memory, and of its remote memory.
pub const MAX_PIECES: usize = 4;
/// The target of one atomic operation, in bytes.
pub const MAX_ATOMIC: usize = 1024;
/// The most unfinished transmits of one endpoint, and the most steps queued on one connection. Announced
/// sends do not count, as they may wait for a receive that is posted only after a later send has arrived.
pub const MAX_TRANSMITS: usize = 1 << 14;
pub const MAX_BACKLOG: usize = 1 << 10;
pub const MAX_RECEIVES: usize = 1 << 16;
/// The memory that an endpoint spends on messages without a receive, before it has their senders keep the data.
pub const MAX_UNEXPECTED: usize = 32 << 20;
/// A completion queue holds at least this many entries, whatever size it was opened with, before work is turned away.
pub const MIN_COMPLETIONS: usize = 1 << 16;
/// Events that a program has written to one queue.
pub const MAX_WRITTEN_EVENTS: usize = 1 << 16;
/// Of each of endpoints, completion queues and counters in a domain.
pub const MAX_OBJECTS: usize = 1 << 14;
/// Of each of transmit and receive contexts in a scalable endpoint.
pub const MAX_CONTEXTS: usize = 256;
pub const MAX_ADDRESSES: usize = 1 << 20;
/// Connections and long messages need regions too.
pub const MAX_REGIONS: usize = engine::limits::MAX_MR / 2;
/// What a connect, an accept or a reject can carry. Two bytes of the request are ours.
pub const MAX_CONNECTION_DATA: usize = wire::cm::limit::CONNECT - 2;
