//! What the engine needs from the kernel and the processor, behind safe interfaces.

mod arch;
mod blocked;
mod c_thread;
mod clock;
mod credentials;
pub mod cuda;
mod descriptor;
mod doorbell;
pub mod epoll;
mod file_window;
mod fork;
mod latest;
mod life;
mod lock;
mod mapped_files;
mod mappings;
mod modules;
pub mod network;
mod orphans;
mod patch;
mod peer_memory;
#[doc(hidden)]
pub mod per_thread;
pub mod pins;
mod probe;
mod pthread;
pub mod reserve;
mod revocable;
mod shared;
mod span;
mod spawn;
mod stack;
mod tasks;
pub mod tcp;
mod threads;
pub mod udp;
mod valgrind;
mod zone;

pub use arch::{first_opcode, prefetch_address_for_write, system_call, thread_tag};
pub use blocked::Blocked;
pub use c_thread::{DeferredCancellation, set_errno, uncancellable};
pub use clock::clock;
pub use credentials::{peer_credentials, peer_user};
pub use descriptor::{
    Descriptor, ParentOnly, Poller, above_standard_streams, avoiding_standard_streams, trust_descriptors,
    with_own_descriptors,
};
pub use doorbell::Doorbell;
pub use file_window::{FileWindow, Scratch};
pub use fork::{Generation, PerProcess, at_exit, exit_at_once, on_exit};
pub use latest::{Latest, Reading};
pub use life::LifeSign;
pub use lock::{Backoff, Lock, LockGuard, Unpoisoned};
pub use mapped_files::note_mapped_file;
pub use mappings::{Backing, FileId, Inspection, Mappings, RangeFault, SharedPart, keeps_files_in_memory};
pub use modules::module_at;
pub use orphans::{AGENT_NAME, adopts_orphans, has_only_agents_as_children, waits_only_for_agents};
pub use patch::redirect;
pub use peer_memory::{Direction, Extent, Guard, PeerMemory, is_stopped, process_state};
pub use per_thread::PerThread;
pub use probe::{fault_in, is_mapped, prefault};
pub use pthread::JoinHandle;
pub use revocable::{Revocable, Revoked, are_stores_revocable};
pub use rustix::param::page_size;
pub use shared::{
    Part, Segment, Shared, SharedBytes, file_size_limit, prefetch, prefetch_for_write, release_pages, release_vector,
    sealed_file, view,
};
pub use span::{MAX_PIECES, Span, copy, last_word_length};
pub use spawn::{close_inherited_descriptors, spawn_detached};
pub use stack::with_enough_stack;
pub use tasks::{ask_for_short_slices, program_threads, sleeps_on};
pub use threads::{Starting, spawn_thread, spawn_thread_and_wait};
pub use valgrind::is_under_valgrind;
pub use zone::{WINDOW_UNIT, Zone, ZoneFile};
