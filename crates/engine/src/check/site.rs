//! Where a program made a call.

use std::fmt;

use backtrace::Backtrace;
use serde::{Deserialize, Serialize};

const MAX_FRAMES: usize = 16;

/// Taking one costs microseconds. Names and lines are looked up only if it is shown.
pub struct Site(Backtrace);

/// One of the program's calls that led to a site.
#[derive(Debug, Serialize, Deserialize)]
pub struct Frame {
    pub function: Option<String>,
    /// `FILE:LINE`, or without debugging information `MODULE+OFFSET`.
    pub location: String,
}

struct Symbol {
    address: usize,
    function: Option<String>,
    source: Option<String>,
}

impl Site {
    pub fn here() -> Self {
        Self(Backtrace::new_unresolved())
    }

    /// An inlined call counts as one of its own.
    fn symbols(&self) -> Vec<Symbol> {
        let (mut resolved, mut symbols) = (self.0.clone(), Vec::new());
        resolved.resolve();
        for frame in resolved.frames() {
            let address = frame.ip().addr();
            symbols.extend(frame.symbols().iter().map(|symbol| Symbol {
                address,
                function: symbol.name().map(|name| format!("{name:#}")),
                source: symbol.filename().zip(symbol.lineno()).map(|(file, line)| format!("{}:{line}", file.display())),
            }));
            symbols.extend(frame.symbols().is_empty().then_some(Symbol { address, function: None, source: None }));
        }
        symbols
    }

    /// The program's own frames, innermost first.
    pub(super) fn frames(&self) -> Vec<Frame> {
        let module = sys::module_at(Self::here as fn() -> Self as usize);
        let is_ours = |symbol: &Symbol| match &module {
            Some((path, start)) if path.contains(".so") => {
                sys::module_at(symbol.address).is_some_and(|its| its.1 == *start)
            }
            // Linked into the program itself, our frames can be told from its own only by name.
            _ => symbol.function.as_ref().is_some_and(|name| name.contains("softfabric") || name.contains("backtrace")),
        };
        let is_in_main =
            |symbol: &Symbol| symbol.function.as_ref().is_none_or(|name| !name.starts_with("__libc_start"));
        let frame = |Symbol { address, function, source }| {
            let in_module = || sys::module_at(address).map(|(path, start)| format!("{path}+{:#x}", address - start));
            Some(Frame { function, location: source.or_else(in_module)? })
        };
        self.symbols()
            .into_iter()
            .skip_while(is_ours)
            .take(MAX_FRAMES)
            .take_while(is_in_main)
            .filter_map(frame)
            .collect()
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.function {
            Some(function) => write!(f, "{function} ({})", self.location),
            None => self.location.fmt(f),
        }
    }
}
