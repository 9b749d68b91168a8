//! An echo server and its client, as two threads: `cargo run -p softfabric --example echo`.

use softfabric::{Connection, Device, ErrorKind, Result, Setup};

/// Sends each message back, until the client leaves.
fn echo(mut connection: Connection, device: &Device) -> Result<()> {
    let mut spare = device.buffer(4096)?;
    loop {
        let message = match connection.next_message() {
            Err(error) if error.kind() == ErrorKind::Disconnected => return Ok(()),
            message => message?,
        };
        // The next message may follow the answer at once, so its receive goes first.
        connection.receive(spare)?;
        spare = connection.send(message)?.wait()?;
    }
}

fn main() -> Result<()> {
    let device = Device::open()?;
    let listener = device.listen(([127, 0, 0, 1], 0))?;
    let address = listener.address();
    std::thread::scope(|scope| {
        let server = scope.spawn(|| {
            let connection = listener.next_request()?.accept(Setup::new().receive(device.buffer(4096)?))?;
            echo(connection, &device)
        });

        let mut client = device.connect(address, Setup::new())?;
        for text in ["one", "two", "three"] {
            client.receive(device.buffer(4096)?)?;
            client.send(device.buffer_from(text.as_bytes())?)?.wait()?;
            let answer = client.next_message()?;
            assert_eq!(&answer[..], text.as_bytes());
            println!("{text} came back");
        }
        drop(client);
        server.join().expect("the server does not panic")
    })
}

#[test]
fn every_message_comes_back() -> Result<()> {
    main()
}
