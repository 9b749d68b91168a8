//! The calls of the `tokio` feature. Dropping one of their futures loses no completion and no request for a connection.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::deadline::Deadline;
use crate::queues::WaitFor;
use crate::{Buffer, Completion, Connection, DatagramSocket, Device, Error, Listener, Pending, Request, Result, Setup};

/// Repeats `attempt`, and waits for the descriptor in between. It watches a copy of the descriptor, so that several tasks
/// can wait on one listener and an object belongs to no runtime.
async fn until<S: AsFd, T>(
    deadline: Deadline,
    awaited: &str,
    mut source: S,
    attempt: impl Fn(&mut S) -> Result<Option<T>>,
) -> Result<T> {
    let mut watched = None;
    loop {
        if let Some(found) = attempt(&mut source)? {
            return Ok(found);
        }
        let descriptor =
            watched.take().map_or_else(|| watch(&source), Ok).map_err(Error::system("watch a descriptor"))?;
        let readable = watched.insert(descriptor).readable();
        let ready = match deadline.left(awaited)? {
            Some(left) => tokio::time::timeout(left, readable).await.ok(),
            None => Some(readable.await),
        };
        if let Some(ready) = ready {
            ready.map_err(Error::system("wait for a descriptor"))?.clear_ready();
        }
    }
}

fn watch(source: &impl AsFd) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the registration owns the descriptor, which therefore stays open and the same.
    Ok(unsafe { AsyncFd::register_with_interest(source.as_fd().try_clone_to_owned()?, Interest::READABLE) }?)
}

impl Device {
    /// As [`Self::connect`].
    pub async fn connect_async(&self, address: impl Into<SocketAddr>, setup: Setup) -> Result<Connection> {
        let mut connection = self.start_connect(address, setup)?;
        connection.wait_until_ready_async().await?;
        Ok(connection)
    }
}

impl Listener {
    /// As [`Self::next_request`].
    pub async fn next_request_async(&self) -> Result<Request> {
        until(Deadline::new(&self.device), "request for a connection", self, |listener| listener.try_next_request())
            .await
    }
}

impl Connection {
    /// As [`Self::wait_until_ready`].
    pub async fn wait_until_ready_async(&mut self) -> Result<()> {
        until(Deadline::new(&self.device), "answer from the peer", self, |it| Ok(it.try_ready()?.then_some(()))).await
    }

    /// As [`Self::next_completion`].
    pub async fn next_completion_async(&mut self) -> Result<Completion> {
        self.wait_for_async(WaitFor::Any).await
    }

    /// As [`Self::next_message`].
    pub async fn next_message_async(&mut self) -> Result<Buffer> {
        let done = self.wait_for_async(WaitFor::Message).await?.outcome?;
        Ok(done.into_buffer().expect("a receive has a buffer"))
    }

    async fn wait_for_async(&mut self, wanted: WaitFor) -> Result<Completion> {
        // A task whose requests all end at once must still let others run.
        tokio::task::coop::consume_budget().await;
        until(Deadline::new(&self.device), "completion", self, |connection| connection.try_take(wanted)).await
    }
}

impl DatagramSocket {
    /// As [`Self::next_completion`].
    pub async fn next_completion_async(&mut self) -> Result<Completion> {
        tokio::task::coop::consume_budget().await;
        until(Deadline::new(&self.device), "completion", self, |socket| socket.try_next()).await
    }
}

/// Awaiting a request is as [`Pending::wait`].
impl<'c, T: 'c> IntoFuture for Pending<'c, T> {
    type Output = Result<T>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<T>> + Send + 'c>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let done = self.connection.wait_for_async(WaitFor::Request(self.id)).await?.outcome?;
            Ok((self.result)(done).expect("a request ends as the kind that it is"))
        })
    }
}
