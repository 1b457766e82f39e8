//! A command for a test host, and how it ended.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// How long a job may take before it counts as hung.
const PATIENCE: Duration = Duration::from_secs(900);

#[derive(Clone)]
pub struct Job {
    words: Vec<OsString>,
    variables: Vec<(String, OsString)>,
}

impl Job {
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self { words: vec![program.as_ref().into()], variables: Vec::new() }
    }

    pub fn argument(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.words.push(argument.as_ref().into());
        self
    }

    /// Adds arguments that are separated by spaces.
    pub fn arguments(self, arguments: &str) -> Self {
        arguments.split_whitespace().fold(self, Self::argument)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.into(), value.as_ref().into()));
        self
    }

    /// This job with another as its last arguments, as a launcher takes it.
    pub fn running(mut self, other: Self) -> Self {
        self.words.extend(other.words);
        self.variables.extend(other.variables);
        self
    }

    /// The program and its arguments, with spaces between them.
    pub fn line(&self) -> OsString {
        self.words.join(OsStr::new(" "))
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]).envs(self.variables.iter().cloned());
        command
    }

    pub fn start(&self) -> Result<Running> {
        // Files, unlike pipes, neither fill up nor stay open for as long as some daemon lives.
        let files = [tempfile::tempfile()?, tempfile::tempfile()?];
        let mut command = self.command();
        command.stdin(Stdio::null()).stdout(files[0].try_clone()?).stderr(files[1].try_clone()?);
        let child = command.spawn().with_context(|| format!("starting {command:?}"))?;
        Ok(Running { child, files, description: format!("{command:?}") })
    }

    pub fn run(&self) -> Result<Ending> {
        self.start()?.finish()
    }
}

/// A job that is killed if it is dropped.
pub struct Running {
    child: Child,
    files: [std::fs::File; 2],
    description: String,
}

impl Running {
    /// The job's standard output so far.
    pub fn printed(&self) -> String {
        contents(&self.files[0])
    }

    /// The job's standard error so far.
    pub fn complaints(&self) -> String {
        contents(&self.files[1])
    }

    pub fn finish(mut self) -> Result<Ending> {
        let start = Instant::now();
        while self.child.try_wait()?.is_none() {
            if start.elapsed() > PATIENCE {
                self.child.kill()?;
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        let (stdout, stderr) = (self.printed(), self.complaints());
        let description = std::mem::take(&mut self.description);
        Ok(Ending { status: self.child.wait()?, stdout, stderr, description })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Reads without moving the offset, which the job shares.
fn contents(file: &std::fs::File) -> String {
    let mut bytes = vec![0; file.metadata().map_or(0, |metadata| metadata.len() as usize)];
    file.read_exact_at(&mut bytes, 0).map(|()| String::from_utf8_lossy(&bytes).into()).unwrap_or_default()
}

/// Waits until `holds`, which is described as `what`. A job that takes longer counts as hung.
pub fn eventually(what: &str, holds: impl Fn() -> bool) -> Result<()> {
    let start = Instant::now();
    while !holds() {
        ensure!(start.elapsed() < PATIENCE / 10, "waited in vain for {what}");
        std::thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(5), Duration::from_millis(200)));
    }
    Ok(())
}

pub struct Ending {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    description: String,
}

impl Ending {
    /// Fails with all that the job printed, unless a fact holds.
    pub fn expect(&self, holds: bool, expectation: &str) -> Result<&Self> {
        let Self { status, stdout, stderr, description } = self;
        ensure!(
            holds,
            "expected {expectation} from {description}, which ended with {status}\n{stdout}{stderr}"
        );
        Ok(self)
    }

    pub fn succeeded(&self) -> Result<&Self> {
        self.expect(self.status.success(), "success")
    }

    /// Checks that the job failed with an error of its own, not with a crash.
    pub fn refused(&self) -> Result<&Self> {
        self.expect(self.status.code() == Some(1), "exit status 1")
    }

    /// Checks that exactly `count` lines on stderr have all of `phrases`.
    pub fn said(&self, count: usize, phrases: &[&str]) -> Result<&Self> {
        let lines = self.stderr.lines().filter(|line| phrases.iter().all(|phrase| line.contains(phrase)));
        self.expect(lines.count() == count, &format!("{count} lines with {phrases:?}"))
    }

    pub fn passed_tests(&self) -> Result<()> {
        let has_passed = self.stdout.contains(" passed; 0 failed") && !self.stdout.contains(" 0 passed");
        self.succeeded()?.expect(has_passed, "tests that pass").map(drop)
    }

    /// Checks that a benchmark had `ranks` ranks and used the provider `net`, or none.
    pub fn measured(&self, ranks: usize, net: Option<&str>) -> Result<()> {
        let json = self.succeeded()?.stdout.lines().find(|line| line.starts_with('{')).unwrap_or_default();
        let report: Value = serde_json::from_str(json).unwrap_or_default();
        let is_right = report["ranks"] == ranks && report["net"].as_str().filter(|&net| net != "none") == net;
        self.expect(is_right, &format!("a report of {ranks} ranks on {net:?}")).map(drop)
    }
}
