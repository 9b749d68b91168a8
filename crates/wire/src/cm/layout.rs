//! Where each field of a connection manager message lies in its MAD (InfiniBand volume 1, chapter 12).
//!
//! Most fields are a few bits wide and unaligned, so each is a row: byte after the MAD header, first bit, width.

use zerocopy::{FromBytes, IntoBytes};

use super::{
    Body, CommId, DecodeError, Ece, Endpoint, Message, Path, PrivateData, RejectReason, Req, ServiceId, Subject,
    Transport,
};
use crate::mad::{MAD_BYTES, Mad, MadHeader};
use crate::{Gid, Mtu, Psn, Qpn};

const CLASS_VERSION: u8 = 2;
const HEADER: usize = size_of::<MadHeader>();

const REQ: u16 = 0x10;
const MRA: u16 = 0x11;
const REJ: u16 = 0x12;
const REP: u16 = 0x13;
const RTU: u16 = 0x14;
const DREQ: u16 = 0x15;
const DREP: u16 = 0x16;
const SIDR_REQ: u16 = 0x17;
const SIDR_REP: u16 = 0x18;

#[derive(Clone, Copy)]
struct Field(usize, u32, u32);

const FIRST_ID: Field = Field(0, 0, 32);
const SECOND_ID: Field = Field(4, 0, 32);
const SERVICE: Field = Field(8, 0, 64);
const SUBJECT: Field = Field(8, 0, 2);
const MRA_TIMEOUT: Field = Field(9, 0, 5);
const REJ_INFO_LENGTH: Field = Field(9, 0, 7);
const REJ_REASON: Field = Field(10, 0, 16);
const REJ_GUID: Field = Field(12, 0, 64);
const REP_XRC_QPN: Field = Field(16, 0, 24);
const REP_ACK_DELAY: Field = Field(26, 0, 5);
const DREQ_QPN: Field = Field(8, 0, 24);
const SIDR_PKEY: Field = Field(4, 0, 16);
const SIDR_STATUS: Field = Field(4, 0, 8);
const SIDR_QPN: Field = Field(8, 0, 24);
const SIDR_REP_SERVICE: Field = Field(12, 0, 64);
const SIDR_QKEY: Field = Field(20, 0, 32);

const RECEIVER_TIMEOUT: Field = Field(43, 0, 5);
const TRANSPORT: Field = Field(43, 5, 2);
const SENDER_TIMEOUT: Field = Field(47, 0, 5);
const RETRY_COUNT: Field = Field(47, 5, 3);
const PKEY: Field = Field(48, 0, 16);
const MTU: Field = Field(50, 0, 4);
const MAX_RETRIES: Field = Field(51, 0, 4);
const EXTENDED_TRANSPORT: Field = Field(51, 5, 3);
const BOTH_LIDS: Field = Field(52, 0, 32);
const SOURCE_GID: usize = 56;
const DESTINATION_GID: usize = 72;
const FLOW_LABEL: Field = Field(88, 0, 20);
const TRAFFIC_CLASS: Field = Field(92, 0, 8);
const HOP_LIMIT: Field = Field(93, 0, 8);
const ACK_TIMEOUT: Field = Field(95, 0, 5);

/// Each field of an [`Endpoint`], in its order: where a REQ has it, and where a REP does.
const ENDPOINT: [[Field; 2]; 8] = [
    [Field(16, 0, 64), Field(28, 0, 64)],
    [Field(32, 0, 24), Field(12, 0, 24)],
    [Field(44, 0, 24), Field(20, 0, 24)],
    [Field(35, 0, 8), Field(24, 0, 8)],
    [Field(39, 0, 8), Field(25, 0, 8)],
    [Field(50, 5, 3), Field(27, 0, 3)],
    [Field(43, 7, 1), Field(26, 7, 1)],
    [Field(51, 4, 1), Field(27, 3, 1)],
];
/// The three bytes of the ECE vendor ID, high to low, in a REQ and in a REP. The options are the MAD's attribute modifier.
const VENDOR_ID: [[usize; 3]; 2] = [[5, 6, 7], [15, 19, 23]];
const IN_REQ: usize = 0;
const IN_REP: usize = 1;

const DEFAULT_PKEY: u16 = 0xffff;
/// 134 ms: a process may be descheduled before it acknowledges.
const ACK_DELAY: u8 = 15;

/// What follows the MAD header.
struct Data([u8; MAD_BYTES - HEADER]);

