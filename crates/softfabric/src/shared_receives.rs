//! A queue of receives that several connections use.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use sys::Unpoisoned;

use crate::{Buffer, Device, Error, ErrorKind, RequestId, Result};

/// Receives for whichever connection gets a message next. Each ends as a completion of that connection's. Clones share the
/// queue.
///
/// ```
/// use softfabric::{Device, Setup};
///
/// let device = Device::private()?;
/// let (listener, shared) = (device.listen(([127, 0, 0, 1], 0))?, device.shared_receive_queue(16, 1)?);
/// shared.receive(device.buffer(64)?)?;
/// let mut client = device.start_connect(listener.address(), Setup::new())?;
/// let mut server = listener.next_request()?.accept(Setup::new().shared_receives(&shared))?;
///
/// client.wait_until_ready()?;
/// client.send(device.buffer_from(b"hello")?)?.wait()?;
/// assert_eq!(&server.next_message()?[..], b"hello");
/// # Ok::<(), softfabric::Error>(())
/// ```
#[derive(Clone)]
pub struct SharedReceiveQueue(Arc<Inner>);

struct Inner {
    queue: Arc<engine::SharedReceiveQueue>,
    posted: Mutex<Posted>,
    depth: u32,
    device: Device,
}

#[derive(Default)]
struct Posted {
    count: u64,
    /// Connections complete them in no common order.
    buffers: HashMap<RequestId, Buffer>,
}

impl SharedReceiveQueue {
    pub(crate) fn new(device: &Device, depth: u32, chain_length: u32) -> Result<Self> {
        let queue = device.0.context.create_srq(&device.0.domain, depth, chain_length, None)?;
        Ok(Self(Arc::new(Inner { queue, posted: Mutex::default(), depth, device: device.clone() })))
    }

    /// Posts the buffer as a receive, and returns the id that its completion will have.
    pub fn receive(&self, buffer: Buffer) -> Result<RequestId> {
        let Inner { queue, posted, depth, device } = &*self.0;
        // The buffer is listed first, as another thread may see its completion at once. No lock is held over the post.
        let entries: Vec<_> = buffer.parts().map(Buffer::room).collect();
        let mut list = posted.locked();
        let refusal = match buffer.check_device(device).and_then(|()| device.inject("ibv_post_srq_recv")) {
            Ok(()) if list.buffers.len() == *depth as usize => Some(Error::caused(
                ErrorKind::QueueFull,
                format!("the shared queue has its {depth} receives in flight"),
            )),
            checked => checked.err(),
        };
        if let Some(error) = refusal {
            return Err(error.with_buffer(Some(buffer)));
        }
        let id = RequestId::of_receive(list.count);
        list.count += 1;
        list.buffers.insert(id, buffer);
        drop(list);
        queue.poster().post(id.0, &entries).map(|()| id).map_err(|error| Error::from(error).with_buffer(self.take(id)))
    }

    pub(crate) fn take(&self, id: RequestId) -> Option<Buffer> {
        self.0.posted.locked().buffers.remove(&id)
    }

    pub(crate) fn depth(&self) -> u32 {
        self.0.depth
    }

    pub(crate) fn queue(&self) -> Arc<engine::SharedReceiveQueue> {
        self.0.queue.clone()
    }
}

impl Drop for Inner {
    /// The buffers are dropped after this, when no message can reach them.
    fn drop(&mut self) {
        // Every connection that uses the queue holds it, so it is unused by now and this cannot fail.
        let _ = self.queue.destroy();
    }
}

impl fmt::Debug for SharedReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceiveQueue").field("depth", &self.0.depth).finish_non_exhaustive()
    }
}
