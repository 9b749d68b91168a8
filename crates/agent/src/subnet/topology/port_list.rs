//! Reads a line of `ibnetdiscover -p`, which gives a port and perhaps the other end of its cable:
//!
//! ```text
//! SW     4  1 0x0002c90200000001 4x QDR - CA     2  1 0x0002c90300000002 ( 'leaf' - 'alpha mlx4_0' )
//! SW     4  2 0x0002c90200000001 4x SDR                                    'leaf'
//! ```

use super::{Kind, Link, parse_guid};

pub struct Listed<'a> {
    pub kind: Kind,
    pub lid: u16,
    pub port: u8,
    /// The port's. The list has no node's GUID.
    pub guid: u64,
    pub description: &'a str,
}

pub fn kind(word: &str) -> Option<Kind> {
    [("CA", Kind::Adapter), ("SW", Kind::Switch), ("RT", Kind::Router)]
        .into_iter()
        .find(|row| row.0 == word)
        .map(|row| row.1)
}

fn port<'a>(words: &[&str], description: &'a str) -> Option<Listed<'a>> {
    let [word, lid, port, guid, ..] = words else { return None };
    Some(Listed {
        kind: kind(word)?,
        lid: lid.parse().ok()?,
        port: port.parse().ok()?,
        guid: parse_guid(guid)?,
        description,
    })
}

/// The port at a cable's other end, and the cable's width and speed if they are given.
pub type FarEnd<'a> = (Listed<'a>, Option<Link>);

pub fn parse(line: &str) -> Option<(Listed<'_>, Option<FarEnd<'_>>)> {
    let (head, quoted) = line.split_once('\'')?;
    let (words, quoted) = (Vec::from_iter(head.split_whitespace()), quoted.rsplit_once('\'')?.0);
    let Some(dash) = words.iter().position(|&word| word == "-") else { return Some((port(&words, quoted)?, None)) };
    let (near, far) = quoted.split_once("' - '")?;
    let link = words.get(4..dash)?.concat().parse().ok();
    Some((port(&words, near)?, Some((port(&words[dash + 1..], far)?, link))))
}
