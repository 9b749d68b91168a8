//! The names of classes, methods and attributes, as `libibumad` gives them.

use std::ffi::CStr;

use super::class;

pub const UNKNOWN: &CStr = c"<unknown>";
type Names<T> = &'static [(T, &'static CStr)];

#[rustfmt::skip]
const CLASSES: Names<u8> = &[
    (0x01, c"Subn"), (0x81, c"Subn"), (0x03, c"SubnAdm"), (0x04, c"Perf"), (0x05, c"BM"), (0x06, c"DevMgt"),
    (0x07, c"ComMgt"), (0x08, c"SNMP"), (0x10, c"DevAdm"), (0x11, c"BootMgt"), (0x12, c"BIS"),
    (0x21, c"CongestionManagement"),
];
#[rustfmt::skip]
const METHODS: Names<u8> = &[
    (0x01, c"Get"), (0x02, c"Set"), (0x81, c"GetResp"), (0x03, c"Send"), (0x05, c"Trap"), (0x06, c"Report"),
    (0x86, c"ReportResp"), (0x07, c"TrapRepress"),
];
#[rustfmt::skip]
const SA_METHODS: Names<u8> = &[
    (0x12, c"GetTable"), (0x92, c"GetTableResp"), (0x13, c"GetTraceTable"), (0x14, c"GetMulti"),
    (0x94, c"GetMultiResp"), (0x15, c"Delete"), (0x95, c"DeleteResp"),
];
const COMMON: Names<u16> = &[(1, c"Class Port Info"), (2, c"Notice"), (3, c"Inform Info")];
#[rustfmt::skip]
const SUBNET: Names<u16> = &[
    (0x10, c"NodeDescription"), (0x11, c"NodeInfo"), (0x12, c"SwitchInfo"), (0x14, c"GUIDInfo"), (0x15, c"PortInfo"),
    (0x16, c"P_KeyTable"), (0x17, c"SLtoVLMappingTable"), (0x18, c"VLArbitrationTable"),
    (0x19, c"LinearForwardingTable"), (0x1a, c"RandomForwardingTable"), (0x1b, c"MulticastForwardingTable"),
    (0x1c, c"LinkSpeedWidthPairsTable"), (0x1d, c"VendorSpecificMadsTable"), (0x1e, c"HierarchyInfo"),
    (0x20, c"SMInfo"), (0x30, c"VendorDiag"), (0x31, c"LedInfo"), (0x32, c"CableInfo"), (0x33, c"PortInfoExtended"),
];
#[rustfmt::skip]
const ADMINISTRATION: Names<u16> = &[
    (0x11, c"NodeRecord"), (0x12, c"PortInfoRecord"), (0x13, c"SLtoVLMappingTableRecord"), (0x14, c"SwitchInfoRecord"),
    (0x15, c"LinearForwardingTableRecord"), (0x16, c"RandomForwardingTableRecord"),
    (0x17, c"MulticastForwardingTableRecord"), (0x18, c"SMInfoRecord"), (0x19, c"LinkSpeedWidthPairsTableRecord"),
    (0x20, c"LinkRecord"), (0x30, c"GuidInfoRecord"), (0x31, c"ServiceRecord"), (0x33, c"P_KeyTableRecord"),
    (0x35, c"PathRecord"), (0x36, c"VLArbitrationTableRecord"), (0x38, c"MCMemberRecord"), (0x39, c"TraceRecord"),
    (0x3a, c"MultiPathRecord"), (0x3b, c"ServiceAssociationRecord"), (0xf3, c"InformInfoRecord"),
];
#[rustfmt::skip]
const CONNECTIONS: Names<u16> = &[
    (0x10, c"ConnectRequest"), (0x11, c"MsgRcptAck"), (0x12, c"ConnectReject"), (0x13, c"ConnectReply"),
    (0x14, c"ReadyToUse"), (0x15, c"DisconnectRequest"), (0x16, c"DisconnectReply"), (0x17, c"ServiceIDResReq"),
    (0x18, c"ServiceIDResReqResp"), (0x19, c"LoadAlternatePath"), (0x1a, c"AlternatePathResponse"),
    (0x1b, c"SuggestAlternatePath"), (0x1c, c"SuggestPathResponse"),
];

fn find<T: PartialEq>(tables: [Names<T>; 2], wanted: T) -> &'static CStr {
    tables.into_iter().flatten().find(|(number, _)| *number == wanted).map_or(UNKNOWN, |(_, name)| name)
}

pub fn of_class(class: u8) -> &'static CStr {
    match (find([CLASSES, &[]], class), class) {
        (name, _) if name != UNKNOWN => name,
        (_, 0x09..=0x0f | 0x30..=0x4f) => c"Vendor",
        (_, 0x10..=0x2f) => c"Application",
        _ => UNKNOWN,
    }
}

pub fn of_method(class: u8, method: u8) -> &'static CStr {
    find([METHODS, if class == class::ADMINISTRATION { SA_METHODS } else { &[] }], method)
}

pub fn of_attribute(class: u8, attribute: u16) -> &'static CStr {
    let own = match class {
        class::SUBNET | class::DIRECTED => SUBNET,
        class::ADMINISTRATION => ADMINISTRATION,
        super::MadHeader::CLASS_CM => CONNECTIONS,
        _ => &[],
    };
    find([COMMON, own], attribute)
}
