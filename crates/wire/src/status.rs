//! Completion statuses and asynchronous events, numbered as in `verbs.h`.

use crate::code::codes;

codes! {
    /// How a work request ended.
    WcStatus {
        Success = 0, "IBV_WC_SUCCESS", c"success", "The request did what it asked.";
        LocalLength = 1, "IBV_WC_LOC_LEN_ERR", c"local length error",
            "A message did not fit: the receive was too short, or the send was longer than the transport allows.";
        LocalQpOperation = 2, "IBV_WC_LOC_QP_OP_ERR", c"local QP operation error",
            "The request does not suit the queue pair that it was posted to.";
        LocalEecOperation = 3, "IBV_WC_LOC_EEC_OP_ERR", c"local EE context operation error",
            "A fault of the reliable datagram transport, which verbs does not offer.";
        LocalProtection = 4, "IBV_WC_LOC_PROT_ERR", c"local protection error",
            "A scatter entry has a bad lkey, leaves its region, or names a region of another protection domain or without local write access.";
        Flushed = 5, "IBV_WC_WR_FLUSH_ERR", c"Work Request Flushed Error",
            "The queue pair was in the error state, so the request never ran. The cause is an earlier error or a disconnect.";
        WindowBind = 6, "IBV_WC_MW_BIND_ERR", c"memory management operation error",
            "A memory window could not be bound or invalidated.";
        BadResponse = 7, "IBV_WC_BAD_RESP_ERR", c"bad response error",
            "The peer answered with a packet that does not match the request.";
        LocalAccess = 8, "IBV_WC_LOC_ACCESS_ERR", c"local access error",
            "An incoming write with immediate data or send with invalidate named a key that does not allow it.";
        RemoteInvalidRequest = 9, "IBV_WC_REM_INV_REQ_ERR", c"remote invalid request error",
            "The peer refused the request: its receive was too short, an atomic was misaligned, or its queue pair does not allow the operation.";
        RemoteAccess = 10, "IBV_WC_REM_ACCESS_ERR", c"remote access error",
            "The peer refused the memory access: a bad rkey, a range outside the region, or a missing access flag.";
        RemoteOperation = 11, "IBV_WC_REM_OP_ERR", c"remote operation error",
            "The peer could not finish the request, usually because its receive named memory that it may not write.";
        RetryExceeded = 12, "IBV_WC_RETRY_EXC_ERR", c"transport retry counter exceeded",
            "The peer never answered: it ended, is not in RTR yet, or the queue-pair number, GID or PSN is wrong.";
        RnrRetryExceeded = 13, "IBV_WC_RNR_RETRY_EXC_ERR", c"RNR retry counter exceeded",
            "The peer had no receive posted for as long as rnr_retry allows. An rnr_retry of 7 waits for ever.";
        LocalRddViolation = 14, "IBV_WC_LOC_RDD_VIOL_ERR", c"local RDD violation error",
            "A fault of the reliable datagram transport, which verbs does not offer.";
        RemoteInvalidRdRequest = 15, "IBV_WC_REM_INV_RD_REQ_ERR", c"remote invalid RD request",
            "A fault of the reliable datagram transport, which verbs does not offer.";
        RemoteAbort = 16, "IBV_WC_REM_ABORT_ERR", c"aborted error", "The sender gave up a message that it had begun.";
        InvalidEecNumber = 17, "IBV_WC_INV_EECN_ERR", c"invalid EE context number",
            "A fault of the reliable datagram transport, which verbs does not offer.";
        InvalidEecState = 18, "IBV_WC_INV_EEC_STATE_ERR", c"invalid EE context state",
            "A fault of the reliable datagram transport, which verbs does not offer.";
        Fatal = 19, "IBV_WC_FATAL_ERR", c"fatal error", "The device failed.";
        ResponseTimeout = 20, "IBV_WC_RESP_TIMEOUT_ERR", c"response timeout error", "A management request got no answer in time.";
        General = 21, "IBV_WC_GENERAL_ERR", c"general error", "A failure that no other status describes.";
        TagMatching = 22, "IBV_WC_TM_ERR", c"TM error", "An operation on a card's tag-matching list failed.";
        TagRendezvous = 23, "IBV_WC_TM_RNDV_INCOMPLETE", c"TM software rendezvous",
            "A card matched a tag and left the transfer to the program.";
    }
}

codes! {
    /// What `ibv_get_async_event` reports.
    AsyncEventType {
        CqError = 0, "IBV_EVENT_CQ_ERR", c"CQ error",
            "A completion queue overflowed. Poll sooner, or make it as large as the queues that feed it.";
        QpFatal = 1, "IBV_EVENT_QP_FATAL", c"local work queue catastrophic error",
            "A queue pair went to the error state for a cause that no completion could report.";
        QpRequestError = 2, "IBV_EVENT_QP_REQ_ERR", c"invalid request local work queue error",
            "The peer sent a request that this queue pair cannot serve. It is now in the error state.";
        QpAccessError = 3, "IBV_EVENT_QP_ACCESS_ERR", c"local access violation work queue error",
            "The peer tried a memory access that its rkey does not allow. The queue pair is now in the error state.";
        Established = 4, "IBV_EVENT_COMM_EST", c"communication established",
            "The first message reached a queue pair that is still in RTR.";
        SendQueueDrained = 5, "IBV_EVENT_SQ_DRAINED", c"send queue drained",
            "A queue pair in SQD has finished every request that it had begun.";
        PathMigrated = 6, "IBV_EVENT_PATH_MIG", c"path migrated", "A connection moved to its alternate path.";
        PathMigrationError = 7, "IBV_EVENT_PATH_MIG_ERR", c"path migration request error",
            "A connection could not move to its alternate path.";
        DeviceFatal = 8, "IBV_EVENT_DEVICE_FATAL", c"local catastrophic error", "The device failed. Close it and open it again.";
        PortActive = 9, "IBV_EVENT_PORT_ACTIVE", c"port active", "The port came up.";
        PortError = 10, "IBV_EVENT_PORT_ERR", c"port error", "The port went down.";
        LidChange = 11, "IBV_EVENT_LID_CHANGE", c"LID change", "The subnet manager gave the port another LID.";
        PkeyChange = 12, "IBV_EVENT_PKEY_CHANGE", c"P_Key change", "The port's partition table changed.";
        SmChange = 13, "IBV_EVENT_SM_CHANGE", c"SM change", "Another subnet manager took over.";
        SrqError = 14, "IBV_EVENT_SRQ_ERR", c"SRQ catastrophic error", "A shared receive queue failed.";
        SrqLimitReached = 15, "IBV_EVENT_SRQ_LIMIT_REACHED", c"SRQ limit reached",
            "A shared receive queue holds fewer receives than its limit. Post more, then set the limit again.";
        LastWqeReached = 16, "IBV_EVENT_QP_LAST_WQE_REACHED", c"last WQE reached",
            "A queue pair in the error state will take no more receives from its shared receive queue.";
        ClientReregister = 17, "IBV_EVENT_CLIENT_REREGISTER", c"client reregistration",
            "The subnet manager asks programs to join their groups and register their services again.";
        GidChange = 18, "IBV_EVENT_GID_CHANGE", c"GID table change", "The port's GID table changed.";
        WqFatal = 19, "IBV_EVENT_WQ_FATAL", c"WQ fatal", "A work queue failed.";
        SpeedChange = 20, "IBV_EVENT_DEVICE_SPEED_CHANGE", c"device speed change", "The speed of one of the device's ports changed.";
    }
}
