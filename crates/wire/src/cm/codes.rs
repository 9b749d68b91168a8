//! Reject reasons, SIDR statuses and the RDMA CM's events.

use std::ffi::CStr;

use crate::code::{Code, codes};

codes! {
    /// Why a REJ was sent.
    RejectReason {
        NoQp = 1, "IB_CM_REJ_NO_QP", c"no queue pair available",
            "The peer has run out of queue pairs.";
        NoEec = 2, "IB_CM_REJ_NO_EEC", c"no EE context available",
            "A fault of the reliable datagram transport, which verbs does not offer.";
        NoResources = 3, "IB_CM_REJ_NO_RESOURCES", c"no resources available",
            "The peer lacks the resources for another connection.";
        Timeout = 4, "IB_CM_REJ_TIMEOUT", c"timeout",
            "The peer gave up before the handshake ended: it timed out, or its program destroyed the id.";
        Unsupported = 5, "IB_CM_REJ_UNSUPPORTED", c"unsupported request",
            "The peer does not offer what the request asks for.";
        InvalidCommId = 6, "IB_CM_REJ_INVALID_COMM_ID", c"invalid communication ID",
            "The peer does not know this connection, usually because it already gave it up.";
        InvalidCommInstance = 7, "IB_CM_REJ_INVALID_COMM_INSTANCE", c"invalid communication instance",
            "The IDs and the queue-pair number do not name one connection.";
        InvalidServiceId = 8, "IB_CM_REJ_INVALID_SERVICE_ID", c"invalid service ID",
            "Nobody listens on that address and port.";
        InvalidTransport = 9, "IB_CM_REJ_INVALID_TRANSPORT_TYPE", c"invalid transport type",
            "The listener does not serve this type of queue pair.";
        StaleConnection = 10, "IB_CM_REJ_STALE_CONN", c"stale connection",
            "The peer still has a connection to this queue-pair number, and is closing it. Try again.";
        NoRdc = 11, "IB_CM_REJ_RDC_NOT_EXIST", c"no such reliable datagram channel",
            "A fault of the reliable datagram transport, which verbs does not offer.";
        InvalidGid = 12, "IB_CM_REJ_INVALID_GID", c"invalid GID",
            "The peer does not accept the primary path's GID.";
        InvalidLid = 13, "IB_CM_REJ_INVALID_LID", c"invalid LID",
            "The peer does not accept the primary path's LID.";
        InvalidServiceLevel = 14, "IB_CM_REJ_INVALID_SL", c"invalid service level",
            "The peer does not accept the primary path's service level.";
        InvalidTrafficClass = 15, "IB_CM_REJ_INVALID_TRAFFIC_CLASS", c"invalid traffic class",
            "The peer does not accept the primary path's traffic class.";
        InvalidHopLimit = 16, "IB_CM_REJ_INVALID_HOP_LIMIT", c"invalid hop limit",
            "The peer does not accept the primary path's hop limit.";
        InvalidPacketRate = 17, "IB_CM_REJ_INVALID_PACKET_RATE", c"invalid packet rate",
            "The peer does not accept the primary path's packet rate.";
        InvalidAlternateGid = 18, "IB_CM_REJ_INVALID_ALT_GID", c"invalid alternate GID",
            "The peer does not accept the alternate path's GID.";
        InvalidAlternateLid = 19, "IB_CM_REJ_INVALID_ALT_LID", c"invalid alternate LID",
            "The peer does not accept the alternate path's LID.";
        InvalidAlternateServiceLevel = 20, "IB_CM_REJ_INVALID_ALT_SL", c"invalid alternate service level",
            "The peer does not accept the alternate path's service level.";
        InvalidAlternateTrafficClass = 21, "IB_CM_REJ_INVALID_ALT_TRAFFIC_CLASS", c"invalid alternate traffic class",
            "The peer does not accept the alternate path's traffic class.";
        InvalidAlternateHopLimit = 22, "IB_CM_REJ_INVALID_ALT_HOP_LIMIT", c"invalid alternate hop limit",
            "The peer does not accept the alternate path's hop limit.";
        InvalidAlternatePacketRate = 23, "IB_CM_REJ_INVALID_ALT_PACKET_RATE", c"invalid alternate packet rate",
            "The peer does not accept the alternate path's packet rate.";
        CmRedirect = 24, "IB_CM_REJ_PORT_CM_REDIRECT", c"port and CM redirection",
            "The peer wants the request sent to another connection manager.";
        PortRedirect = 25, "IB_CM_REJ_PORT_REDIRECT", c"port redirection",
            "The peer wants the connection made to another port.";
        InvalidMtu = 26, "IB_CM_REJ_INVALID_MTU", c"invalid path MTU",
            "The path's MTU is more than the peer's port carries.";
        ResponderResources = 27, "IB_CM_REJ_INSUFFICIENT_RESP_RESOURCES", c"insufficient responder resources",
            "The peer offers too few outstanding reads and atomics.";
        Consumer = 28, "IB_CM_REJ_CONSUMER_DEFINED", c"rejected by the peer's program",
            "The peer's program called rdma_reject, destroyed the id or ended. The private data may say why.";
        InvalidRnrRetry = 29, "IB_CM_REJ_INVALID_RNR_RETRY", c"invalid RNR retry count",
            "The peer does not accept the rnr_retry_count.";
        DuplicateCommId = 30, "IB_CM_REJ_DUPLICATE_LOCAL_COMM_ID", c"duplicate local communication ID",
            "The peer already has a connection under this side's ID.";
        InvalidClassVersion = 31, "IB_CM_REJ_INVALID_CLASS_VERSION", c"unsupported class version",
            "The peer speaks another version of the connection protocol.";
        InvalidFlowLabel = 32, "IB_CM_REJ_INVALID_FLOW_LABEL", c"invalid flow label",
            "The peer does not accept the primary path's flow label.";
        InvalidAlternateFlowLabel = 33, "IB_CM_REJ_INVALID_ALT_FLOW_LABEL", c"invalid alternate flow label",
            "The peer does not accept the alternate path's flow label.";
        VendorOption = 35, "IB_CM_REJ_VENDOR_OPTION_NOT_SUPPORTED", c"vendor option not supported",
            "The peer does not accept the enhanced connection establishment (ECE) options.";
    }
}

