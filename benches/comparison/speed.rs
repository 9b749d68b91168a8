//! Perftest's send tests through the Rust API. `speed KIND ITERATIONS SIZE PORT [HOST]` is the server, or with a host
//! the client, which prints the seconds that one message takes. KIND is `latency` or `stream`.

use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream};
use std::time::Instant;

use softfabric::{Buffer, Connection, Device, Done, Setup};

type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

/// Perftest's depths.
const RECEIVES: usize = 512;
const SENDS: usize = 128;
/// Perftest has one buffer for all requests. Here each has its own, so large ones are few, to stay in the same cache.
const LARGE_BUFFERS: usize = 2;

#[inline(always)]
fn next(connection: &mut Connection) -> Result<Done> {
    loop {
        if let Some(completion) = connection.poll()? {
            return Ok(completion.outcome?);
        }
    }
}

fn ping_pong(connection: &mut Connection, mut outgoing: Buffer, iterations: u64, leads: bool) -> Result<()> {
    for _ in 0..iterations {
        if leads {
            outgoing = connection.send(outgoing)?.wait()?;
        }
        let Done::Received(message) = next(connection)? else { return Err("a stray completion".into()) };
        if !leads {
            outgoing = connection.send(outgoing)?.wait()?;
        }
        connection.receive(message)?;
    }
    Ok(())
}

fn send_stream(connection: &mut Connection, buffers: Vec<Buffer>, iterations: u64) -> Result<()> {
    let in_flight = buffers.len() as u64;
    buffers.into_iter().try_for_each(|buffer| connection.send(buffer).map(drop))?;
    for _ in 0..iterations {
        let buffer = next(connection)?.into_buffer().ok_or("a stray completion")?;
        connection.send(buffer)?;
    }
    (0..in_flight).try_for_each(|_| next(connection).map(drop))
}

/// Until the sender leaves.
fn receive_stream(connection: &mut Connection) -> Result<()> {
    while let Ok(Done::Received(message)) = next(connection) {
        connection.receive(message)?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [kind, iterations, size, port, host @ ..] = &arguments[..] else { return Err("too few arguments".into()) };
    let (iterations, size, port): (u64, usize, u16) = (iterations.parse()?, size.parse()?, port.parse()?);
    let device = Device::open()?;
    let buffers = |count| (0..if size > 4096 { LARGE_BUFFERS } else { count }).map(|_| device.buffer(size));
    let setup = buffers(RECEIVES)
        .try_fold(Setup::new().depth(RECEIVES as u32), |setup, buffer| buffer.map(|buffer| setup.receive(buffer)))?;

    let [host] = host else {
        let listener = device.listen((Ipv4Addr::LOCALHOST, port))?;
        // The launcher waits for a TCP listener, as perftest has one.
        TcpListener::bind((Ipv4Addr::LOCALHOST, port))?.accept()?;
        let mut connection = listener.next_request()?.accept(setup)?;
        return match kind.as_str() {
            "latency" => ping_pong(&mut connection, device.buffer(size)?, iterations, false),
            _ => receive_stream(&mut connection),
        };
    };
    let address = (host.parse::<IpAddr>()?, port);
    TcpStream::connect(address)?;
    let (mut connection, mut outgoing) =
        (device.connect(address, setup)?, buffers(SENDS).collect::<Result<Vec<_>, _>>()?);
    let began = Instant::now();
    let messages = match kind.as_str() {
        "latency" => ping_pong(&mut connection, outgoing.remove(0), iterations, true).map(|()| 2 * iterations)?,
        _ => send_stream(&mut connection, outgoing, iterations).map(|()| iterations)?,
    };
    println!("{:e}", began.elapsed().as_secs_f64() / messages as f64);
    Ok(())
}
