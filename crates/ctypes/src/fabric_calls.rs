//! The tables that libfabric's inline functions call through.

use super::*;

/// A function of any type.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Function(pub *const c_void);

// SAFETY: code is neither written nor freed.
unsafe impl Sync for Function {}

c_types! {
    headers "rdma/fi_atomic.h", "rdma/fi_cm.h", "rdma/fi_collective.h", "rdma/fi_tagged.h";

    struct fi_ops {
        size: usize,
        close: Function,
        bind: Function,
        control: Function,
        ops_open: Function,
        tostr: Function,
        ops_set: Function,
    }

    struct fi_ops_fabric {
        size: usize,
        domain: Function,
        passive_ep: Function,
        eq_open: Function,
        wait_open: Function,
        trywait: Function,
        domain2: Function,
    }

    struct fi_ops_domain {
        size: usize,
        av_open: Function,
        cq_open: Function,
        endpoint: Function,
        scalable_ep: Function,
        cntr_open: Function,
        poll_open: Function,
        stx_ctx: Function,
        srx_ctx: Function,
        query_atomic: Function,
        query_collective: Function,
        endpoint2: Function,
    }

    struct fi_ops_mr {
        size: usize,
        reg: Function,
        regv: Function,
        regattr: Function,
    }

    struct fi_ops_av {
        size: usize,
        insert: Function,
        insertsvc: Function,
        insertsym: Function,
        remove: Function,
        lookup: Function,
        straddr: Function,
        av_set: Function,
    }

    struct fi_ops_eq {
        size: usize,
        read: Function,
        readerr: Function,
        write: Function,
        sread: Function,
        strerror: Function,
    }

    struct fi_ops_cq {
        size: usize,
        read: Function,
        readfrom: Function,
        readerr: Function,
        sread: Function,
        sreadfrom: Function,
        signal: Function,
        strerror: Function,
    }

    struct fi_ops_cntr {
        size: usize,
        read: Function,
        readerr: Function,
        add: Function,
        set: Function,
        wait: Function,
        adderr: Function,
        seterr: Function,
    }

    struct fi_ops_ep {
        size: usize,
        cancel: Function,
        getopt: Function,
        setopt: Function,
        tx_ctx: Function,
        rx_ctx: Function,
        rx_size_left: Function,
        tx_size_left: Function,
    }

    struct fi_ops_cm {
        size: usize,
        setname: Function,
        getname: Function,
        getpeer: Function,
        connect: Function,
        listen: Function,
        accept: Function,
        reject: Function,
        shutdown: Function,
        join: Function,
    }

    struct fi_ops_msg {
        size: usize,
        recv: Function,
        recvv: Function,
        recvmsg: Function,
        send: Function,
        sendv: Function,
        sendmsg: Function,
        inject: Function,
        senddata: Function,
        injectdata: Function,
    }

    struct fi_ops_tagged {
        size: usize,
        recv: Function,
        recvv: Function,
        recvmsg: Function,
        send: Function,
        sendv: Function,
        sendmsg: Function,
        inject: Function,
        senddata: Function,
        injectdata: Function,
    }

    struct fi_ops_rma {
        size: usize,
        read: Function,
        readv: Function,
        readmsg: Function,
        write: Function,
        writev: Function,
        writemsg: Function,
        inject: Function,
        writedata: Function,
        injectdata: Function,
    }

    struct fi_ops_atomic {
        size: usize,
        write: Function,
        writev: Function,
        writemsg: Function,
        inject: Function,
        readwrite: Function,
        readwritev: Function,
        readwritemsg: Function,
        compwrite: Function,
        compwritev: Function,
        compwritemsg: Function,
        writevalid: Function,
        readwritevalid: Function,
        compwritevalid: Function,
    }

    struct fi_ops_collective {
        size: usize,
        barrier: Function,
        broadcast: Function,
        alltoall: Function,
        allreduce: Function,
        allgather: Function,
        reduce_scatter: Function,
        reduce: Function,
        scatter: Function,
        gather: Function,
        msg: Function,
        barrier2: Function,
    }
}
