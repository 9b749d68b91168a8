//! Every node's subnet management agent. The subnet configures itself, so attributes can be read but not set.

use wire::mad::attributes::{self, DEFAULT_PKEY, SUBNET_PREFIX, node_info, port_info, sm_info, switch_info};
use wire::mad::{MadHeader, MadStatus, method, smp};

use super::SM_LID;
use super::topology::{End, LID_LIMIT, Topology, home, is_switch};

/// A locally administered identifier, which no vendor can hold.
pub const VENDOR_ID: u32 = 0x02_5346;
/// A system image GUID and extended speeds.
const CAPABILITIES: u32 = 1 << 11 | 1 << 14;
/// An adapter also has a connection manager.
pub const ADAPTER_CAPABILITIES: u32 = CAPABILITIES | 1 << 16;
const IS_SM: u32 = 1 << 1;
pub(super) const MTU_4096: u128 = 5;
/// About a second, as a power of two of 4.096 µs.
pub(super) const RESPONSE_TIME: u128 = 18;
pub(super) const BLOCK: usize = 64;
const NO_PORT: u8 = 0xff;
const MASTER: u128 = 3;

fn block(start: &[u8]) -> Vec<u8> {
    start.iter().copied().chain(std::iter::repeat(0)).take(BLOCK).collect()
}

impl Topology {
    pub fn node_description(&self, lid: u16) -> Vec<u8> {
        block(self.description(lid).as_bytes())
    }

    pub fn node_type(lid: u16) -> u128 {
        1 + u128::from(is_switch(lid))
    }

    pub fn node_info(&self, entered: End) -> Vec<u8> {
        use node_info::*;
        let (guid, kind) = (self.port_address(entered.lid).guid.into(), Self::node_type(entered.lid));
        with(&[
            (BASE_VERSION, 1),
            (CLASS_VERSION, 1),
            (NODE_TYPE, kind),
            (PORTS, self.last_port(entered.lid).into()),
            (SYSTEM_GUID, guid),
            (NODE_GUID, guid),
            (PORT_GUID, guid),
            (PARTITION_CAP, 1),
            (DEVICE_ID, kind),
            (LOCAL_PORT, entered.port.into()),
            (VENDOR_ID, self::VENDOR_ID.into()),
        ])
    }

    /// Every link is 4X EDR.
    pub fn port_info(&self, end: End, entered_by: u8) -> Vec<u8> {
        use port_info::*;
        let is_up = end.port == 0 || self.neighbour(end).is_some();
        let (state, physical_state) = if is_up { (4, 5) } else { (1, 2) };
        let capabilities = match end.lid {
            super::SM_LID => self::CAPABILITIES | IS_SM,
            lid if is_switch(lid) => self::CAPABILITIES,
            _ => ADAPTER_CAPABILITIES,
        };
        let width = [(WIDTH_ENABLED, 3), (WIDTH_SUPPORTED, 3), (WIDTH_ACTIVE, 2)];
        let speed = [(SPEED_ENABLED, 7), (SPEED_SUPPORTED, 7), (SPEED_ACTIVE, 4)];
        let extended = [(EXTENDED_ENABLED, 3), (EXTENDED_SUPPORTED, 3), (EXTENDED_ACTIVE, 2)];
        let states = [(STATE, state), (PHYSICAL_STATE, physical_state), (DOWN_DEFAULT, 2)];
        let lanes = [(VL_CAP, 1), (OPERATIONAL_VLS, 1), (LOCAL_PORT, entered_by.into())];
        let mut fields = [width, speed, extended, states, lanes].concat();
        fields.extend([(NEIGHBOUR_MTU, MTU_4096), (MTU_CAP, MTU_4096)]);
        if end == home(end.lid) {
            fields.extend([(GID_PREFIX, SUBNET_PREFIX.into()), (LID, end.lid.into()), (SM_LID, super::SM_LID.into())]);
            fields.extend([(CAPABILITIES, capabilities.into()), (GUID_CAP, 1)]);
            fields.extend([(SUBNET_TIMEOUT, self::RESPONSE_TIME), (RESPONSE_TIME, self::RESPONSE_TIME)]);
        }
        with(&fields)
    }

