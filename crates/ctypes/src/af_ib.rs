//! The socket address that is a GID and a service ID.

use super::*;

c_types! {
    headers "infiniband/ib.h";

    struct ib_addr {
        ib_u: ibv_gid,
    }

    struct sockaddr_ib {
        sib_family: u16,
        sib_pkey: u16,
        sib_flowinfo: u32,
        sib_addr: ib_addr,
        sib_sid: u64,
        sib_sid_mask: u64,
        sib_scope_id: u64,
    }
}
