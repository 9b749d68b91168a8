//! What nodes tell their manager unasked, and what a manager tells its subscribers.

use wire::mad::Field;
use wire::mad::attributes::notice;

use super::graph::Subnet;
use super::topology::End;

/// Where the notices from 64 to 67 have the GID that they are about.
pub(super) const SUBJECT: Field = Field::at(16, 16);
const CLASS_MANAGER: u128 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Trap {
    InService(u128),
    OutOfService(u128),
    GroupCreated(u128),
    GroupDeleted(u128),
    LinkChange,
    CapabilityChange,
    BadManagementKey { from: u16, method: u8, attribute: u16, key: u64 },
    BadPkey { from: u16, key: u16 },
}

impl Subnet {
    /// The Notice attribute of a trap that this port issues.
    pub fn notice(&self, issuer: End, trap: Trap) -> Vec<u8> {
        let (node, address) = (self.node(issuer), self[issuer].address);
        let at = |byte, length, value: u128| (Field::at(byte, length), value);
        let lid = u128::from(address.lid);
        // The kinds are 1 for urgent, 2 for security, 3 for subnet management and 4 for information.
        let (number, kind, details) = match trap {
            Trap::InService(gid) => (64, 3, vec![(SUBJECT, gid)]),
            Trap::OutOfService(gid) => (65, 3, vec![(SUBJECT, gid)]),
            Trap::GroupCreated(gid) => (66, 3, vec![(SUBJECT, gid)]),
            Trap::GroupDeleted(gid) => (67, 3, vec![(SUBJECT, gid)]),
            Trap::LinkChange => (128, 1, vec![at(10, 2, lid)]),
            Trap::CapabilityChange => {
                (144, 4, vec![at(12, 2, lid), at(16, 4, self[issuer].capabilities(node.is_switch()).into())])
            }
            Trap::BadManagementKey { from, method, attribute, key } => (
                256,
                2,
                vec![
                    at(12, 2, from.into()),
                    at(16, 1, method.into()),
                    at(18, 2, attribute.into()),
                    at(24, 8, key.into()),
                ],
            ),
            Trap::BadPkey { from, key } => {
                (257, 2, vec![at(12, 2, from.into()), at(14, 2, lid), at(16, 4, key.into())])
            }
        };
        let producer = if number < 128 { CLASS_MANAGER } else { node.info.kind as u128 };
        let what = [(notice::IS_GENERIC, 1), (notice::KIND, kind), (notice::TRAP, number)];
        let who = [(notice::PRODUCER, producer), (notice::ISSUER_LID, lid), (notice::ISSUER_GID, address.gid_bits())];
        notice::with(&[&what[..], &who, &details].concat())
    }
}
