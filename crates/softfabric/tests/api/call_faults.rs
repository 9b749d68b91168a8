//! Faults that name a C call.

use softfabric::Setup;

use crate::harness::{across, connected};
use crate::options;

#[test]
fn a_fault_fails_the_programs_own_call_on_its_turn_and_nothing_else() {
    connected(
        options().fault("ibv_reg_mr@2=ENOMEM").fault("ibv_post_send@1=EIO"),
        Setup::new,
        |_, device, client| {
            let buffer = device.buffer_from(b"once")?;
            let refusal = device.buffer(4).unwrap_err().to_string();
            assert!(refusal.contains("call 2 fails as --fault asked"), "{refusal}");
            let buffer = client.send(buffer).unwrap_err().into_buffer().unwrap();
            client.send(buffer)?.wait().map(drop)
        },
        |_, device, server| {
            assert_eq!(&server.receive(device.buffer(4)?)?.wait()?[..], b"once");
            Ok(())
        },
    );
    across(
        options().fault("rdma_connect@1=EIO"),
        |side, device| {
            let address = side.address();
            assert_eq!([(); 2].map(|()| device.start_connect(address, Setup::new()).is_ok()), [false, true]);
            side.meet();
            Ok(())
        },
        |side, device| side.listen(device).map(|_kept| side.meet()),
    );
}
