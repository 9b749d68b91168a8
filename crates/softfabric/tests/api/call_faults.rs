//! Faults that name a C call.

use softfabric::{Result, Setup};

use crate::{listening, options, pair};

#[test]
fn a_fault_fails_the_programs_own_call_on_its_turn_and_nothing_else() -> Result<()> {
    let (device, mut client, mut server) = pair(options().fault("ibv_reg_mr@2=ENOMEM").fault("ibv_post_send@1=EIO"));
    server.receive(device.buffer(4)?)?;
    let refusal = device.buffer(4).unwrap_err().to_string();
    assert!(refusal.contains("call 2 fails as --fault asked"), "{refusal}");
    let buffer = client.send(device.buffer_from(b"once")?).unwrap_err().into_buffer().unwrap();
    client.send(buffer)?.wait()?;
    assert_eq!(&server.next_message()?[..], b"once");

    let (device, listener) = listening(options().fault("rdma_connect@1=EIO"));
    assert_eq!([(); 2].map(|()| device.start_connect(listener.address(), Setup::new()).is_ok()), [false, true]);
    Ok(())
}
