//! rsockets, the sockets interface that librdmacm builds on RDMA.

use crate::failure::Error;
use crate::guard::OrMinusOne;

refuse! {
    Error::Engine(engine::Error::Unsupported("rsockets"));
    "RDMACM_1.0" OrMinusOne: rsocket, rbind, rlisten, raccept, rconnect, rshutdown, rclose, rpoll, rselect,
        rgetpeername, rgetsockname, rsetsockopt, rgetsockopt, rfcntl, riounmap;
    "RDMACM_1.0" OrMinusOne<isize>: rrecv, rrecvfrom, rrecvmsg, rsend, rsendto, rsendmsg, rread, rreadv, rwrite,
        rwritev, riomap, riowrite;
    "RDMACM_1.5" OrMinusOne: repoll_create, repoll_ctl, repoll_wait;
}
