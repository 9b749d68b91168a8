//! `softfabric top`: the status on a terminal, with rates and their recent history.

use std::collections::{HashMap, VecDeque};
use std::io::{self, IsTerminal};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use engine::status::{Counters, FabricStatus, ProcessStatus, QpStatus};
use ratatui::Frame;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, Sparkline};

use super::FabricOption;
use super::display::{bytes, depth, device_label, matrix, number, peer, plural, ports_down, text};

/// Samples that are kept: enough for a wide terminal.
const HISTORY: usize = 400;
/// The width of a row without its sparkline.
const COLUMNS: usize = 70;
/// How soon a signal is noticed.
const TICK: Duration = Duration::from_millis(100);

/// The signal that asks us to end. The terminal must be put back first.
static ENDED_BY: AtomicI32 = AtomicI32::new(0);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    choice: FabricOption,

    /// Seconds between updates
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = interval)]
    interval: Duration,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number from 0.1 to 3600")
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it needs a terminal: use `softfabric status`, perhaps with --json")]
    NoTerminal,
    #[error("cannot use the terminal: {0}")]
    Terminal(#[from] io::Error),
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Subject {
    Fabric,
    /// With its device.
    Process(u32, String),
    /// With its process, as the hosts of a cluster number theirs alike.
    Qp(u32, u32),
    /// What one host sends to another.
    Hosts(usize, usize),
}

#[derive(Default)]
struct Series {
    last: Counters,
    messages_per_second: f64,
    /// Bytes per second, newest last.
    rates: VecDeque<u64>,
}

#[derive(Default)]
struct View {
    status: FabricStatus,
    /// Why the latest sample could not be taken.
    trouble: Option<String>,
    series: HashMap<Subject, Series>,
    sampled_at: Option<Instant>,
    scrolled: usize,
}

impl Series {
    fn rate(&self) -> f64 {
        self.rates.back().map_or(0.0, |&rate| rate as f64)
    }

    fn recent(&self, count: usize) -> impl Iterator<Item = u64> + Clone {
        let missing = std::iter::repeat_n(0, count.saturating_sub(self.rates.len()));
        missing.chain(self.rates.iter().copied().skip(self.rates.len().saturating_sub(count)))
    }

    /// The last three columns of a row.
    fn columns(&self, width: usize) -> String {
        let recent = self.recent(width.saturating_sub(COLUMNS));
        let highest = recent.clone().max().unwrap_or(0).max(1);
        let bar = |rate: u64| {
            [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][(u128::from(rate) * 8).div_ceil(highest.into()) as usize]
        };
        format!(
            "{:>5} {:>7} {}",
            number(self.messages_per_second),
            bytes(self.rate()),
            recent.map(bar).collect::<String>()
        )
    }
}

impl View {
    fn sample(&mut self, fabric: &agent::Fabric) {
        // A new observer each time, so that the agent can exit and the next one is found.
        match super::survey(fabric) {
            Ok(status) => (self.status, self.trouble) = (status, None),
            Err(error) => return self.trouble = Some(error.to_string()),
        }
        let elapsed = self.sampled_at.replace(Instant::now()).map(|then| then.elapsed().as_secs_f64());
        let mut earlier = std::mem::take(&mut self.series);
        let processes = self.status.processes.iter().flat_map(|process| {
            let qps = process.resources.queue_pairs.iter().map(|qp| (Subject::Qp(process.pid, qp.qpn), qp.counters));
            qps.chain([(Subject::Process(process.pid, process.device.clone()), process.counters)])
        });
        let pairs = self.status.hosts.iter().enumerate().flat_map(|(from, host)| {
            let sent = host.bytes_sent.iter().enumerate().filter(|&(_, &bytes)| bytes != 0);
            sent.map(move |(to, &bytes)| (Subject::Hosts(from, to), Counters { bytes, ..Counters::default() }))
        });
        for (subject, counters) in processes.chain(pairs).chain([(Subject::Fabric, self.status.totals)]) {
            let mut series = earlier.remove(&subject).unwrap_or_default();
            let change = counters - std::mem::replace(&mut series.last, counters);
            if let Some(seconds) = elapsed {
                series.messages_per_second = change.messages as f64 / seconds;
                series.rates.push_back((change.bytes as f64 / seconds) as u64);
                series.rates.drain(..series.rates.len().saturating_sub(HISTORY));
            }
            self.series.insert(subject, series);
        }
    }

    fn columns(&self, subject: Subject, width: usize) -> String {
        self.series.get(&subject).map_or(String::new(), |series| series.columns(width))
    }

    fn qp_lines(&self, pid: u32, qp: &QpStatus, width: usize) -> impl Iterator<Item = Line<'static>> + use<> {
        let (send, receive) = (depth(qp.send_queue), depth(qp.receive_queue));
        let peer = qp.peer_pid.map(|pid| format!("pid {pid}")).or(qp.peer_address.as_deref().map(text)).or(peer(qp));
        let row = format!(
            " {:<#8x} {:<3.3} {:<5} {:<15.15} {send:>9} {receive:>9} {}",
            qp.qpn,
            text(&qp.transport),
            text(&qp.state),
            peer.unwrap_or_default(),
            self.columns(Subject::Qp(pid, qp.qpn), width)
        );
        let waiting = qp.waiting.as_ref().map(|why| format!("   waiting: {}", text(why)).yellow().into());
        [if qp.state == "ERR" { row.red().into() } else { row.into() }].into_iter().chain(waiting)
    }

    fn process_lines(&self, process: &ProcessStatus, width: usize) -> Vec<Line<'static>> {
        let (resources, mut notes) = (&process.resources, Vec::new());
        notes.extend((!process.answers).then(|| "not answering".to_owned()));
        notes.extend(ports_down(resources));
        notes.extend(process.answers.then(|| plural(resources.regions.len() as u64, "region")));
        notes.extend(resources.listeners.iter().map(|listener| format!("on {}", listener.address)));
        let title = format!(
            "{} {}{} ({})",
            process.pid,
            text(&process.name),
            device_label(&self.status, process),
            notes.join(", ")
        );
        let mut lines = vec![
            format!("{title:<55.55} {}", self.columns(Subject::Process(process.pid, process.device.clone()), width))
                .bold()
                .into(),
        ];
        lines.extend(resources.last_error.iter().map(|error| format!(" {}", text(error)).red().into()));
        lines.extend(resources.queue_pairs.iter().flat_map(|qp| self.qp_lines(process.pid, qp, width)));
        lines
    }

    fn draw(&mut self, frame: &mut Frame<'_>, fabric: &agent::Fabric) {
        let rate = |from, to| self.series.get(&Subject::Hosts(from, to)).map_or(0.0, Series::rate);
        let matrix = matrix(&self.status.hosts, usize::from(frame.area().width).saturating_sub(30) / 9, rate);
        let heights = [1, 3, (matrix.len() as u16).min(frame.area().height / 2), 1].map(Constraint::Length);
        let [title, chart, hosts, heading, body, footer] =
            Layout::vertical(heights.into_iter().chain([Constraint::Fill(1), Constraint::Length(1)]))
                .areas(frame.area());
        frame.render_widget(Paragraph::new(matrix.join("\n")), hosts);
        let (width, FabricStatus { totals, processes, .. }) = (usize::from(body.width), &self.status);
        let idle = Series::default();
        let all = self.series.get(&Subject::Fabric).unwrap_or(&idle);
        let summary = format!(
            "fabric {fabric}: {}/s, {} messages/s, {} in all, {}",
            bytes(all.rate()),
            number(all.messages_per_second),
            bytes(totals.bytes as f64),
            plural(totals.errors, "error")
        );
        frame.render_widget(summary.bold(), title);
        frame.render_widget(Sparkline::default().data(all.recent(width)).style(Style::new().green()), chart);
        let names = format!(
            " {:<18} {:<15} {:>9} {:>9} {:>5} {:>7} HISTORY",
            "QP           STATE", "PEER", "SEND Q", "RECV Q", "MSG/s", "DATA/s"
        );
        frame.render_widget(Line::from(names).reversed(), heading);

        let mut lines: Vec<_> = processes.iter().flat_map(|process| self.process_lines(process, width)).collect();
        lines.extend(
            processes
                .is_empty()
                .then(|| Line::from("Nothing runs on this fabric. Start a program with `softfabric run`.")),
        );
        let (count, rows) = (lines.len(), usize::from(body.height));
        self.scrolled = self.scrolled.min(count.saturating_sub(rows));
        frame.render_widget(Paragraph::new(lines.into_iter().skip(self.scrolled).take(rows).collect::<Vec<_>>()), body);
        let keys = match count > rows {
            true => {
                format!("q quits, arrows scroll: lines {} to {} of {count}", self.scrolled + 1, self.scrolled + rows)
            }
            false => "q quits".to_owned(),
        };
        frame.render_widget(self.trouble.clone().map_or(keys.dim(), Stylize::red), footer);
    }

    /// Returns when the user quits or a signal comes.
    fn show(&mut self, terminal: &mut ratatui::DefaultTerminal, options: &Options) -> io::Result<()> {
        let mut due = Instant::now();
        loop {
            if due <= Instant::now() {
                self.sample(&options.choice.fabric);
                due = Instant::now() + options.interval;
            }
            let page = usize::from(terminal.draw(|frame| self.draw(frame, &options.choice.fabric))?.area.height / 2);
            let input = loop {
                match due.saturating_duration_since(Instant::now()) {
                    _ if ENDED_BY.load(Relaxed) != 0 => return Ok(()),
                    Duration::ZERO => break None,
                    left if event::poll(left.min(TICK))? => break Some(event::read()?),
                    _ => {}
                }
            };
            let Some(Event::Key(key)) = input else { continue };
            self.scrolled = match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Down | KeyCode::Char('j') => self.scrolled + 1,
                KeyCode::Up | KeyCode::Char('k') => self.scrolled.saturating_sub(1),
                KeyCode::PageDown | KeyCode::Char(' ') => self.scrolled + page,
                KeyCode::PageUp => self.scrolled.saturating_sub(page),
                KeyCode::Home => 0,
                KeyCode::End => usize::MAX / 2,
                _ => self.scrolled,
            };
        }
    }
}

extern "C" fn note_signal(signal: libc::c_int) {
    ENDED_BY.store(signal, Relaxed);
}

pub fn run(options: &Options) -> Result<String, Error> {
    if !io::stdout().is_terminal() {
        return Err(Error::NoTerminal);
    }
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::signal(signal, note_signal as extern "C" fn(libc::c_int) as libc::sighandler_t) };
    }
    let outcome = ratatui::try_init().and_then(|mut terminal| View::default().show(&mut terminal, options));
    ratatui::try_restore()?;
    match ENDED_BY.load(Relaxed) {
        0 => Ok(outcome.map(|()| String::new())?),
        signal => crate::run::die_of(signal),
    }
}
