//! Opening, listening, connecting, refusing and ending.

use std::time::Duration;

use softfabric::{Connection, Device, ErrorKind, Link, Options, RejectReason, Setup};

use crate::harness::{Side, across, connected};
use crate::{LINKS, TIMEOUT, listening, options};

#[test]
fn each_side_gets_the_others_private_data_and_address() {
    for link in LINKS {
        across(
            options().link(link),
            |side, device| {
                let address = side.address();
                let client = device.connect(address, Setup::new().private_data("asked"))?;
                assert!(client.private_data().starts_with(b"granted"));
                assert_eq!((client.peer(), client.path()?.destination_gid.to_canonical()), (address, address.ip()));
                side.meet();
                Ok(())
            },
            |side, device| {
                let listener = side.listen(device)?;
                let server = listener.next_request()?.accept(Setup::new().private_data("granted"))?;
                assert!(server.private_data().starts_with(b"asked"));
                assert_eq!(server.peer().ip(), listener.address().ip());
                side.meet();
                Ok(())
            },
        );
    }
}

#[test]
fn a_refusal_has_its_reason_where_the_link_carries_one() {
    for (link, reason) in [(Link::Roce, RejectReason::NoResources), (Link::Iwarp, RejectReason::Refused)] {
        across(
            options().link(link),
            |side, device| {
                let mut client = device.start_connect(side.address(), Setup::new())?;
                let error = client.wait_until_ready().unwrap_err();
                assert_eq!((error.kind(), &error.private_data()[..4]), (ErrorKind::Rejected(reason), &b"full"[..]));
                assert_eq!(client.next_completion().unwrap_err().kind(), ErrorKind::Rejected(reason));
                Ok(())
            },
            |side, device| side.listen(device)?.next_request()?.reject(RejectReason::NoResources, "full"),
        );
    }
}

#[test]
fn a_dropped_request_is_refused() {
    across(
        options(),
        |side, device| {
            let error = device.connect(side.address(), Setup::new()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Rejected(RejectReason::Refused));
            Ok(())
        },
        |side, device| side.listen(device)?.next_request().map(drop),
    );
}

#[test]
fn a_peer_that_leaves_ends_the_receives_and_then_the_connection() {
    for link in LINKS {
        across(
            options().link(link),
            |side, device| side.connect(device, Setup::new()).map(|_kept| side.meet()),
            |side, device| {
                let mut server = side.accept(device, Setup::new())?;
                server.receive(device.buffer_from(b"mine")?)?;
                side.meet();
                let error = server.next_message().unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Disconnected);
                assert_eq!(&error.into_buffer().unwrap()[..], b"mine");
                assert!(server.next_completion().unwrap_err().to_string().contains("has disconnected"));
                assert!(server.send(device.buffer(1)?).unwrap_err().into_buffer().is_some());
                Ok(())
            },
        );
    }
}

#[test]
fn a_thread_that_only_polls_learns_of_a_disconnect() {
    connected(
        options(),
        Setup::new,
        |_, _, client| {
            client.disconnect();
            Ok(())
        },
        |_, _, server| {
            let deadline = std::time::Instant::now() + TIMEOUT;
            let error =
                std::iter::repeat_with(|| server.poll().err()).take_while(|_| std::time::Instant::now() < deadline);
            assert_eq!(error.flatten().next().map(|error| error.kind()), Some(ErrorKind::Disconnected));
            Ok(())
        },
    );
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
    let check = |_: &Side, device: &Device, connection: &mut Connection| {
        let path = device.path_to(connection.peer())?;
        assert!(path.lids.is_some_and(|(from, to)| from != 0 && from == to));
        assert!(path.destination_gid.is_unicast_link_local());
        assert_eq!((path.mtu, connection.path()?.lids), (4096, path.lids));
        Ok(())
    };
    connected(options(), Setup::new, check, check);
}
