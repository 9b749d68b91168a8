//! Tests a program's error path, which a card would almost never take: `cargo run -p softfabric --example injected_fault`.
//!
//! The code under test uploads a block and tries again on a new connection if that fails. The test makes its first
//! connection be rejected, and its first write fail.

use std::net::SocketAddr;
use std::time::Duration;

use softfabric::{Access, Buffer, Device, ErrorKind, Options, RejectReason, Remote, Result, Setup};

/// Returns what went wrong on the way.
fn upload(device: &Device, server: SocketAddr, mut block: Buffer) -> Result<Vec<ErrorKind>> {
    let mut setbacks = Vec::new();
    loop {
        let mut connection = match device.connect(server, Setup::new()) {
            Err(error) if setbacks.len() < 5 => {
                setbacks.push(error.kind());
                continue;
            }
            connection => connection?,
        };
        let place = Remote::from_bytes(connection.private_data()).expect("the server names a place");
        match connection.write(block, place).and_then(|write| write.wait()) {
            Err(error) if setbacks.len() < 5 => {
                println!("trying again after: {error}");
                setbacks.push(error.kind());
                block = error.into_buffer().expect("a failed write gives its buffer back");
            }
            written => return written.map(|_| setbacks),
        }
    }
}

fn main() -> Result<()> {
    // Both join one new fabric. Faults belong to a device, so the server has none.
    let options = Options::new().private().timeout(Duration::from_secs(30));
    let healthy = options.clone().open()?;
    let faulty = options.fault("connect@1=3").fault("request@1=RETRY_EXC_ERR").open()?;

    let (listener, memory) = (healthy.listen(([127, 0, 0, 1], 0))?, healthy.expose(5, Access::ReadWrite)?);
    let setbacks = std::thread::scope(|scope| {
        let client = scope.spawn(|| upload(&faulty, listener.address(), faulty.buffer_from(b"block")?));
        let accept = || listener.next_request()?.accept(Setup::new().private_data(memory.remote().to_bytes()));
        let _connections = [accept()?, accept()?];
        client.join().expect("the client does not panic")
    })?;

    let mut stored = [0; 5];
    memory.read_at(0, &mut stored);
    assert_eq!(&stored, b"block");
    assert_eq!(setbacks, [ErrorKind::Rejected(RejectReason::NoResources), ErrorKind::Unreachable]);
    println!("the block arrived, despite {setbacks:?}");
    Ok(())
}

#[test]
fn an_upload_survives_a_reject_and_a_failed_write() -> Result<()> {
    main()
}
