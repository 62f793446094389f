//! Wall time, processor time and memory, as Linux reports them in `/proc`.

use std::{
    fs,
    io::Read,
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

const MEMORY_POLL: Duration = Duration::from_millis(10);
/// The places of `utime` and `cutime` among the fields of `/proc/PID/stat` that follow the name.
const OWN_TIME: usize = 11;
const CHILDREN_TIME: usize = 13;
/// The place of `steal` in the first line of `/proc/stat`.
const STOLEN_TIME: usize = 8;

/// What one run cost.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Sample {
    pub seconds: f64,
    pub client_cpu_seconds: f64,
    pub server_cpu_seconds: f64,
    #[serde(default)]
    pub stolen_seconds: f64,
    pub peak_bytes: Option<f64>,
    pub stored_bytes: Option<f64>,
}

/// Runs `commands` as a pipeline that must succeed. Returns its cost and its output.
pub fn pipeline(commands: Vec<Command>, servers: &[u32]) -> (Sample, String) {
    tokio::task::block_in_place(|| {
        let meter = Meter::start(CHILDREN_TIME, servers);
        let mut children = Vec::<(Command, Child)>::new();
        let mut output = None;
        for mut command in commands {
            let input = output.take().map_or_else(Stdio::null, Stdio::from);
            let child = command.stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
            let mut child = child.unwrap_or_else(|error| panic!("{command:?} did not start: {error}"));
            // Closes this process's end of the pipe, so that a writer learns of its reader's death.
            command.stdin(Stdio::null());
            output = child.stdout.take();
            children.push((command, child));
        }
        let (ids, ended): (Vec<_>, _) =
            (children.iter().map(|(_, child)| child.id()).collect(), AtomicBool::new(false));
        let (sample, text, failures) = thread::scope(|scope| {
            let memory = scope.spawn(|| watch_memory(&ids, &ended));
            let waits =
                children.into_iter().map(|(command, child)| scope.spawn(move || failure(&command, child)));
            let waits = waits.collect::<Vec<_>>();
            let mut text = String::new();
            output.unwrap().read_to_string(&mut text).unwrap();
            let failures: String = waits.into_iter().filter_map(|wait| wait.join().unwrap()).collect();
            let sample = meter.stop();
            ended.store(true, Relaxed);
            (Sample { peak_bytes: Some(memory.join().unwrap()), ..sample }, text, failures)
        });
        assert!(failures.is_empty(), "{failures}");
        (sample, text)
    })
}

/// Measures work that this process does itself.
pub async fn inline(work: impl Future<Output = ()>, servers: &[u32]) -> Sample {
    let meter = Meter::start(OWN_TIME, servers);
    work.await;
    meter.stop()
}

/// Measures work whose processes run side by side, and have ended when it returns.
pub async fn of_children(work: impl Future<Output = ()>, servers: &[u32]) -> Sample {
    let meter = Meter::start(CHILDREN_TIME, servers);
    work.await;
    meter.stop()
}

/// The processor time that a running process has used.
pub fn cpu_seconds(id: u32) -> f64 {
    times(id, OWN_TIME)
}

/// The processor time that a virtual machine's host has withheld. A run with much of it says little.
pub fn stolen_seconds() -> f64 {
    seconds_of(fs::read_to_string("/proc/stat").unwrap().split_whitespace().nth(STOLEN_TIME).unwrap())
}

/// What this process and its ended children have read through system calls.
pub fn bytes_read() -> f64 {
    let counters = fs::read_to_string("/proc/self/io").unwrap();
    counters.split_whitespace().nth(1).unwrap().parse().unwrap()
}

fn seconds_of(ticks: &str) -> f64 {
    ticks.parse::<f64>().unwrap() / rustix::param::clock_ticks_per_second() as f64
}

/// The most memory that a running process has held.
pub fn peak_bytes(id: u32) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{id}/status")).ok()?;
    let kibibytes = status.split_once("VmHWM:")?.1.split_whitespace().next()?;
    Some(kibibytes.parse::<f64>().ok()? * 1024.0)
}

fn watch_memory(ids: &[u32], ended: &AtomicBool) -> f64 {
    let mut peaks = vec![0.0; ids.len()];
    while !ended.load(Relaxed) {
        for (peak, &id) in peaks.iter_mut().zip(ids) {
            *peak = peak_bytes(id).unwrap_or(*peak);
        }
        thread::sleep(MEMORY_POLL);
    }
    peaks.iter().sum()
}

fn failure(command: &Command, child: Child) -> Option<String> {
    let run = child.wait_with_output().unwrap();
    let log = String::from_utf8_lossy(&run.stderr);
    let last_words = &log[log.floor_char_boundary(log.len().saturating_sub(2000))..];
    (!run.status.success()).then(|| format!("{command:?} failed ({}):\n{last_words}\n", run.status))
}

/// User and system time, which follow each other from `field` on.
fn times(id: u32, field: usize) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{id}/stat")).unwrap();
    stat.rsplit_once(')').unwrap().1.split_whitespace().skip(field).take(2).map(seconds_of).sum()
}

struct Meter<'a> {
    started: Instant,
    client_field: usize,
    servers: &'a [u32],
    before: [f64; 3],
}

impl<'a> Meter<'a> {
    fn start(client_field: usize, servers: &'a [u32]) -> Self {
        let meter = Self { started: Instant::now(), client_field, servers, before: [0.0; 3] };
        Self { before: meter.read(), ..meter }
    }

    fn read(&self) -> [f64; 3] {
        let servers = self.servers.iter().map(|&id| cpu_seconds(id)).sum();
        [times(std::process::id(), self.client_field), servers, stolen_seconds()]
    }

    fn stop(&self) -> Sample {
        let (seconds, [client, server, stolen]) = (self.started.elapsed().as_secs_f64(), self.read());
        Sample {
            seconds,
            client_cpu_seconds: client - self.before[0],
            server_cpu_seconds: server - self.before[1],
            stolen_seconds: stolen - self.before[2],
            ..Sample::default()
        }
    }
}
