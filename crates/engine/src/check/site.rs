//! Where a program made a call.

use std::fmt;

use backtrace::Backtrace;

const MAX_FRAMES: usize = 16;

/// Taking one costs microseconds. Names and lines are looked up only if it is shown.
pub struct Site(Backtrace);

struct Frame {
    address: usize,
    function: Option<String>,
    source: Option<String>,
}

impl Site {
    pub fn here() -> Self {
        Self(Backtrace::new_unresolved())
    }

    /// An inlined call counts as a frame of its own.
    fn frames(&self) -> Vec<Frame> {
        let (mut resolved, mut frames) = (self.0.clone(), Vec::new());
        resolved.resolve();
        for frame in resolved.frames() {
            let address = frame.ip().addr();
            frames.extend(frame.symbols().iter().map(|symbol| Frame {
                address,
                function: symbol.name().map(|name| format!("{name:#}")),
                source: symbol.filename().zip(symbol.lineno()).map(|(file, line)| format!("{}:{line}", file.display())),
            }));
            frames.extend(frame.symbols().is_empty().then_some(Frame { address, function: None, source: None }));
        }
        frames
    }
}

impl fmt::Display for Site {
    /// A line for each of the program's frames, each after a line break.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let module = sys::module_at(Self::here as fn() -> Self as usize);
        let is_ours = |frame: &Frame| match &module {
            Some((path, start)) if path.contains(".so") => {
                sys::module_at(frame.address).is_some_and(|its| its.1 == *start)
            }
            // Linked into the program itself, our frames can be told from its own only by name.
            _ => frame.function.as_ref().is_some_and(|name| name.contains("softfabric") || name.contains("backtrace")),
        };
        for Frame { address, function, source } in self.frames().into_iter().skip_while(is_ours).take(MAX_FRAMES) {
            let in_module = sys::module_at(address).map(|(path, start)| format!("{path}+{:#x}", address - start));
            match (function, source.or(in_module)) {
                (Some(function), _) if function.starts_with("__libc_start") => break,
                (Some(function), Some(place)) => write!(f, "\n    {function} ({place})")?,
                (None, Some(place)) => write!(f, "\n    {place}")?,
                (_, None) => {}
            }
        }
        Ok(())
    }
}
