//! The API as a program uses it, on each link.

mod call_faults;
mod closing;
mod datagrams;
mod handshakes;
mod messages;
mod requests;
mod runtime;

use std::time::Duration;

use softfabric::{Connection, Device, Link, Listener, Options, Setup};

const LINKS: [Link; 2] = [Link::Roce, Link::Iwarp];

fn options() -> Options {
    Options::new().private().timeout(Duration::from_secs(60))
}

fn listening(options: Options) -> (Device, Listener) {
    let device = options.open().unwrap();
    let listener = device.listen(([127, 0, 0, 1], 0)).unwrap();
    (device, listener)
}

/// The active side, and then the passive one.
fn connect(device: &Device, listener: &Listener, [active, passive]: [Setup; 2]) -> (Connection, Connection) {
    let mut client = device.start_connect(listener.address(), active).unwrap();
    let server = listener.next_request().unwrap().accept(passive).unwrap();
    client.wait_until_ready().unwrap();
    (client, server)
}

fn pair(options: Options) -> (Device, Connection, Connection) {
    let (device, listener) = listening(options);
    let (client, server) = connect(&device, &listener, [Setup::new(), Setup::new()]);
    (device, client, server)
}

#[test]
fn safe_code_cannot_touch_memory_in_flight() {
    trybuild::TestCases::new().compile_fail("tests/api/misuse/*.rs");
}
