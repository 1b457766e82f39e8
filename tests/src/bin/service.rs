//! One rank of the long-lived jobs that the scenarios on test hosts start. A wrong result is a panic.

use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use clap::Parser;
use weftline::{
    Buffers, Builder, Communicator, ErrorKind, Features, Group, Launch, Operation, Operator, Rank, Result,
    UniqueId,
};

#[derive(Parser)]
enum Role {
    /// Meets by an id that rank 0 makes with no setting, and passes on in a file
    ById { file: PathBuf },
    /// Rank 0 polls its status, and the others wait for it with no timeout. Each shrinks once after its failure
    Idle,
    /// Makes calls for ever, shrinks after each failure and takes in every newcomer
    Survivor,
    /// Makes many communicators, and says what they cost while idle
    Crowd {
        count: usize,
        #[arg(long)]
        net_only: bool,
    },
    /// Connects, loses every other rank, shrinks and takes them back, and says how long each took
    Scale,
}

fn main() -> Result<()> {
    let builder = Builder::new().backend("host");
    match Role::parse() {
        Role::ById { file } => by_id(&builder, &file),
        Role::Idle => idle(&builder.connect_from_env()?),
        Role::Survivor => survive(builder.connect_from_env()?),
        Role::Crowd { count, net_only } => {
            crowd(&builder.disable(if net_only { Features::SHM } else { Features::NONE }), count)
        }
        Role::Scale => scale(&builder),
    }
}

/// Has every pair of ranks exchange a message, and all ranks add something up.
fn exercise(job: &Communicator) -> Result<()> {
    let (me, size) = (job.rank().0, job.size() as u32);
    let (sent, mut received) = ([me], vec![[u32::MAX]; size as usize]);
    let mut group = Group::new();
    for (slot, peer) in received.iter_mut().zip(0..) {
        group
            .add(job, Operation::send(Buffers::input(&sent), peer))
            .add(job, Operation::receive(Buffers::output(slot), peer));
    }
    group.run()?;
    assert_eq!(received.concat(), Vec::from_iter(0..size));
    add_up(job)
}

fn add_up(job: &Communicator) -> Result<()> {
    let (mut sum, size) = ([job.rank().0 + 1], job.size() as u32);
    job.all_reduce_in_place(&mut sum, Operator::Sum).map(|()| assert_eq!(sum, [size * (size + 1) / 2]))
}

fn by_id(builder: &Builder, file: &PathBuf) -> Result<()> {
    let launch = Launch::from_env()?.expect("a launcher");
    if launch.rank == Rank(0) {
        let draft = file.with_extension("draft");
        std::fs::write(&draft, UniqueId::new()?.to_string())
            .and_then(|()| std::fs::rename(draft, file))
            .unwrap();
    }
    while !file.exists() {
        std::thread::sleep(Duration::from_millis(10));
    }
    let job = builder.connect(std::fs::read_to_string(file).unwrap().parse()?, launch.rank, launch.size)?;
    exercise(&job)?;
    exercise(&job.shrink([])?)?;
    exercise(&job.split(Some(0), -i64::from(job.rank().0))?.unwrap())
}

fn idle(job: &Communicator) -> Result<()> {
    add_up(job)?;
    println!("idle");
    let error = loop {
        let outcome = if job.rank() == Rank(0) {
            job.status()
        } else {
            job.run(Operation::receive_patiently(Buffers::output(&mut [0_u8]), 0))
        };
        match outcome {
            Ok(()) => std::thread::sleep(Duration::from_millis(50)),
            Err(error) => break error,
        }
    };
    eprintln!("{error}");
    let smaller = job.shrink(error.peer())?;
    exercise(&smaller)?;
    println!("went on with {:?}", Vec::from_iter(smaller.original_ranks().iter().map(|rank| rank.0)));
    Ok(())
}