impl Data {
    fn bytes<const N: usize>(&self, at: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[at + index])
    }

    fn set_bytes(&mut self, at: usize, bytes: &[u8]) {
        self.0[at..][..bytes.len()].copy_from_slice(bytes);
    }

    fn get(&self, Field(at, bit, width): Field) -> u64 {
        u64::from_be_bytes(self.bytes(at)) << bit >> (64 - width)
    }

    /// The field must still be zero. Bits of `value` beyond its width are dropped.
    fn set(&mut self, Field(at, bit, width): Field, value: impl Into<u64>) {
        let word = u64::from_be_bytes(self.bytes(at)) | value.into() << (64 - width) >> bit;
        self.set_bytes(at, &word.to_be_bytes());
    }

    /// Private data always ends its message.
    fn private<const N: usize>(&self) -> PrivateData<N> {
        PrivateData(self.bytes(self.0.len() - N))
    }

    fn set_private<const N: usize>(&mut self, private: &PrivateData<N>) {
        self.set_bytes(self.0.len() - N, &private.0);
    }

    fn endpoint(&self, column: usize, options: u32) -> Endpoint {
        let vendor_id = VENDOR_ID[column].iter().fold(0, |id, &at| id << 8 | u32::from(self.0[at]));
        let [guid, qpn, psn, resources, depth, rnr_retry, flow_control, srq] =
            ENDPOINT.map(|row| self.get(row[column]));
        Endpoint {
            guid,
            qpn: Qpn::new(qpn as u32),
            receive_psn: Psn::new(psn as u32),
            responder_resources: resources as u8,
            initiator_depth: depth as u8,
            rnr_retry: rnr_retry as u8,
            flow_control: flow_control != 0,
            srq: srq != 0,
            ece: Ece { vendor_id, options },
        }
    }

    fn set_endpoint(&mut self, column: usize, endpoint: Endpoint) {
        let values = [
            endpoint.guid,
            endpoint.qpn.get().into(),
            endpoint.receive_psn.get().into(),
            endpoint.responder_resources.into(),
            endpoint.initiator_depth.into(),
            endpoint.rnr_retry.into(),
            endpoint.flow_control.into(),
            endpoint.srq.into(),
        ];
        for (row, value) in ENDPOINT.iter().zip(values) {
            self.set(row[column], value);
        }
        for (&at, &byte) in VENDOR_ID[column].iter().zip(&endpoint.ece.vendor_id.to_be_bytes()[1..]) {
            self.0[at] = byte;
        }
    }

    fn subject(&self) -> Subject {
        match self.get(SUBJECT) {
            0 => Subject::Req,
            1 => Subject::Rep,
            _ => Subject::Other,
        }
    }

    fn req(&self, ece_options: u32) -> Result<Req, RejectReason> {
        Ok(Req {
            service: ServiceId(self.get(SERVICE)),
            transport: match (self.get(TRANSPORT), self.get(EXTENDED_TRANSPORT)) {
                (0, _) => Transport::Rc,
                (1, _) => Transport::Uc,
                (3, 1) => Transport::Xrc,
                _ => return Err(RejectReason::InvalidTransport),
            },
            endpoint: self.endpoint(IN_REQ, ece_options),
            path: Path {
                source: Gid(self.bytes(SOURCE_GID)),
                destination: Gid(self.bytes(DESTINATION_GID)),
                mtu: Mtu::from_code(self.get(MTU) as u32).ok_or(RejectReason::InvalidMtu)?,
                flow_label: self.get(FLOW_LABEL) as u32,
                traffic_class: self.get(TRAFFIC_CLASS) as u8,
                hop_limit: self.get(HOP_LIMIT) as u8,
                ack_timeout: self.get(ACK_TIMEOUT) as u8,
            },
            retry_count: self.get(RETRY_COUNT) as u8,
            response_timeout: self.get(SENDER_TIMEOUT) as u8,
            max_retries: self.get(MAX_RETRIES) as u8,
            private: self.private(),
        })
    }

    fn set_req(&mut self, req: &Req) {
        let (transport, extended): (u8, u8) = match req.transport {
            Transport::Rc => (0, 0),
            Transport::Uc => (1, 0),
            Transport::Xrc => (3, 1),
        };
        self.set(SERVICE, req.service.0);
        self.set(TRANSPORT, transport);
        self.set(EXTENDED_TRANSPORT, extended);
        self.set_endpoint(IN_REQ, req.endpoint);
        self.set(RECEIVER_TIMEOUT, req.response_timeout);
        self.set(SENDER_TIMEOUT, req.response_timeout);
        self.set(RETRY_COUNT, req.retry_count);
        self.set(MAX_RETRIES, req.max_retries);
        self.set(PKEY, DEFAULT_PKEY);
        self.set(MTU, req.path.mtu.code());
        self.set(BOTH_LIDS, u32::MAX);
        self.set_bytes(SOURCE_GID, &req.path.source.0);
        self.set_bytes(DESTINATION_GID, &req.path.destination.0);
        self.set(FLOW_LABEL, req.path.flow_label);
        self.set(TRAFFIC_CLASS, req.path.traffic_class);
        self.set(HOP_LIMIT, req.path.hop_limit);
        self.set(ACK_TIMEOUT, req.path.ack_timeout);
        self.set_private(&req.private);
    }

    /// Returns the message's attribute.
    fn set_body(&mut self, body: &Body) -> u16 {
        match *body {
            Body::Req(ref req) => {
                self.set_req(req);
                REQ
            }
            Body::Mra { subject, service_timeout } => {
                self.set(SUBJECT, subject as u8);
                self.set(MRA_TIMEOUT, service_timeout);
                MRA
            }
            Body::Rej { subject, reason, guid, ref private } => {
                self.set(SUBJECT, subject as u8);
                self.set(REJ_REASON, reason);
                if let Some(guid) = guid {
                    self.set(REJ_INFO_LENGTH, 8u8);
                    self.set(REJ_GUID, guid);
                }
                self.set_private(private);
                REJ
            }
            Body::Rep { mut endpoint, xrc, ref private } => {
                if xrc {
                    self.set(REP_XRC_QPN, std::mem::take(&mut endpoint.qpn).get());
                }
                self.set_endpoint(IN_REP, endpoint);
                self.set(REP_ACK_DELAY, ACK_DELAY);
                self.set_private(private);
                REP
            }
            Body::Rtu => RTU,
            Body::Dreq { qpn } => {
                self.set(DREQ_QPN, qpn.get());
                DREQ
            }
            Body::Drep => DREP,
            Body::SidrReq { service, ref private } => {
                self.set(SIDR_PKEY, DEFAULT_PKEY);
                self.set(SERVICE, service.0);
                self.set_private(private);
                SIDR_REQ
            }
            Body::SidrRep { service, status, qpn, qkey, ref private } => {
                self.set(SIDR_STATUS, status);
                self.set(SIDR_QPN, qpn.get());
                self.set(SIDR_REP_SERVICE, service.0);
                self.set(SIDR_QKEY, qkey);
                self.set_private(private);
                SIDR_REP
            }
        }
    }
}

