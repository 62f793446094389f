//! Shows the library's events on stderr: a bar on a terminal, plain lines or JSON elsewhere.

use std::io::{IsTerminal, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressStyle};
use tidemark::Event;
use tracing::Level;
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use crate::flags::{Globals, LogFormat};
use crate::format;

const LINE_INTERVAL: Duration = Duration::from_secs(10);
const BAR_WITH_TOTAL: &str = "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
const BAR_WITHOUT_TOTAL: &str = "{msg} {spinner} {bytes}, {bytes_per_sec}";

pub struct Progress {
    as_log: bool,
    quiet: bool,
    on_terminal: bool,
    phase: Mutex<Phase>,
}

struct Phase {
    /// Hidden where there is no terminal, and then only counts.
    bar: ProgressBar,
    last_line: Instant,
}

/// Takes one whole event of the log at each write, and keeps it to one line of stderr.
struct LogLine;

impl Write for LogLine {
    fn write(&mut self, event: &[u8]) -> std::io::Result<usize> {
        let line = format::escaped(String::from_utf8_lossy(event).trim_end_matches('\n')) + "\n";
        std::io::stderr().write_all(line.as_bytes()).map(|()| event.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        std::io::stderr().flush()
    }
}

impl Progress {
    /// Also starts the log.
    pub fn start(globals: &Globals) -> Self {
        let level = match (globals.verbose, globals.quiet) {
            (true, _) => Level::DEBUG,
            (_, true) => Level::WARN,
            _ => Level::INFO,
        };
        // Only Tidemark's own lines: a library's could quote a request with its keys.
        let log = tracing_subscriber::registry().with(Targets::new().with_target("tidemark", level));
        let lines = tracing_subscriber::fmt::layer().with_target(false).with_ansi(false);
        let as_log = globals.log_format == LogFormat::Json;
        match as_log {
            true => log.with(lines.with_writer(std::io::stderr).json().flatten_event(true)).init(),
            false => log.with(lines.with_writer(|| LogLine)).init(),
        }
        Self {
            as_log,
            quiet: globals.quiet,
            on_terminal: std::io::stderr().is_terminal() && !as_log && !globals.quiet,
            phase: Mutex::new(Phase { bar: ProgressBar::hidden(), last_line: Instant::now() }),
        }
    }

    pub fn show(&self, event: Event) {
        match event {
            Event::Phase { name, total_bytes, .. } => self.begin(name, total_bytes),
            Event::Progress { bytes, .. } => self.advance(bytes),
            Event::Notice(text) => self.notice(&text),
            Event::Warning(text) if self.as_log => tracing::warn!("{text}"),
            Event::Warning(text) => self.line(&format!("warning: {text}")),
            _ => {}
        }
    }

    /// Takes the bar off the screen, before anything else is written there.
    pub fn clear(&self) {
        self.phase().bar.finish_and_clear();
    }

    fn phase(&self) -> MutexGuard<'_, Phase> {
        self.phase.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn begin(&self, name: &'static str, total_bytes: u64) {
        self.clear();
        let total = Some(total_bytes).filter(|&total| total > 0);
        let target =
            if self.on_terminal { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        let bar = ProgressBar::with_draw_target(total, target).with_message(name);
        if let Ok(style) = ProgressStyle::with_template(total.map_or(BAR_WITHOUT_TOTAL, |_| BAR_WITH_TOTAL)) {
            bar.set_style(style);
        }
        match self.on_terminal {
            true => bar.enable_steady_tick(Duration::from_millis(200)),
            false => self.notice(
                &total.map_or(name.into(), |total| format!("{name}: about {}", format::bytes(total))),
            ),
        }
        *self.phase() = Phase { bar, last_line: Instant::now() };
    }

    fn advance(&self, bytes: u64) {
        let mut phase = self.phase();
        let bar = phase.bar.clone();
        bar.inc(bytes);
        if self.on_terminal || phase.last_line.elapsed() < LINE_INTERVAL {
            return;
        }
        phase.last_line = Instant::now();
        drop(phase);
        let left = bar.length().map(|_| format!(", {} left", HumanDuration(bar.eta()))).unwrap_or_default();
        let (done, rate) = (format::bytes(bar.position()), format::bytes(bar.per_sec() as u64));
        self.notice(&format!("{}: {done}, {rate}/s{left}", bar.message()));
    }

    fn notice(&self, text: &str) {
        if self.as_log {
            tracing::info!("{text}");
        } else if !self.quiet {
            self.line(text);
        }
    }

    fn line(&self, text: &str) {
        // A closed stderr must not stop a backup.
        self.phase().bar.suspend(|| drop(writeln!(std::io::stderr(), "{}", format::printable(text))));
    }
}
