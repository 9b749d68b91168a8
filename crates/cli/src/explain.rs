//! `softfabric explain`: a number that a program printed, in words.

use clap::{Args, ValueEnum};
use wire::cm::{CmEventType, CmTransport, RejectReason, reject_text};
use wire::mad::{MadStatus, SaStatus};
use wire::{AsyncEventType, Code, WcStatus};

#[derive(Args)]
pub struct Options {
    kind: Kind,
    /// Decimal, hexadecimal (0x1c) or the constant's name. Leave it out for the whole table
    #[arg(allow_negative_numbers = true)]
    code: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    /// The status of RDMA_CM_EVENT_REJECTED
    Reject,
    /// The status of a work completion
    Wc,
    /// An event of the connection manager
    Event,
    /// An asynchronous event of verbs
    Async,
    /// The status of an answer from subnet administration, as a whole word (0x0300) or the class's part (3)
    Sa,
    /// The part of a MAD's status that all classes share
    Mad,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not in this table: leave it out to see them all")]
pub struct Unknown(String);

pub fn explain(Options { kind, code }: &Options) -> Result<String, Unknown> {
    let code = code.as_deref();
    match (kind, code.and_then(|code| code.parse().ok())) {
        (Kind::Reject, Some(errno @ ..0)) => {
            let text = reject_text(CmTransport::Iwarp, errno).to_string_lossy();
            Ok(format!("{errno}: {text}\n    On iWARP the status is an errno, negated.\n"))
        }
        (Kind::Reject, _) => look_up::<RejectReason>(code),
        (Kind::Wc, _) => look_up::<WcStatus>(code),
        (Kind::Event, _) => look_up::<CmEventType>(code),
        (Kind::Async, _) => look_up::<AsyncEventType>(code),
        (Kind::Sa, _) => match code.and_then(number).filter(|word| (0x100..=0xffff).contains(word)) {
            Some(word) => {
                let common = MadStatus::from_number(word & 0xff).filter(|&status| status != MadStatus::Success);
                let own = SaStatus::from_word(word as u16).ok_or_else(|| Unknown(format!("{word:#06x}")))?;
                Ok(describe(own) + &common.map(describe).unwrap_or_default())
            }
            None => look_up::<SaStatus>(code),
        },
        (Kind::Mad, _) => look_up::<MadStatus>(code),
    }
}

pub fn number(text: &str) -> Option<u32> {
    text.to_uppercase().strip_prefix("0X").map_or_else(|| text.parse(), |digits| u32::from_str_radix(digits, 16)).ok()
}

fn look_up<C: Code>(text: Option<&str>) -> Result<String, Unknown> {
    let Some(text) = text else { return Ok(C::ALL.iter().copied().map(describe).collect()) };
    let upper = text.to_uppercase();
    let found = C::ALL.iter().copied().find(|code| number(text) == Some(code.number()) || code.name() == upper);
    found.map(describe).ok_or_else(|| Unknown(text.to_owned()))
}

fn describe(code: impl Code) -> String {
    let (name, label) = (code.name(), code.label().to_string_lossy());
    let label = if label == name { String::new() } else { format!(": {label}") };
    format!("{} {name}{label}\n    {}\n", code.number(), code.meaning())
}
