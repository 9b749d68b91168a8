//! The API as a program uses it, on each link. A test with two sides runs them in two processes.

mod call_faults;
mod closing;
mod datagrams;
mod handshakes;
mod harness;
mod messages;
mod requests;
mod runtime;
mod streams;

use std::time::Duration;

use softfabric::{Device, Link, Listener, Options};

const LINKS: [Link; 2] = [Link::Roce, Link::Iwarp];
const TIMEOUT: Duration = Duration::from_secs(60);

fn options() -> Options {
    Options::new().private().timeout(TIMEOUT)
}

fn listening(options: Options) -> (Device, Listener) {
    let device = options.open().unwrap();
    let listener = device.listen(([127, 0, 0, 1], 0)).unwrap();
    (device, listener)
}

#[test]
fn safe_code_cannot_touch_memory_in_flight() {
    trybuild::TestCases::new().compile_fail("tests/api/misuse/*.rs");
}
