//! Compares Rust's layouts with the installed headers, by compiling one static assertion for each size and offset.
//!
//! The reference is rdma-core 44, as in Debian 12. To check the newer fields too, set `RDMA_CORE_INCLUDE` to the include
//! directory of a current rdma-core.

use std::io::Write;
use std::process::{Command, Stdio};

const CURRENT_HEADERS: &str = "RDMA_CORE_INCLUDE";

/// How C names a type.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// By the same tag.
    Tagged,
    /// By the same tag, in headers newer than the reference.
    Newer,
    /// It has no tag, and is the type of this member of that type.
    Member(&'static str, &'static str),
    /// An anonymous union. It is checked through the field that holds it and through its members' types.
    Anonymous,
}

/// How C names a field.
#[derive(Clone, Copy, PartialEq)]
pub enum Field {
    Same,
    Named(&'static str),
    /// Only headers newer than the reference have it.
    Newer,
}

pub struct Layout<'a> {
    pub name: &'static str,
    pub origin: Origin,
    pub size: usize,
    pub align: usize,
    pub members: &'a [Member],
}

pub struct Member {
    pub name: &'static str,
    pub note: Field,
    pub offset: usize,
    pub size: usize,
}

impl Layout<'_> {
    /// C expressions, each with the value that it must have.
    fn facts(&self, with_newer: bool) -> Vec<(String, usize)> {
        let name = match self.origin {
            Origin::Anonymous => return Vec::new(),
            Origin::Newer if !with_newer => return Vec::new(),
            Origin::Tagged | Origin::Newer => self.name.to_owned(),
            Origin::Member(parent, member) => format!("__typeof__((({parent} *)0)->{member})"),
        };
        let members: Vec<_> = self.members.iter().filter(|member| with_newer || member.note != Field::Newer).collect();
        // `verbs_context` grows at its front, so older headers see only its tail.
        let start = members[0].offset;
        let end = members.iter().map(|member| member.offset + member.size).max().unwrap_or(start);
        let size =
            if members.len() == self.members.len() { self.size } else { end.next_multiple_of(self.align) - start };

        let mut facts = vec![(format!("_Alignof({name})"), self.align)];
        // The installed headers may be newer than the reference, and then have some of the newer fields.
        let grown = format!("(sizeof({name}) - {size})");
        facts.push((format!("({grown} <= {})", self.size - size), 1));
        for member in members {
            let field = if let Field::Named(field) = member.note { field } else { member.name };
            let shift = if start == 0 { "0" } else { &grown };
            facts.push((format!("offsetof({name}, {field}) - {shift}"), member.offset - start));
            facts.push((format!("sizeof((({name} *)0)->{field})"), member.size));
        }
        facts
    }
}

pub fn check(module: &str, headers: &[&str], layouts: &[Layout]) {
    let with_newer = std::env::var_os(CURRENT_HEADERS).is_some();
    check_facts(module, headers, layouts.iter().flat_map(|layout| layout.facts(with_newer)));
}

/// Each fact is a C expression with the value that it must have.
pub fn check_facts(module: &str, headers: &[&str], facts: impl Iterator<Item = (String, usize)>) {
    let mut source = String::from("#include <stddef.h>\n");
    source.extend(headers.iter().map(|header| format!("#include <{header}>\n")));
    for (expression, value) in facts {
        source += &format!("_Static_assert({expression} == {value}u, \"Rust has {expression} == {value}\");\n");
    }

    let mut compiler = Command::new("cc");
    if let Some(directory) = std::env::var_os(CURRENT_HEADERS) {
        compiler.arg("-I").arg(directory);
    }
    compiler.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut compiler = compiler.spawn().expect("this test needs a C compiler: apt install gcc");
    let written = compiler.stdin.take().unwrap().write_all(source.as_bytes());
    let output = compiler.wait_with_output().unwrap();
    assert!(
        output.status.success() && written.is_ok(),
        "{module} differs from {headers:?} (Debian packages libibverbs-dev, libfabric-dev):\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