/// Prints a line `job TIME IS_FRESH NAMES` for each communicator's first step, and on rank 0 for every step. The time
/// is from before the step, and each process has a random name.
fn survive(mut job: Communicator) -> Result<()> {
    let name = fastrand::u32(..);
    println!("process {} is {}", std::process::id(), job.original_ranks()[job.rank().index()]);
    let (mut is_fresh, mut is_new) = (job.admitted().is_empty(), true);
    loop {
        let step = || {
            let (time, mut all) = (SystemTime::UNIX_EPOCH.elapsed().unwrap(), vec![0; 2 * job.size()]);
            job.all_gather(&[name, job.newcomers() as u32], &mut all)?;
            assert_eq!(all[2 * job.rank().index()], name);
            add_up(&job)?;
            if is_new || job.rank() == Rank(0) {
                println!("job {} {is_fresh} {:?}", time.as_micros(), Vec::from_iter(all.iter().step_by(2)));
            }
            std::thread::sleep(Duration::from_millis(100));
            if all[1] > 0 { job.grow(Duration::ZERO) } else { Ok(None) }
        };
        let next = match step().inspect_err(|error| eprintln!("{error}")) {
            Ok(larger) => larger,
            Err(_) if job.status().is_ok() => None,
            Err(error) => Some(shrink(&job, error.peer())?),
        };
        is_new = next.is_some();
        if let Some(next) = next {
            (job, is_fresh) = (next, false);
        }
    }
}

fn shrink(job: &Communicator, blamed: Option<Rank>) -> Result<Communicator> {
    job.shrink(blamed).or_else(|error| {
        eprintln!("{error}");
        if error.kind() == ErrorKind::Aborted { Err(error) } else { shrink(job, error.peer()) }
    })
}

fn crowd(builder: &Builder, count: usize) -> Result<()> {
    let first = builder.connect_from_env()?;
    let make = |index: usize| {
        let job = if index.is_multiple_of(2) {
            first.split(Some(0), 0)?.unwrap()
        } else {
            builder.connect_from_env()?
        };
        exercise(&job).map(|()| job)
    };
    let jobs = (1..count).map(make).collect::<Result<Vec<_>>>()?;
    let cpu =
        || Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime)).unwrap();
    std::thread::sleep(Duration::from_secs(5));
    let (before, start) = (cpu(), Instant::now());
    std::thread::sleep(Duration::from_secs(3));
    let load = 100.0 * (cpu() - before).as_secs_f64() / start.elapsed().as_secs_f64();
    let [descriptors, threads] =
        ["fd", "task"].map(|folder| std::fs::read_dir(format!("/proc/self/{folder}")).unwrap().count());
    println!(r#"{{"descriptors": {descriptors}, "threads": {threads}, "percent_of_a_core": {load:.2}}}"#);
    jobs.iter().chain([&first]).try_for_each(exercise)
}

fn scale(builder: &Builder) -> Result<()> {
    let start = Instant::now();
    let job = builder.connect_from_env()?;
    if !job.admitted().is_empty() {
        return add_up(&job);
    }
    let report = |what: &str, start: Instant, made: &Communicator| {
        let took = start.elapsed();
        add_up(made).map(|()| {
            (made.rank() == Rank(0)).then(|| println!("{what} {} ranks took {took:.1?}", made.size()))
        })
    };
    report("connecting", start, &job)?;
    let doomed = job.rank().0 % 2 == 1;
    // No rank dies before all have ended their last call.
    let _ = job.split(None, 0);
    if doomed {
        std::process::exit(1);
    }
    let blamed = job.barrier().unwrap_err().peer();
    let start = Instant::now();
    let smaller = shrink(&job, blamed)?;
    report("shrinking to", start, &smaller)?;
    let start = Instant::now();
    let whole = smaller.grow(Duration::from_secs(120))?.expect("newcomers");
    assert_eq!((whole.rank(), whole.size()), (job.rank(), job.size()));
    report("growing to", start, &whole).map(drop)
}
