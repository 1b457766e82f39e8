//! With no token, only the user's own ranks get into a job.

use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};

use tempfile::TempDir;

use crate::command::PROGRAM;
use crate::{BENCH, assert_one_job, assert_refused, bench, finish, free_root, prepare};

const DIGITS: &str = "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff";
const ANOTHER_USER: u32 = 65_533;

struct Home(TempDir);

impl Home {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn with(text: &str, mode: u32) -> Self {
        let home = Self::new();
        std::fs::create_dir_all(home.file().parent().unwrap()).unwrap();
        std::fs::write(home.file(), text).unwrap();
        std::fs::set_permissions(home.file(), Permissions::from_mode(mode)).unwrap();
        home
    }

    fn file(&self) -> PathBuf {
        self.0.path().join(".config/weftline/secret")
    }

    fn variable(&self) -> String {
        format!("HOME={}", self.0.path().display())
    }
}

/// A job at a root of its own. Unless a rank is given a home, it has one where nothing can be written.
struct Job(String);

impl Job {
    fn of(size: usize) -> Self {
        Self(format!("WEFTLINE_ROOT={} WEFTLINE_SIZE={size}", free_root()))
    }

    fn start(&self, rank: usize, variables: &str) -> Child {
        bench(&format!("{} WEFTLINE_RANK={rank} {variables}", self.0))
    }
}

fn can_be_another_user() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        eprintln!("skipped: only root can act as another user");
    }
    is_root
}

#[test]
fn the_first_job_makes_a_private_file_in_the_configuration_folder() {
    let (home, other) = (Home::new(), Home::new());
    let named = format!("{} XDG_CONFIG_HOME={}/.config", home.variable(), other.0.path().display());
    let relative = format!("{} XDG_CONFIG_HOME=config WEFTLINE_TOKEN=", home.variable());
    for (variables, file) in [(named, other.file()), (relative, home.file())] {
        assert!(!home.file().exists());
        let job = Job::of(4);
        assert_one_job((0..4).map(|rank| job.start(rank, &variables)), 4);
        assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o600);
    }
    assert_ne!(std::fs::read(home.file()).unwrap(), std::fs::read(other.file()).unwrap());
}

#[test]
fn a_rank_with_another_file_is_told_what_to_do_and_harms_nobody() {
    let (job, home, other) = (Job::of(2), Home::new(), Home::new());
    let first = job.start(0, &home.variable());
    let remedy = format!("copy {}", other.file().display());
    assert_refused(&finish(job.start(1, &other.variable())), &["set WEFTLINE_TOKEN", &remedy]);
    assert_refused(&finish(job.start(1, "")), &["set WEFTLINE_TOKEN", "cannot be made"]);

    std::fs::copy(home.file(), other.file()).unwrap();
    let ends = [job.start(1, &other.variable()), first].map(finish);
    assert!(ends.iter().all(|end| end.status == 0), "{}{}", ends[0].stderr, ends[1].stderr);
    assert_eq!(ends[1].stderr.matches("which has a different secret").count(), 1);
}

#[test]
fn a_file_means_the_same_however_an_editor_saved_it() {
    let saved = ["#", "#\n", "#\r\n", "\u{feff}#\r\n\r\n"].map(|form| form.replace('#', DIGITS));
    let homes =
        Vec::from_iter(saved.iter().chain([&DIGITS.to_uppercase()]).map(|text| Home::with(text, 0o400)));
    let job = Job::of(homes.len());
    assert_one_job(
        homes.iter().enumerate().map(|(rank, home)| job.start(rank, &home.variable())),
        homes.len(),
    );
}

#[test]
fn a_bad_file_is_an_error_unless_there_is_a_token() {
    let mut cases = vec![
        (Home::with("", 0o600), "is not 64 hexadecimal digits"),
        (Home::with(&DIGITS[..40], 0o600), "is not 64 hexadecimal digits"),
        (Home::with(DIGITS, 0o644), "chmod 600"),
        (Home::with(DIGITS, 0o620), "chmod 600"),
    ];
    if can_be_another_user() {
        let home = Home::with(DIGITS, 0o600);
        std::os::unix::fs::chown(home.file(), Some(ANOTHER_USER), None).unwrap();
        cases.push((home, "belongs to another user"));
    }
    for (home, words) in cases {
        let job = Job::of(2);
        for rank in [0, 1].map(|rank| job.start(rank, &home.variable())) {
            assert_refused(&finish(rank), &[home.file().to_str().unwrap(), words, "WEFTLINE_TOKEN"]);
        }
        assert_one_job(
            (0..2).map(|rank| job.start(rank, &format!("{} WEFTLINE_TOKEN=hush", home.variable()))),
            2,
        );
    }
}

#[test]
fn with_no_writable_home_one_hosts_ranks_meet_and_another_users_do_not() {
    let job = Job::of(3);
    let first = job.start(0, "");
    if can_be_another_user() {
        // The build's own folder may be closed to that user.
        let folder = tempfile::tempdir().unwrap();
        std::fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        assert!(Command::new("install").arg(PROGRAM).arg(folder.path()).status().unwrap().success());
        let program = folder.path().join("weftline");
        let mut rank = prepare(program.to_str().unwrap(), BENCH, &format!("{} WEFTLINE_RANK=1", job.0));
        assert_refused(&finish(rank.uid(ANOTHER_USER).spawn().unwrap()), &["a different secret"]);
    }
    assert_one_job([first, job.start(1, ""), job.start(2, "")], 3);
}

#[test]
fn two_jobs_of_one_user_are_kept_apart() {
    let (root, home) = (free_root(), Home::new());
    let start = |step: usize, rank: usize| {
        let place = format!("SLURM_JOB_ID=7 SLURM_STEP_ID={step} SLURM_STEP_NUM_TASKS=2 SLURM_PROCID={rank}");
        bench(&format!("{place} SLURM_STEP_NODELIST=localhost WEFTLINE_ROOT={root} {}", home.variable()))
    };
    let first = start(0, 0);
    assert_refused(&finish(start(1, 1)), &["a different secret", "each job its own port"]);
    assert_eq!([start(0, 1), first].map(|rank| finish(rank).status), [0, 0]);
}
