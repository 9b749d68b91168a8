//! A queue pair's attributes, and the checks on a program's request to change them.

use wire::{Mtu, Psn, Qpn};

use crate::limits::MAX_RD_ATOMIC;
use crate::{Access, Address, AddressAttributes, Error, Mask, Port, QpState, Result};

/// `struct ibv_qp_attr` with its mask, not yet checked. Only the fields that the mask names are read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Modification {
    pub mask: Mask,
    pub state: u32,
    pub current_state: u32,
    pub notify_drained: bool,
    pub access: u32,
    pub pkey_index: u16,
    pub port: u8,
    pub qkey: u32,
    pub address: AddressAttributes,
    pub mtu: u32,
    pub migration_state: u32,
    pub peer: u32,
    pub receive_psn: u32,
    pub send_psn: u32,
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub min_rnr_timer: u8,
    pub initiator_depth: u8,
    pub responder_resources: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attributes {
    pub state: QpState,
    /// In SQD, with requests from before still under way.
    pub draining: bool,
    pub access: Access,
    pub qkey: u32,
    pub address: Address,
    pub mtu: Mtu,
    pub peer: Qpn,
    pub receive_psn: Psn,
    /// Of the next request.
    pub send_psn: Psn,
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub min_rnr_timer: u8,
    pub initiator_depth: u8,
    pub responder_resources: u8,
}

impl Default for Attributes {
    fn default() -> Self {
        Self {
            state: QpState::Reset,
            draining: false,
            access: Access::empty(),
            qkey: 0,
            address: Address::default(),
            mtu: Port::get().mtu,
            peer: Qpn::new(0),
            receive_psn: Psn::new(0),
            send_psn: Psn::new(0),
            timeout: 0,
            retry_count: 0,
            rnr_retry: 0,
            min_rnr_timer: 0,
            initiator_depth: 0,
            responder_resources: 0,
        }
    }
}

impl Attributes {
    /// The Q_Key that a datagram carries. One with the top bit set stands for the sender's own.
    pub(crate) fn qkey_for(&self, asked: u32) -> u32 {
        if asked & 1 << 31 != 0 { self.qkey } else { asked }
    }
}

impl Modification {
    /// The state that it leads to from `current`.
    pub(crate) fn target(&self, current: QpState) -> Result<QpState> {
        let state =
            |what, number| QpState::from_number(number).ok_or(Error::invalid(what, number, "one of enum ibv_qp_state"));
        if self.mask.contains(Mask::CUR_STATE) {
            let claimed = state("cur_qp_state", self.current_state)?;
            if claimed != current {
                return Err(Error::WrongCurrentState { claimed, actual: current });
            }
        }
        if self.mask.contains(Mask::STATE) { state("qp_state", self.state) } else { Ok(current) }
    }

    /// `old` with the attributes in `mask` changed. Nothing changes unless all are valid.
    pub(crate) fn applied(&self, mask: Mask, old: Attributes) -> Result<Attributes> {
        let mut new = old;
        let field = |what, value: u8, bits: u8| {
            Error::at_most(what, value, (1 << bits) - 1, "what its bits hold").map(|()| value)
        };
        let depth = |what, value: u8| Error::at_most(what, value, MAX_RD_ATOMIC, "max_qp_rd_atom").map(|()| value);
        for attribute in mask {
            match attribute {
                Mask::ACCESS_FLAGS => new.access = Access::from_c(self.access)?,
                Mask::PKEY_INDEX => Error::at_most("pkey_index", self.pkey_index, 0, "the port's one P_Key")?,
                Mask::PORT => Port::check_number(self.port.into())?,
                Mask::QKEY => new.qkey = self.qkey,
                Mask::AV => new.address = Address::new(self.address)?,
                Mask::PATH_MTU => {
                    new.mtu = Mtu::from_code(self.mtu).ok_or(Error::invalid(
                        "path_mtu",
                        self.mtu,
                        "one of enum ibv_mtu, 1 to 5",
                    ))?
                }
                Mask::DEST_QPN => {
                    Error::at_most("dest_qp_num", self.peer, Qpn::MULTICAST.get(), "24 bits")?;
                    new.peer = Qpn::new(self.peer);
                }
                Mask::RQ_PSN => new.receive_psn = Psn::new(self.receive_psn),
                Mask::SQ_PSN => new.send_psn = Psn::new(self.send_psn),
                Mask::TIMEOUT => new.timeout = field("timeout", self.timeout, 5)?,
                Mask::RETRY_CNT => new.retry_count = field("retry_cnt", self.retry_count, 3)?,
                Mask::RNR_RETRY => new.rnr_retry = field("rnr_retry", self.rnr_retry, 3)?,
                Mask::MIN_RNR_TIMER => new.min_rnr_timer = field("min_rnr_timer", self.min_rnr_timer, 5)?,
                Mask::MAX_QP_RD_ATOMIC => new.initiator_depth = depth("max_rd_atomic", self.initiator_depth)?,
                Mask::MAX_DEST_RD_ATOMIC => {
                    new.responder_resources = depth("max_dest_rd_atomic", self.responder_resources)?
                }
                Mask::PATH_MIG_STATE if self.migration_state == 0 => {}
                Mask::PATH_MIG_STATE | Mask::ALT_PATH => return Err(Error::Unsupported("path migration")),
                _ => {}
            }
        }
        Ok(new)
    }
}
