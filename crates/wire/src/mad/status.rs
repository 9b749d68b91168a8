//! The status word of a MAD: a part that all classes share, and the class's own in bits 8 to 15.

use crate::Code;
use crate::code::codes;

codes! {
    /// The common part.
    MadStatus {
        Success = 0, "UMAD_STATUS_SUCCESS", c"Success", "The request was carried out.";
        Busy = 1, "UMAD_STATUS_BUSY", c"Busy", "The agent discarded the request for now: send it again.";
        Redirect = 2, "UMAD_STATUS_REDIRECT", c"Redirection required", "The class is served at the address in the answer.";
        BadVersion = 4, "UMAD_STATUS_BAD_VERSION", c"Bad Version", "The agent does not speak this version of the class.";
        BadMethod = 8, "UMAD_STATUS_METHOD_NOT_SUPPORTED", c"Method not supported", "The class has no such method.";
        BadAttribute = 12, "UMAD_STATUS_ATTR_NOT_SUPPORTED", c"Method/Attribute combo not supported",
            "The agent does not offer this method on this attribute.";
        BadValue = 28, "UMAD_STATUS_INVALID_ATTR_VALUE", c"Invalid attribute/modifier field",
            "A field of the attribute, or its modifier, is out of range. Often it is a port number.";
    }
}

codes! {
    /// The part of subnet administration.
    SaStatus {
        Success = 0, "UMAD_SA_STATUS_SUCCESS", c"Success", "The request was carried out. A table may still be empty.";
        NoResources = 1, "UMAD_SA_STATUS_NO_RESOURCES", c"No Resources",
            "The SA has no room for another group or service, or for an answer of this size. Delete some, or narrow the query.";
        RequestInvalid = 2, "UMAD_SA_STATUS_REQ_INVALID", c"Request Invalid",
            "The request cannot be met as written: a join's parameters differ from the group's, or the port is no member of the group that it leaves.";
        NoRecords = 3, "UMAD_SA_STATUS_NO_RECORDS", c"No Records",
            "A Get or Delete matched no record. Check the component mask and the values that it selects.";
        TooManyRecords = 4, "UMAD_SA_STATUS_TOO_MANY_RECORDS", c"Too Many Records",
            "A Get matched several records. Select more components, or use GetTable.";
        InvalidGid = 5, "UMAD_SA_STATUS_INVALID_GID", c"Invalid GID",
            "A GID in the request names no port of this subnet. Check its prefix and its GUID.";
        InsufficientComponents = 6, "UMAD_SA_STATUS_INSUF_COMPS", c"Insufficient Components",
            "The component mask lacks something that the request needs. Often a join names a group that does not exist, without the Q_Key, P_Key, SL, flow label and traffic class to create it.";
        RequestDenied = 7, "UMAD_SA_STATUS_REQ_DENIED", c"Request Denied",
            "The requester may not do this: the service is registered under another key, or the membership is another port's.";
    }
}

impl SaStatus {
    /// As it stands in a MAD.
    pub const fn word(self) -> u16 {
        (self as u16) << 8
    }

    pub fn from_word(status: u16) -> Option<Self> {
        Self::from_number((status >> 8).into())
    }
}
