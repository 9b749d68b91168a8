//! A benchmark session: connect, then run the rounds that the client asks for.

use std::io::{Read, Write};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use engine::Settings;

use super::Error;
use super::control::ControlChannel;
use super::endpoint::Endpoint;
use super::rounds::{Role, Round};
use super::workload::Workload;

/// A figure is the median of this many rounds.
const ROUNDS: u32 = 5;

pub struct Timing {
    pub workload: Workload,
    pub seconds_per_message: f64,
}

struct Session<S> {
    control: ControlChannel<S>,
    endpoint: Endpoint,
}

impl<S: Read + Write> Session<S> {
    fn connect(stream: S, settings: &Settings, address: Option<IpAddr>) -> Result<Self, Error> {
        let mut control = ControlChannel::new(stream);
        let endpoint = Endpoint::connect(settings, address, |own| control.send(own).and_then(|()| control.receive()))?;
        Ok(Self { control, endpoint })
    }

    fn run_round(&mut self, round: Round, role: Role) -> Result<Duration, Error> {
        round.prepare(&mut self.endpoint, role)?;
        self.control.barrier()?;
        let start = Instant::now();
        round.run(&mut self.endpoint, role)?;
        let elapsed = start.elapsed();
        self.control.barrier()?;
        round.check(&self.endpoint, role)?;
        self.control.barrier()?;
        Ok(elapsed)
    }
}

/// Serves rounds until the client disconnects.
pub fn serve(stream: impl Read + Write, settings: &Settings, address: Option<IpAddr>) -> Result<(), Error> {
    let mut session = Session::connect(stream, settings, address)?;
    loop {
        let round = session.control.receive()?;
        session.run_round(round, Role::Server)?;
    }
}

pub struct Client<S>(Session<S>);

impl<S: Read + Write> Client<S> {
    pub fn connect(stream: S, settings: &Settings, address: Option<IpAddr>) -> Result<Self, Error> {
        Session::connect(stream, settings, address).map(Self)
    }

    /// Takes about `time`. Short rounds come first, which warm both sides up and show how long a round should be.
    pub fn time(&mut self, workload: Workload, time: Duration) -> Result<Timing, Error> {
        let goal = (time / (ROUNDS + 1)).as_secs_f64();
        let (mut count, mut samples) = (4, Vec::new());
        while samples.len() < ROUNDS as usize {
            let round = Round { workload, count, seed: fastrand::u64(..) };
            self.0.control.send(&round)?;
            let seconds = self.0.run_round(round, Role::Client)?.as_secs_f64();
            if seconds >= goal / 2.0 {
                samples.push(seconds / count as f64 / if workload.is_ping_pong() { 2.0 } else { 1.0 });
            }
            count = ((count as f64 * (goal / seconds).min(8.0)) as u64).max(1);
        }
        samples.sort_by(f64::total_cmp);
        Ok(Timing { workload, seconds_per_message: samples[samples.len() / 2] })
    }
}
