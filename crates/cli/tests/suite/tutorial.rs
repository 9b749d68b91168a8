//! Follows `docs/tutorial.md`, with the program and the fixes as that page has them.

use std::fs;

use crate::harness::{Fabric, Process, eventually, require};

const PAGE: &str = include_str!("../../../../docs/tutorial.md");

fn blocks(language: &str) -> impl Iterator<Item = &'static str> {
    PAGE.split("```").filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// Builds the program with this many of the page's diffs applied, and starts it.
fn start(fabric: &Fabric, diffs: usize, flags: &[&str]) -> Process {
    let source = blocks("diff").take(diffs).fold(blocks("c").next().unwrap().to_owned(), |source, diff| {
        let [old, new] = ['+', '-'].map(|left_out| {
            diff.split_inclusive('\n')
                .filter(|line| !line.starts_with(left_out))
                .map(|line| &line[1..])
                .collect::<String>()
        });
        assert!(source.contains(&old), "the program lacks:\n{old}");
        source.replace(&old, &new)
    });
    require("cc", "gcc");
    fs::write(fabric.home().join("hello.c"), source).unwrap();
    Process::start(fabric.plain("cc").args(["-g", "-o", "hello", "hello.c", "-libverbs"])).succeed();
    Process::start(&mut fabric.command(flags, &["./hello"]))
}

#[test]
fn the_program_hangs_and_status_says_why() {
    let fabric = Fabric::new();
    let _hello = start(&fabric, 0, &[]);
    assert!(eventually(|| fabric.status().to_string().contains("has no receive posted")));
}

#[test]
fn the_first_fix_leaves_a_finding_and_the_second_none() {
    let fabric = Fabric::new();
    let checked = start(&fabric, 1, &["--check"]).finish();
    assert!(checked.stderr.contains("check: buffer-changed") && checked.stderr.contains("hello.c:46"), "{checked:?}");
    let fixed = start(&fabric, 3, &["--check"]).succeed();
    assert_eq!(fixed.stdout, (0..20).map(|number| format!("message {number}\n")).collect::<String>());
}
