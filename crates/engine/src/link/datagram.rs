//! The link of a UD queue pair, which picks RoCE or shared memory for each datagram.

use std::sync::Arc;

use sys::Direction;
use verbs::{Destination, Failure, Payload, Reach, SendRequest};

use super::shm::ShmLink;
use super::{Attempt, Blocked, Locked, Status, roce};

pub struct Datagrams {
    pub shm: ShmLink,
    /// Absent where the wire is closed.
    pub endpoint: Option<Arc<roce::Endpoint>>,
}

impl Datagrams {
    pub fn submit(
        &mut self,
        queue: &mut Locked<'_>,
        request: &SendRequest,
        payload: Payload<'_>,
        attempt: Attempt,
    ) -> Result<Status, Failure> {
        let status = self.send(queue, request, payload, attempt)?;
        if let (Some(cluster), Destination::Datagram { address, .. }, Status::Done(_) | Status::Pending) =
            (&queue.qp.process.cluster, &request.destination, &status)
        {
            cluster.count(cluster.host_at(address), Direction::ToPeer, payload.length() as u32);
        }
        Ok(status)
    }

    #[inline(always)]
    fn send(
        &mut self,
        queue: &mut Locked<'_>,
        request: &SendRequest,
        payload: Payload<'_>,
        attempt: Attempt,
    ) -> Result<Status, Failure> {
        let (qp, process) = (queue.qp, &queue.qp.process);
        if let (Some(endpoint), Destination::Datagram { address, qpn, qkey }) = (&self.endpoint, &request.destination)
            && (address.reach != Reach::ThisHost || process.settings.always_wire)
            && !qp.is_port_down()
        {
            if self.shm.pending() != 0 {
                return Ok(Status::Blocked(Blocked::Fenced));
            }
            let _hazard = process.hazard_for(payload, 0);
            let local = qp.gather(&request.operation, payload)?;
            let header = roce::datagram_header(qp, request, (*qpn, *qkey), queue.attributes);
            roce::send_datagram(endpoint, qp, address, &header, &local)?;
            // A group's members on this host get their copies directly.
            if address.reach != Reach::Multicast {
                queue.attributes.send_psn = queue.attributes.send_psn.plus(1);
                return Ok(Status::Done(local.length));
            }
        }
        self.shm.submit(queue, request, payload, attempt)
    }
}
