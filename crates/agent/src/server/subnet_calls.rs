//! Joins the subnet's service to the agent's connections.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use mio::{Interest, Token};
use rustix::io::Errno;
use verbs::Host;
use wire::Qpn;
use wire::mad::class;

use super::{Agent, Connection, record_mad};
use crate::protocol::Reply;
use crate::subnet::{Answer, Body, Call, Caller, Output, SubnetError};
use crate::{qp1, socket};

impl Agent {
    pub(super) fn serve_subnet(
        &mut self,
        (token, host): (Token, Host),
        call: Call,
        mut file: Option<OwnedFd>,
    ) -> io::Result<()> {
        let now = Instant::now();
        if matches!(&call, Call::Attach(node, None) if node.plan.topology.is_none())
            && !self.hosts[host].cm.is_ready(now)
        {
            return self.answer(token, &Ok(Answer::NotYet));
        }
        if matches!(call, Call::OpenIssm(_) | Call::Keep(_)) {
            self.release_ended();
        }
        let held = file.take_if(|_| matches!(call, Call::OpenIssm(_) | Call::Keep(_)));
        if let Some(held) = &held {
            self.last_token += 1;
            self.watch(held, Token(self.last_token), Interest::READABLE)?;
        } else if matches!(call, Call::OpenIssm(_) | Call::Keep(_)) {
            return Err(Errno::PROTO.into());
        }
        let member = self.connections[&token].member.as_ref();
        let device = member.map_or("", |member| &member.identity.device);
        let caller = Caller {
            connection: token.0,
            member: member.map(|member| (member.id.number(), &member.counters.0)),
            device: (host, device, self.hosts[host].devices.get(device).outage),
            held: self.last_token,
        };
        let listener = |space, address: SocketAddr| {
            self.hosts[self.hosts.with_address(address.ip()).unwrap_or(host)].cm.listener(space, address)
        };
        self.subnet.handle_call(now, &caller, (call, file), listener);
        if let Some(held) = held.filter(|_| self.subnet.holds(self.last_token)) {
            self.connections.insert(Token(self.last_token), Connection { requests: held.into(), member: None });
        }
        self.flush_subnet_output();
        Ok(())
    }

    /// A manager or a run that follows another at once may come before the event of that one's end.
    fn release_ended(&mut self) {
        let has_ended = |connection: &Connection| {
            let mut watched = [rustix::event::PollFd::new(&connection.requests, rustix::event::PollFlags::IN)];
            rustix::event::poll(&mut watched, Some(&Default::default())) == Ok(1)
        };
        let ended =
            self.connections.iter().filter(|(token, connection)| self.subnet.holds(token.0) && has_ended(connection));
        Vec::from_iter(ended.map(|(&token, _)| token)).into_iter().for_each(|token| self.remove_connection(token));
    }

    fn answer(&self, token: Token, answer: &Result<Answer, SubnetError>) -> io::Result<()> {
        let (body, file) = Body::pack(&postcard::to_allocvec(answer).map_err(|_| Errno::PROTO)?)?;
        let send = |connection: &Connection| {
            socket::send(&connection.requests, &Reply::Subnet(body), file.as_ref().map(AsFd::as_fd).as_slice())
        };
        self.connections.get(&token).map_or(Ok(()), send)
    }

    pub(super) fn flush_subnet_output(&mut self) {
        while let Some(output) = self.subnet.poll_output() {
            match output {
                Output::Answer(token, answer) => {
                    if self.answer(Token(token), &answer).is_err() {
                        self.remove_connection(Token(token));
                    }
                }
                Output::Notice(process, notice) => self.notify(process, notice),
                Output::Moved(address) => self.hosts.note_lids(address),
                Output::Recorded { processes, ends, mad } => {
                    self.recorded_psn = self.recorded_psn.plus(1);
                    let mut header = qp1::header(self.recorded_psn);
                    if class::is_subnet_management(mad[1]) {
                        (header.destination, header.deth) = (Qpn::new(0), Default::default());
                    }
                    let captures = processes.into_iter().filter_map(|process| self.member(process)?.capture.as_ref());
                    record_mad(captures, ends, header, &mad);
                }
            }
        }
    }
}