codes! {
    /// How a datagram service answered.
    SidrStatus {
        Success = 0, "IB_SIDR_SUCCESS", c"success",
            "The reply carries the service's queue-pair number and Q_Key.";
        Unsupported = 1, "IB_SIDR_UNSUPPORTED", c"service ID not supported",
            "Nobody listens on that address and port.";
        Rejected = 2, "IB_SIDR_REJECT", c"rejected by the peer's program",
            "The peer's program called rdma_reject, destroyed the id or ended.";
        NoQp = 3, "IB_SIDR_NO_QP", c"no queue pair available",
            "The service has no queue pair to offer.";
        Redirect = 4, "IB_SIDR_REDIRECT", c"redirection",
            "The peer wants the request sent elsewhere.";
        UnsupportedVersion = 5, "IB_SIDR_UNSUPPORTED_VERSION", c"unsupported class version",
            "The peer speaks another version of the connection protocol.";
    }
}

codes! {
    /// What `rdma_get_cm_event` reports.
    CmEventType {
        AddrResolved = 0, "RDMA_CM_EVENT_ADDR_RESOLVED", c"RDMA_CM_EVENT_ADDR_RESOLVED",
            "The destination has a device and a GID. Resolve the route next.";
        AddrError = 1, "RDMA_CM_EVENT_ADDR_ERROR", c"RDMA_CM_EVENT_ADDR_ERROR",
            "No device reaches the destination address.";
        RouteResolved = 2, "RDMA_CM_EVENT_ROUTE_RESOLVED", c"RDMA_CM_EVENT_ROUTE_RESOLVED",
            "The path is known. Connect next.";
        RouteError = 3, "RDMA_CM_EVENT_ROUTE_ERROR", c"RDMA_CM_EVENT_ROUTE_ERROR",
            "No path to the destination was found.";
        ConnectRequest = 4, "RDMA_CM_EVENT_CONNECT_REQUEST", c"RDMA_CM_EVENT_CONNECT_REQUEST",
            "A peer asks a listener for a connection. Accept or reject the new id.";
        ConnectResponse = 5, "RDMA_CM_EVENT_CONNECT_RESPONSE", c"RDMA_CM_EVENT_CONNECT_RESPONSE",
            "The peer accepted an id that has no queue pair. Ready your own, then call rdma_establish.";
        ConnectError = 6, "RDMA_CM_EVENT_CONNECT_ERROR", c"RDMA_CM_EVENT_CONNECT_ERROR",
            "The handshake failed on this side, usually while changing the queue pair's state.";
        Unreachable = 7, "RDMA_CM_EVENT_UNREACHABLE", c"RDMA_CM_EVENT_UNREACHABLE",
            "The peer never answered, or a datagram service refused. The status says which.";
        Rejected = 8, "RDMA_CM_EVENT_REJECTED", c"RDMA_CM_EVENT_REJECTED",
            "The peer refused the connection. The status is the reason: 8 if nobody listens, 28 if its program refused.";
        Established = 9, "RDMA_CM_EVENT_ESTABLISHED", c"RDMA_CM_EVENT_ESTABLISHED",
            "The connection is ready, or the datagram service's address is known.";
        Disconnected = 10, "RDMA_CM_EVENT_DISCONNECTED", c"RDMA_CM_EVENT_DISCONNECTED",
            "One side disconnected, or the peer's process ended.";
        DeviceRemoval = 11, "RDMA_CM_EVENT_DEVICE_REMOVAL", c"RDMA_CM_EVENT_DEVICE_REMOVAL",
            "The device is going away. Destroy the id.";
        MulticastJoin = 12, "RDMA_CM_EVENT_MULTICAST_JOIN", c"RDMA_CM_EVENT_MULTICAST_JOIN",
            "The id joined a multicast group.";
        MulticastError = 13, "RDMA_CM_EVENT_MULTICAST_ERROR", c"RDMA_CM_EVENT_MULTICAST_ERROR",
            "The id could not join a multicast group, or lost it.";
        AddrChange = 14, "RDMA_CM_EVENT_ADDR_CHANGE", c"RDMA_CM_EVENT_ADDR_CHANGE",
            "The id's network interface changed its hardware address.";
        TimewaitExit = 15, "RDMA_CM_EVENT_TIMEWAIT_EXIT", c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
            "Late packets of a closed connection have had time to vanish. Its queue pair may be used again.";
        AddrinfoResolved = 16, "RDMA_CM_EVENT_ADDRINFO_RESOLVED", c"RDMA_CM_EVENT_ADDRINFO_RESOLVED",
            "rdma_resolve_addrinfo finished. Call rdma_query_addrinfo.";
        AddrinfoError = 17, "RDMA_CM_EVENT_ADDRINFO_ERROR", c"RDMA_CM_EVENT_ADDRINFO_ERROR",
            "rdma_resolve_addrinfo failed.";
        User = 18, "RDMA_CM_EVENT_USER", c"RDMA_CM_EVENT_USER",
            "The program itself wrote this event with rdma_write_cm_event.";
        Internal = 19, "RDMA_CM_EVENT_INTERNAL", c"RDMA_CM_EVENT_INTERNAL",
            "An event that the library keeps to itself.";
    }
}

