//! Opening, listening, connecting, refusing and ending.

use std::time::Duration;

use softfabric::{ErrorKind, Link, Options, RejectReason, Setup};

use crate::{LINKS, connect, listening, options, pair};

#[test]
fn each_side_gets_the_others_private_data_and_address() {
    for link in LINKS {
        let (device, listener) = listening(options().link(link));
        let setups = ["asked", "granted"].map(|text| Setup::new().private_data(text));
        let (client, server) = connect(&device, &listener, setups);
        assert!(server.private_data().starts_with(b"asked") && client.private_data().starts_with(b"granted"));
        assert_eq!((client.peer(), server.peer().ip()), (listener.address(), listener.address().ip()));
        assert_eq!(client.path().unwrap().destination_gid.to_canonical(), listener.address().ip());
    }
}

#[test]
fn a_refusal_has_its_reason_where_the_link_carries_one() {
    for (link, reason) in [(Link::Roce, RejectReason::NoResources), (Link::Iwarp, RejectReason::Refused)] {
        let (device, listener) = listening(options().link(link));
        let mut client = device.start_connect(listener.address(), Setup::new()).unwrap();
        listener.next_request().unwrap().reject(RejectReason::NoResources, "full").unwrap();
        let error = client.wait_until_ready().unwrap_err();
        assert_eq!((error.kind(), &error.private_data()[..4]), (ErrorKind::Rejected(reason), &b"full"[..]));
        assert_eq!(client.next_completion().unwrap_err().kind(), ErrorKind::Rejected(reason));
    }
}

#[test]
fn a_dropped_request_is_refused() {
    let (device, listener) = listening(options());
    let mut client = device.start_connect(listener.address(), Setup::new()).unwrap();
    drop(listener.next_request().unwrap());
    assert_eq!(client.wait_until_ready().unwrap_err().kind(), ErrorKind::Rejected(RejectReason::Refused));
}

#[test]
fn a_peer_that_leaves_ends_the_receives_and_then_the_connection() {
    for link in LINKS {
        let (device, client, mut server) = pair(options().link(link));
        server.receive(device.buffer_from(b"mine").unwrap()).unwrap();
        drop(client);
        let error = server.next_message().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Disconnected);
        assert_eq!(&error.into_buffer().unwrap()[..], b"mine");
        assert!(server.next_completion().unwrap_err().to_string().contains("has disconnected"));
        assert!(server.send(device.buffer(1).unwrap()).unwrap_err().into_buffer().is_some());
    }
}

#[test]
fn a_thread_that_only_polls_learns_of_a_disconnect() {
    let (_device, mut client, mut server) = pair(options());
    client.disconnect();
    let deadline = std::time::Instant::now() + Duration::from_secs(60);
    let error = std::iter::repeat_with(|| server.poll().err()).take_while(|_| std::time::Instant::now() < deadline);
    assert_eq!(error.flatten().next().map(|error| error.kind()), Some(ErrorKind::Disconnected));
}

#[test]
fn what_is_wrong_is_refused_with_its_cause() {
    let (device, listener) = listening(options());
    let connect = |setup| device.start_connect(listener.address(), setup).map(drop);
    let refusals = [
        (Options::new().fabric("a b").open().map(drop), "no fabric name"),
        (options().fault("los=1%").open().map(drop), "loss=1%"),
        (Options::new().fabric(device.fabric()).link(Link::Iwarp).open().map(drop), "other options"),
        (device.listen(([192, 0, 2, 77], 0)).map(drop), "not an address of this host"),
        (device.buffer(usize::MAX).map(drop), "above the limit"),
        (connect(Setup::new().private_data([1; 57])), "limit of 56"),
        (connect(Setup::new().depth(0)), "from 1 to 16384"),
        (connect(Setup::new().receive(options().open().unwrap().buffer(1).unwrap())), "another Device"),
    ];
    for (outcome, cause) in refusals {
        let error = outcome.unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause), "{error:?}");
    }
    assert_eq!(device.listen(listener.address()).unwrap_err().kind(), ErrorKind::AddressInUse);
}

#[test]
fn a_wait_ends_at_the_timeout() {
    let (_device, listener) = listening(options().timeout(Duration::from_millis(10)));
    assert_eq!(listener.next_request().unwrap_err().kind(), ErrorKind::TimedOut);
}

/// The link holds for a whole process, so the test starts itself again.
#[test]
fn on_infiniband_a_path_has_the_lids_that_the_subnet_gave() {
    if std::env::var_os("SOFTFABRIC_LINK").is_none_or(|link| link != "ib") {
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        let output = again.env("SOFTFABRIC_LINK", "ib").arg("on_infiniband_a_path").output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{output:?}");
    }
    let (device, client, server) = pair(options());
    let path = device.path_to(client.peer()).unwrap();
    assert!(
        path.lids.is_some_and(|(from, to)| from != 0 && from == to) && path.destination_gid.is_unicast_link_local()
    );
    assert_eq!((path.mtu, server.path().unwrap().lids), (4096, path.lids));
}
