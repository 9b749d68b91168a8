//! Queue-pair states and types, and the table of which attributes each change of state needs and takes.

use std::fmt;

use crate::{Invalid, Mask};

/// `enum ibv_qp_state`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum QpState {
    #[default]
    Reset,
    Init,
    Rtr,
    Rts,
    Sqd,
    Sqe,
    Err,
}

impl QpState {
    #[inline]
    pub fn from_number(number: u32) -> Option<Self> {
        const ALL: [QpState; 7] =
            [QpState::Reset, QpState::Init, QpState::Rtr, QpState::Rts, QpState::Sqd, QpState::Sqe, QpState::Err];
        ALL.get(number as usize).copied()
    }

    #[inline]
    pub fn receives(self) -> bool {
        matches!(self, Self::Rtr | Self::Rts | Self::Sqd | Self::Sqe)
    }
}

impl fmt::Display for QpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][*self as usize])
    }
}

/// `enum ibv_qp_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Rc = 2,
    Uc = 3,
    Ud = 4,
    XrcSend = 9,
    XrcReceive = 10,
}

impl Transport {
    #[inline]
    pub fn from_number(number: u32) -> Option<Self> {
        [Self::Rc, Self::Uc, Self::Ud, Self::XrcSend, Self::XrcReceive]
            .into_iter()
            .find(|&transport| transport as u32 == number)
    }

    #[inline]
    pub fn is_reliable(self) -> bool {
        !matches!(self, Self::Uc | Self::Ud)
    }

    /// The type that its requests must meet.
    #[inline]
    pub fn counterpart(self) -> Self {
        if self == Self::XrcSend { Self::XrcReceive } else { self }
    }

    /// The attributes that mean something to this type.
    pub fn attributes(self) -> Mask {
        let connected = Mask::all() - Mask::QKEY;
        let responder = Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
        let requester = Mask::MAX_QP_RD_ATOMIC | Mask::RETRY_CNT | Mask::RNR_RETRY;
        match self {
            Self::Rc => connected,
            Self::XrcSend => connected - responder,
            Self::XrcReceive => connected - requester,
            Self::Uc => connected - responder - requester - Mask::TIMEOUT,
            Self::Ud => {
                Mask::STATE
                    | Mask::CUR_STATE
                    | Mask::EN_SQD_ASYNC_NOTIFY
                    | Mask::PKEY_INDEX
                    | Mask::PORT
                    | Mask::QKEY
                    | Mask::SQ_PSN
            }
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rc => "RC",
            Self::Uc => "UC",
            Self::Ud => "UD",
            Self::XrcSend => "XRC_SEND",
            Self::XrcReceive => "XRC_RECV",
        })
    }
}

/// The required and the optional attributes of a transition, for all types at once.
fn rule(from: QpState, to: QpState) -> Option<(Mask, Mask)> {
    use QpState::*;
    let none = Mask::empty();
    let placement = Mask::PKEY_INDEX | Mask::PORT | Mask::QKEY | Mask::ACCESS_FLAGS;
    let responder = Mask::AV | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
    let requester = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC;
    let migration = Mask::ALT_PATH | Mask::PATH_MIG_STATE;
    let resuming = Mask::CUR_STATE | Mask::QKEY | Mask::ACCESS_FLAGS;
    let running = resuming | migration | Mask::MIN_RNR_TIMER;
    Some(match (from, to) {
        (_, Reset) | (Init | Rtr | Rts | Sqd | Sqe | Err, Err) => (none, none),
        (Reset, Init) => (placement, none),
        (Init, Init) => (none, placement),
        (Init, Rtr) => {
            (responder | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN, (placement - Mask::PORT) | Mask::ALT_PATH)
        }
        (Rtr, Rts) => (requester | Mask::SQ_PSN, running),
        (Rts | Sqd, Rts) => (none, running),
        (Rts, Sqd) => (none, Mask::EN_SQD_ASYNC_NOTIFY),
        (Sqd, Sqd) => (none, placement | responder | requester | migration),
        (Sqe, Rts) => (none, resuming),
        _ => return None,
    })
}

/// Checks a change of state, and returns the attributes to apply.
pub fn check(transport: Transport, from: QpState, to: QpState, mut mask: Mask) -> Result<Mask, Invalid> {
    let (required, mut optional) = rule(from, to).ok_or(Invalid::NoTransition { from, to })?;
    // Only a reliable connection may move to another port once it has run.
    if from == QpState::Sqd && !transport.is_reliable() {
        optional -= Mask::PORT;
    }
    // Linux lets one set of attributes serve both halves of an XRC connection.
    if matches!(transport, Transport::XrcSend | Transport::XrcReceive) {
        mask &= transport.attributes() | Mask::QKEY;
    }
    let missing = (required & transport.attributes()) - mask;
    let extra = mask - ((required | optional) & transport.attributes()) - Mask::STATE;
    if !missing.is_empty() {
        Err(Invalid::MissingAttributes { from, to, missing })
    } else if !extra.is_empty() {
        Err(Invalid::ExtraAttributes { from, to, extra, transport })
    } else {
        Ok(mask)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_reliable_types_change_their_port_in_sqd() {
        let may = |transport| check(transport, QpState::Sqd, QpState::Sqd, Mask::STATE | Mask::PORT).is_ok();
        assert_eq!([Transport::Rc, Transport::Uc, Transport::Ud].map(may), [true, false, false]);
    }

    #[test]
    fn a_refusal_names_the_transition_and_the_attribute() {
        let mask = Mask::STATE | Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN | Mask::MAX_DEST_RD_ATOMIC;
        let refusal = |transport| check(transport, QpState::Init, QpState::Rtr, mask).unwrap_err().to_string();
        assert_eq!(refusal(Transport::Rc), "INIT to RTR needs IBV_QP_MIN_RNR_TIMER");
        assert_eq!(
            refusal(Transport::Uc),
            "INIT to RTR does not take IBV_QP_MAX_DEST_RD_ATOMIC on a queue pair of type UC"
        );
    }
}