/// Whose numbers the status of a rejection uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CmTransport {
    /// InfiniBand and RoCE: a [`RejectReason`].
    InfiniBand,
    /// A negative errno value.
    Iwarp,
}

/// A few words for the status of `RDMA_CM_EVENT_REJECTED`.
pub fn reject_text(transport: CmTransport, reason: i32) -> &'static CStr {
    const ECONNRESET: i32 = 104;
    const ETIMEDOUT: i32 = 110;
    const ECONNREFUSED: i32 = 111;

    let text = match transport {
        CmTransport::InfiniBand => u32::try_from(reason).ok().and_then(RejectReason::from_number).map(Code::label),
        CmTransport::Iwarp => match reason.wrapping_neg() {
            ECONNRESET => Some(c"connection reset by the peer"),
            ETIMEDOUT => Some(c"no MPA reply in time"),
            ECONNREFUSED => Some(c"refused by the peer"),
            _ => None,
        },
    };
    text.unwrap_or(c"unknown reason")
}

#[cfg(test)]
mod tests {
    use super::CmTransport::{InfiniBand, Iwarp};
    use super::*;

    #[test]
    fn a_reason_is_read_by_its_transport() {
        assert_eq!(reject_text(InfiniBand, 8), c"invalid service ID");
        assert_eq!(reject_text(InfiniBand, 28), c"rejected by the peer's program");
        assert_eq!(reject_text(Iwarp, -111), c"refused by the peer");
        for (transport, reason) in [(InfiniBand, -111), (InfiniBand, 34), (Iwarp, 8), (Iwarp, i32::MIN)] {
            assert_eq!(reject_text(transport, reason), c"unknown reason");
        }
    }
}