    pub fn highest_lid(&self) -> u16 {
        self.lids().last().unwrap_or(SM_LID)
    }

    pub fn switch_info(&self) -> Vec<u8> {
        use switch_info::*;
        let capacity = LID_LIMIT.next_multiple_of(BLOCK) as u128;
        with(&[(LINEAR_CAP, capacity), (LINEAR_TOP, self.highest_lid().into()), (ENHANCED_PORT_0, 1)])
    }

    pub fn forwarding_block(&self, switch: u16, number: usize) -> Vec<u8> {
        (number * BLOCK..(number + 1) * BLOCK).map(|lid| self.exit(switch, lid as u16).unwrap_or(NO_PORT)).collect()
    }

    pub fn guid_block(&self, lid: u16) -> Vec<u8> {
        block(&self.port_address(lid).guid.to_be_bytes())
    }

    pub fn pkey_block() -> Vec<u8> {
        block(&DEFAULT_PKEY.to_be_bytes())
    }

    pub fn sm_info(&self, activity: u32) -> Vec<u8> {
        use sm_info::*;
        with(&[(GUID, self.port_address(SM_LID).guid.into()), (ACTIVITY, activity.into()), (STATE, MASTER)])
    }

    /// The attribute that a request asks of the node that it has entered.
    pub fn manage(&self, entered: End, header: &MadHeader, activity: u32) -> Result<Vec<u8>, MadStatus> {
        match header.method {
            _ if header.class_version != 1 => return Err(MadStatus::BadVersion),
            method::GET => {}
            method::SET => return Err(MadStatus::BadAttribute),
            _ => return Err(MadStatus::BadMethod),
        }
        let (lid, modifier) = (entered.lid, header.modifier.get());
        let only_if = |is_valid: bool| if is_valid { Ok(()) } else { Err(MadStatus::BadValue) };
        match header.attribute.get() {
            attributes::NODE_DESCRIPTION => Ok(self.node_description(lid)),
            node_info::ID => Ok(self.node_info(entered)),
            port_info::ID => {
                // The top bit says that the asker knows of extended speeds.
                let port = modifier & !(1 << 31);
                only_if(port <= self.last_port(lid).into())?;
                Ok(self.port_info(End { lid, port: (port as u8).max(home(lid).port) }, entered.port))
            }
            attributes::GUID_INFO => only_if(modifier == 0).map(|()| self.guid_block(lid)),
            attributes::PKEY_TABLE => {
                only_if(modifier == 0 || !is_switch(lid) && modifier as u16 == 0).map(|()| Self::pkey_block())
            }
            // There is one virtual lane.
            attributes::SL_TO_VL_TABLE => Ok(block(&[])),
            switch_info::ID if is_switch(lid) => Ok(self.switch_info()),
            attributes::FORWARDING_TABLE if is_switch(lid) => {
                only_if((modifier as usize) < LID_LIMIT.div_ceil(BLOCK))?;
                Ok(self.forwarding_block(lid, modifier as usize))
            }
            sm_info::ID if lid == SM_LID => Ok(self.sm_info(activity)),
            _ => Err(MadStatus::BadAttribute),
        }
    }

    /// Follows a directed route and fills in its return path. It may begin and end with a part routed by LID.
    pub fn follow(&self, from: u16, to: u16, mad: &mut [u8]) -> Option<End> {
        let by_lid = |from, to| self.route(from, to).last().filter(|end| end.lid == to);
        let [source, destination] = [smp::SOURCE_LID, smp::DESTINATION_LID].map(|field| field.get(mad) as u16);
        let hops = Some(usize::from(mad[smp::HOP_COUNT])).filter(|&hops| hops <= smp::MAX_HOPS)?;
        let mut at = by_lid(from, if source == smp::PERMISSIVE_LID { from } else { to })?;
        for hop in 1..=hops {
            if !is_switch(at.lid) && (hop > 1 || at.lid != from) {
                return None;
            }
            at = self.neighbour(End { lid: at.lid, port: mad[smp::INITIAL_PATH + hop] })?;
            mad[smp::RETURN_PATH + hop] = at.port;
        }
        if destination == smp::PERMISSIVE_LID || destination == at.lid { Some(at) } else { by_lid(at.lid, destination) }
    }
}
