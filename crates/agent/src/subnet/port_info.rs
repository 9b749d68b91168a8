//! Get and Set of PortInfo, and the events that a Set gives the port's programs.

use wire::AsyncEventType;
use wire::mad::attributes::FIRST_MULTICAST_LID;
use wire::mad::attributes::port_info::*;
use wire::mad::{Field, MadStatus};

use super::graph::{Block, Subnet};
use super::port::{self, MTU_4096, PhysicalState, PortState};
use super::topology::End;
use super::traps::Trap;

/// A Set copies these as they are: the first on every port, and the second on a port that has a LID.
const OF_LINK: [Field; 6] = [INIT_REPLY, VL_HIGH_LIMIT, VL_STALLS, HEAD_LIFETIME, PHYSICAL_ERRORS, OVERRUNS];
const OF_ADDRESS: [Field; 9] = [
    M_KEY,
    M_KEY_LEASE,
    M_KEY_PROTECTION,
    SM_LID,
    SM_SL,
    SUBNET_TIMEOUT,
    M_KEY_VIOLATIONS,
    PKEY_VIOLATIONS,
    QKEY_VIOLATIONS,
];
/// The value of LinkSpeedExtEnabled that turns the extended speeds off.
const NO_EXTENDED_SPEEDS: u128 = 30;

impl Subnet {
    pub fn port_info(&self, end: End, entered_by: u8) -> Block {
        let (port, link) = (&self[end], self[end].link.unwrap_or(self[end].best));
        let mut info = port.info;
        let mut put = |fields: &[(Field, u128)]| fields.iter().for_each(|&(field, value)| field.set(&mut info, value));
        put(&[
            (STATE, port.state as u128),
            (PHYSICAL_STATE, port.physical_state() as u128),
            (LOCAL_PORT, entered_by.into()),
        ]);
        put(&[(WIDTH_ACTIVE, link.width_bit().into()), (SPEED_ACTIVE, link.speed.plain_bit().into())]);
        put(&[(EXTENDED_ACTIVE, link.speed.extended_bit().into())]);
        if end == self.home(end) {
            put(&[
                (GID_PREFIX, port.address.prefix.into()),
                (LID, port.address.lid.into()),
                (LMC, port.address.lmc.into()),
            ]);
            put(&[
                (CAPABILITIES, port.capabilities(end.port == 0).into()),
                (CAPABILITIES_2, port::CAPABILITIES_2.into()),
            ]);
            put(&[(GUID_CAP, 1), (RESPONSE_TIME, port::RESPONSE_TIME)]);
        }
        info
    }

    /// Nothing changes unless all is valid. In most fields zero asks for no change.
    pub fn set_port_info(&mut self, end: End, data: &[u8]) -> Result<(), MadStatus> {
        let (mut info, has_lid, old_state) = (self[end].info, end == self.home(end), self[end].state);
        let valid = |is_valid: bool| if is_valid { Ok(()) } else { Err(MadStatus::BadValue) };
        for (enabled, supported) in
            [(WIDTH_ENABLED, WIDTH_SUPPORTED), (SPEED_ENABLED, SPEED_SUPPORTED), (EXTENDED_ENABLED, EXTENDED_SUPPORTED)]
        {
            match (enabled.get(data), supported.get(&info)) {
                (0, _) | (_, 0) => {}
                (NO_EXTENDED_SPEEDS, _) if enabled == EXTENDED_ENABLED => enabled.set(&mut info, 0_u8),
                (wanted, supported) => {
                    valid(wanted & supported != 0).map(|()| enabled.set(&mut info, wanted & supported))?
                }
            }
        }
        for (field, most) in [(NEIGHBOUR_MTU, MTU_4096), (OPERATIONAL_VLS, port::VL_CAP.into()), (DOWN_DEFAULT, 2)] {
            valid(field.get(data) <= most)?;
            (field.get(data) != 0).then(|| field.set(&mut info, field.get(data)));
        }
        let state = match (STATE.get(data), old_state) {
            (0, _) => old_state,
            (1, _) => PortState::Down,
            (3, PortState::Init | PortState::Armed) => PortState::Armed,
            (4, PortState::Armed | PortState::Active) => PortState::Active,
            _ => return Err(MadStatus::BadValue),
        };
        let physical_state = PHYSICAL_STATE.get(data);
        valid(physical_state <= PhysicalState::Disabled as u128)?;
        valid(!has_lid || [LID, SM_LID].iter().all(|field| field.get(data) < FIRST_MULTICAST_LID.into()))?;
        let copied = OF_LINK.into_iter().chain(OF_ADDRESS.into_iter().filter(|_| has_lid));
        copied.for_each(|field| field.set(&mut info, field.get(data)));

        let old_manager = self[end].sm_lid();
        self[end].info = info;
        if has_lid {
            self.set_lid(end, LID.get(data) as u16, LMC.get(data) as u8);
            let old_prefix = std::mem::replace(&mut self[end].address.prefix, GID_PREFIX.get(data) as u64);
            let events = [
                (old_prefix != self[end].address.prefix, AsyncEventType::GidChange),
                (old_manager != self[end].sm_lid(), AsyncEventType::SmChange),
                (REREGISTER.get(data) != 0, AsyncEventType::ClientReregister),
            ];
            self.events.extend(events.into_iter().filter(|event| event.0).map(|(_, event)| (end, event)));
        }
        if end.port != 0 && (physical_state != 0 || state == PortState::Down && old_state != state) {
            if physical_state != 0 {
                self[end].is_disabled = physical_state == PhysicalState::Disabled as u128;
            }
            self.retrain(end);
        } else if state > old_state {
            self[end].state = state;
            self.events.extend((state == PortState::Active).then_some((end, AsyncEventType::PortActive)));
        }
        self.has_changed = true;
        Ok(())
    }

    pub fn set_is_sm(&mut self, end: End, is_sm: bool) {
        self[end].is_sm = is_sm;
        self.traps.push((end, Trap::CapabilityChange));
        self.has_changed = true;
    }
}
