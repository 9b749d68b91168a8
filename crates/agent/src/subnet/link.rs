//! A link's width and speed, and how PortInfo writes them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use wire::mad::records::rate_speed;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Speed {
    Sdr,
    Ddr,
    Qdr,
    Fdr10,
    Fdr,
    Edr,
    Hdr,
    Ndr,
    Xdr,
}

/// Each speed's name, its rate on one lane in units of 0.5 Gb/s, and its bits in PortInfo's plain and extended speeds. PortInfo
/// shows XDR as NDR, the fastest that it has a bit for.
const SPEEDS: [(Speed, &str, u32, u8, u8); 9] = [
    (Speed::Sdr, "SDR", 5, 1, 0),
    (Speed::Ddr, "DDR", 10, 2, 0),
    (Speed::Qdr, "QDR", 20, 4, 0),
    (Speed::Fdr10, "FDR10", 20, 4, 0),
    (Speed::Fdr, "FDR", 28, 4, 1),
    (Speed::Edr, "EDR", 50, 4, 2),
    (Speed::Hdr, "HDR", 100, 4, 4),
    (Speed::Ndr, "NDR", 200, 4, 8),
    (Speed::Xdr, "XDR", 400, 4, 8),
];

/// Each number of lanes, and its bit in PortInfo's widths.
pub(super) const WIDTHS: [(u8, u8); 5] = [(1, 1), (2, 16), (4, 2), (8, 4), (12, 8)];

impl Speed {
    pub(super) fn all() -> impl DoubleEndedIterator<Item = Self> {
        SPEEDS.into_iter().map(|row| row.0)
    }

    pub fn name(self) -> &'static str {
        SPEEDS[self as usize].1
    }

    pub(super) fn plain_bit(self) -> u8 {
        SPEEDS[self as usize].3
    }

    /// Zero for a speed below FDR.
    pub(super) fn extended_bit(self) -> u8 {
        SPEEDS[self as usize].4
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Link {
    pub lanes: u8,
    pub speed: Speed,
}

impl Default for Link {
    /// 100 Gb/s is about what one core copies.
    fn default() -> Self {
        Self { lanes: 4, speed: Speed::Edr }
    }
}

impl Link {
    pub(super) const BEST: Self = Self { lanes: 12, speed: Speed::Xdr };

    pub fn width_bit(self) -> u8 {
        WIDTHS.into_iter().find(|&(lanes, _)| lanes == self.lanes).map_or(0, |(_, bit)| bit)
    }

    pub fn megabits_per_second(self) -> u32 {
        SPEEDS[self.speed as usize].2 * u32::from(self.lanes) * 500
    }

    /// The code of a path's rate: the fastest that the link can carry.
    pub(super) fn rate(self) -> u128 {
        let most = Some((self.megabits_per_second() / 500).into());
        (2..64).filter(|&code| rate_speed(code) <= most).max_by_key(|&code| rate_speed(code)).unwrap_or(2)
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.lanes, self.speed.name())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is no width or speed: write 1x, 2x, 4x, 8x or 12x, a speed from SDR to XDR, or both, as in 1xSDR")]
pub struct BadLink(String);

impl FromStr for Link {
    type Err = BadLink;

    /// A part that is left out is the best that there is.
    fn from_str(text: &str) -> Result<Self, BadLink> {
        let upper = text.to_ascii_uppercase();
        let with_width = |(lanes, _)| Some((lanes, upper.strip_prefix(&format!("{lanes}X"))?));
        let (lanes, rest) = WIDTHS.into_iter().find_map(with_width).unwrap_or((Self::BEST.lanes, &upper));
        let unsaid = (rest.is_empty() && !text.is_empty()).then_some(Self::BEST.speed);
        let speed = Speed::all().find(|speed| speed.name() == rest).or(unsaid);
        speed.map(|speed| Self { lanes, speed }).ok_or_else(|| BadLink(text.into()))
    }
}