impl Message {
    pub fn encode(&self) -> Mad {
        let mut data = Data([0; _]);
        let attribute = data.set_body(&self.body);
        data.set(FIRST_ID, if attribute == SIDR_REP { self.receiver.0 } else { self.sender.0 });
        if !matches!(attribute, REQ | SIDR_REQ | SIDR_REP) {
            data.set(SECOND_ID, self.receiver.0);
        }
        let modifier = match self.body {
            Body::Req(Req { endpoint, .. }) | Body::Rep { endpoint, .. } => endpoint.ece.options,
            _ => 0,
        };
        let header = MadHeader {
            base_version: MadHeader::BASE_VERSION,
            class: MadHeader::CLASS_CM,
            class_version: CLASS_VERSION,
            method: MadHeader::METHOD_SEND,
            transaction: self.transaction.into(),
            attribute: attribute.into(),
            modifier: modifier.into(),
            ..MadHeader::default()
        };
        let mut mad = [0; MAD_BYTES];
        mad[..HEADER].copy_from_slice(header.as_bytes());
        mad[HEADER..].copy_from_slice(&data.0);
        mad
    }

    pub fn decode(mad: &[u8]) -> Result<Self, DecodeError> {
        let truncated = DecodeError::Truncated(mad.len());
        let (header, rest) = MadHeader::read_from_prefix(mad).map_err(|_| truncated)?;
        let data = Data(*rest.first_chunk().ok_or(truncated)?);
        if (header.base_version, header.class, header.class_version, header.method)
            != (MadHeader::BASE_VERSION, MadHeader::CLASS_CM, CLASS_VERSION, MadHeader::METHOD_SEND)
        {
            return Err(DecodeError::OtherClass);
        }
        let (transaction, modifier) = (header.transaction.get(), header.modifier.get());
        let [first, second] = [FIRST_ID, SECOND_ID].map(|field| CommId(data.get(field) as u32));
        let (sender, receiver) = match header.attribute.get() {
            REQ | SIDR_REQ => (first, CommId(0)),
            SIDR_REP => (CommId(0), first),
            _ => (first, second),
        };
        let qpn = |field| Qpn::new(data.get(field) as u32);
        let body = match header.attribute.get() {
            REQ => Body::Req(data.req(modifier).map_err(|reason| DecodeError::BadRequest {
                transaction,
                sender,
                reason,
            })?),
            MRA => Body::Mra { subject: data.subject(), service_timeout: data.get(MRA_TIMEOUT) as u8 },
            REJ => Body::Rej {
                subject: data.subject(),
                reason: data.get(REJ_REASON) as u16,
                guid: (data.get(REJ_INFO_LENGTH) == 8).then(|| data.get(REJ_GUID)),
                private: data.private(),
            },
            REP => {
                let mut endpoint = data.endpoint(IN_REP, modifier);
                let xrc = endpoint.qpn.get() == 0 && data.get(REP_XRC_QPN) != 0;
                if xrc {
                    endpoint.qpn = qpn(REP_XRC_QPN);
                }
                Body::Rep { endpoint, xrc, private: data.private() }
            }
            RTU => Body::Rtu,
            DREQ => Body::Dreq { qpn: qpn(DREQ_QPN) },
            DREP => Body::Drep,
            SIDR_REQ => Body::SidrReq { service: ServiceId(data.get(SERVICE)), private: data.private() },
            SIDR_REP => Body::SidrRep {
                service: ServiceId(data.get(SIDR_REP_SERVICE)),
                status: data.get(SIDR_STATUS) as u8,
                qpn: qpn(SIDR_QPN),
                qkey: data.get(SIDR_QKEY) as u32,
                private: data.private(),
            },
            other => return Err(DecodeError::Attribute(other)),
        };
        Ok(Self { transaction, sender, receiver, body })
    }
}
