//! Fork protection. A region follows its address and no page is pinned, so `fork` needs no preparation.

use std::ffi::{c_int, c_void};

use crate::guard::{OrErrno, OrZero, export};

const IBV_FORK_UNNEEDED: c_int = 2;

export! {
    "IBVERBS_1.1" fn ibv_fork_init() -> OrErrno {
        Ok(())
    }

    "IBVERBS_1.13" fn ibv_is_fork_initialized() -> OrZero<c_int> {
        Ok(IBV_FORK_UNNEEDED)
    }

    "IBVERBS_1.1" fn ibv_dontfork_range(_base: *mut c_void, _size: usize) -> OrErrno {
        Ok(())
    }

    "IBVERBS_1.1" fn ibv_dofork_range(_base: *mut c_void, _size: usize) -> OrErrno {
        Ok(())
    }
}
