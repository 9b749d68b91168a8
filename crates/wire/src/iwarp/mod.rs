//! iWARP's formats: MPA (RFC 5044 and 6581), DDP (RFC 5041) and RDMAP (RFC 5040 and 7306).

mod fpdu;
mod segment;
mod startup;
mod terminate;

pub use fpdu::{Crc, LENGTH_BYTES, MAX_PAYLOAD, fpdu_bytes, open_fpdu};
pub use segment::{AtomicOperation, Header, Message, Queue, Segment};
pub use startup::{Enhanced, Frame, FrameError, Readiness, Role};
pub use terminate::{Cause, Terminate};
