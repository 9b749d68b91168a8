//! Where a program made a call.

use std::backtrace::Backtrace;
use std::fmt;

const MAX_FRAMES: usize = 16;

/// Taking one costs microseconds. Names and lines are looked up only if it is shown.
pub struct Site(Backtrace);

struct Frame<'a> {
    address: usize,
    function: &'a str,
    source: Option<&'a str>,
}

/// The standard library gives frames only as text: `N: ADDRESS - FUNCTION`, and then perhaps `at FILE:LINE`.
fn frames(text: &str) -> Vec<Frame<'_>> {
    let mut frames: Vec<Frame<'_>> = Vec::new();
    for line in text.lines().map(str::trim) {
        if let (Some(source), Some(last)) = (line.strip_prefix("at "), frames.last_mut()) {
            last.source = Some(source);
        } else if let Some((address, function)) = line.split_once("0x").and_then(|(_, rest)| rest.split_once(" - ")) {
            frames.extend(usize::from_str_radix(address, 16).map(|address| Frame { address, function, source: None }));
        }
    }
    frames
}

impl Site {
    pub fn here() -> Self {
        Self(Backtrace::force_capture())
    }
}

impl fmt::Display for Site {
    /// A line for each of the program's frames, each after a line break.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (text, start_of) = (format!("{:#}", self.0), |address| sys::module_at(address).map(|(_, start)| start));
        let (frames, ours) = (frames(&text), start_of(Self::here as fn() -> Self as usize));
        let first_outside = frames.iter().position(|frame| start_of(frame.address) != ours);
        // Linked into the program itself, our frames can be told from its own only by name.
        let is_library = sys::module_at(ours.unwrap_or(0)).is_some_and(|(path, _)| path.contains(".so"));
        let first_unnamed = frames
            .iter()
            .position(|frame| !frame.function.contains("softfabric") && !frame.function.contains("backtrace"));
        let first = if is_library { first_outside } else { first_unnamed };
        for Frame { address, function, source } in frames.into_iter().skip(first.unwrap_or(0)).take(MAX_FRAMES) {
            if function.starts_with("__libc_start") {
                break;
            }
            match (source, sys::module_at(address)) {
                (Some(source), _) => write!(f, "\n    {function} ({source})")?,
                (None, Some((path, start))) if function == "<unknown>" => {
                    write!(f, "\n    {path}+{:#x}", address - start)?
                }
                (None, Some((path, start))) => write!(f, "\n    {function} ({path}+{:#x})", address - start)?,
                (None, None) => {}
            }
        }
        Ok(())
    }
}
