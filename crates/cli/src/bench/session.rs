//! The course of a session: connect, then run the rounds that the leader asks for.

use std::io::{Read, Write};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use engine::Settings;

use super::Error;
use super::dialogue::Dialogue;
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
    dialogue: Dialogue<S>,
    endpoint: Endpoint,
}

impl<S: Read + Write> Session<S> {
    fn connect(stream: S, settings: &Settings, address: Option<IpAddr>) -> Result<Self, Error> {
        let mut dialogue = Dialogue::new(stream);
        let endpoint = Endpoint::connect(settings, address, |own| dialogue.say(own).and_then(|()| dialogue.hear()))?;
        Ok(Self { dialogue, endpoint })
    }

    fn play(&mut self, round: Round, role: Role) -> Result<Duration, Error> {
        round.prepare(&mut self.endpoint, role)?;
        self.dialogue.meet()?;
        let start = Instant::now();
        round.run(&mut self.endpoint, role)?;
        let elapsed = start.elapsed();
        self.dialogue.meet()?;
        round.check(&self.endpoint, role)?;
        self.dialogue.meet()?;
        Ok(elapsed)
    }
}

/// Serves rounds until the leader goes.
pub fn serve(stream: impl Read + Write, settings: &Settings, address: Option<IpAddr>) -> Result<(), Error> {
    let mut session = Session::connect(stream, settings, address)?;
    loop {
        let round = session.dialogue.hear()?;
        session.play(round, Role::Partner)?;
    }
}

pub struct Leader<S>(Session<S>);

impl<S: Read + Write> Leader<S> {
    pub fn connect(stream: S, settings: &Settings, address: Option<IpAddr>) -> Result<Self, Error> {
        Session::connect(stream, settings, address).map(Self)
    }

    /// Takes about `time`. Short rounds come first, which warm both sides up and show how long a round should be.
    pub fn time(&mut self, workload: Workload, time: Duration) -> Result<Timing, Error> {
        let goal = (time / (ROUNDS + 1)).as_secs_f64();
        let (mut count, mut samples) = (4, Vec::new());
        while samples.len() < ROUNDS as usize {
            let round = Round { workload, count, seed: fastrand::u64(..) };
            self.0.dialogue.say(&round)?;
            let seconds = self.0.play(round, Role::Leader)?.as_secs_f64();
            if seconds >= goal / 2.0 {
                samples.push(seconds / count as f64 / if workload.is_ping_pong() { 2.0 } else { 1.0 });
            }
            count = ((count as f64 * (goal / seconds).min(8.0)) as u64).max(1);
        }
        samples.sort_by(f64::total_cmp);
        Ok(Timing { workload, seconds_per_message: samples[samples.len() / 2] })
    }
}
