//! The descriptors under an async runtime, which is edge-triggered.

use std::io::Result;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use softfabric::{Connection, Device, Done, ErrorKind, Listener, Setup};
use tokio::io::unix::AsyncFd;

use crate::harness::across;
use crate::{LINKS, TIMEOUT, listening, options};

const ROUNDS: u32 = 500;

fn watch<S: AsRawFd>(source: S) -> Result<AsyncFd<S>> {
    // SAFETY: a listener or a connection keeps its one descriptor until it is dropped.
    Ok(unsafe { AsyncFd::register(source) }?)
}

async fn until<S: AsRawFd, T>(
    source: &mut AsyncFd<S>,
    attempt: impl Fn(&mut S) -> softfabric::Result<Option<T>>,
) -> Result<T> {
    loop {
        if let Some(found) = attempt(source.get_mut())? {
            return Ok(found);
        }
        source.readable().await?.clear_ready();
    }
}

/// Answers each number with the next, and returns how many it saw before the peer left.
async fn count_on(mut connection: AsyncFd<Connection>, device: &Device) -> Result<u32> {
    for seen in 0.. {
        let number = loop {
            match until(&mut connection, Connection::try_next).await?.outcome {
                Ok(Done::Received(buffer)) => break u32::from_ne_bytes(buffer[..].try_into().unwrap()),
                Err(error) if error.kind() == ErrorKind::Disconnected => return Ok(seen),
                sent => drop(sent?),
            }
        };
        if number == 2 * ROUNDS {
            return Ok(seen + 1);
        }
        connection.get_mut().receive(device.buffer(4)?)?;
        connection.get_mut().send(device.buffer_from(&(number + 1).to_ne_bytes())?)?;
    }
    unreachable!()
}

async fn serve(listener: Listener, device: Device) -> Result<u32> {
    let request = until(&mut watch(listener)?, |listener| listener.try_next_request()).await?;
    count_on(watch(request.accept(Setup::new().receive(device.buffer(4)?))?)?, &device).await
}

async fn call(address: SocketAddr, device: &Device) -> Result<u32> {
    let mut client = watch(device.start_connect(address, Setup::new().receive(device.buffer(4)?))?)?;
    until(&mut client, |client| Ok(client.try_ready()?.then_some(()))).await?;
    client.get_mut().send(device.buffer_from(&1_u32.to_ne_bytes())?)?;
    count_on(client, device).await
}

fn on_one_thread<T>(task: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(TIMEOUT, task).await }).unwrap()
}

#[test]
fn tasks_of_two_processes_connect_take_turns_and_part() {
    for link in LINKS {
        across(
            options().link(link),
            |side, device| {
                assert_eq!(on_one_thread(call(side.address(), device)).unwrap(), ROUNDS);
                Ok(())
            },
            |side, device| {
                assert_eq!(on_one_thread(serve(side.listen(device)?, device.clone())).unwrap(), ROUNDS);
                Ok(())
            },
        );
    }
}

/// With both sides on one thread, any call that blocked would wait for ever.
#[test]
fn two_tasks_of_one_thread_connect_take_turns_and_part() -> Result<()> {
    for link in LINKS {
        let (device, listener) = listening(options().link(link));
        let counts = on_one_thread(async {
            let (address, server) = (listener.address(), tokio::spawn(serve(listener, device.clone())));
            Result::Ok((call(address, &device).await?, server.await??))
        })?;
        assert_eq!(counts, (ROUNDS, ROUNDS));
    }
    Ok(())
}

#[test]
fn a_cancelled_wait_loses_nothing_and_the_devices_timeout_holds() {
    for link in LINKS {
        across(
            options().link(link),
            |side, device| {
                on_one_thread(async {
                    let mut client = device.start_connect(side.address(), Setup::new())?;
                    client.wait_until_ready_async().await?;
                    side.meet();
                    client.send(device.buffer_from(b"late")?)?.await?;
                    side.meet();

                    let (_, idle) = listening(options().link(link).timeout(Duration::from_millis(2)));
                    assert_eq!(idle.next_request_async().await.unwrap_err().kind(), ErrorKind::TimedOut);
                    Ok(())
                })
            },
            |side, device| {
                on_one_thread(async {
                    let listener = side.listen(device)?;
                    let mut server =
                        listener.next_request_async().await?.accept(Setup::new().receive(device.buffer(4)?))?;
                    assert!(tokio::time::timeout(Duration::from_millis(2), server.next_message_async()).await.is_err());
                    let message = tokio::spawn(async move { server.next_message_async().await });
                    tokio::task::yield_now().await;
                    side.meet();
                    assert_eq!(&message.await.unwrap()?[..], b"late");
                    side.meet();
                    Ok(())
                })
            },
        );
    }
}
