//! A server that outlives the loss of ranks and hosts, takes them back, and stops cleanly on SIGTERM.
//!
//! Rank 0 reads a number from each TCP connection, and answers how many primes lie below it. All ranks share the work.
//!
//! `weftline run -n 2 --restart 100 --nodes 3 --node-rank $I --root node0:29400 -- server 0.0.0.0:8000`

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use weftline::{Buffers, Builder, Communicator, Error, ErrorKind, Operation, Operator, Rank, Result};

/// The first word of what rank 0 tells all ranks to do. The second is the request's number.
const COUNT: u64 = 0;
const GROW: u64 = 1;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:8000".into());
    // A rank that is started again waits here, until the running job takes it in.
    let mut job = Builder::new().backend("host").connect_from_env()?;
    let is_stopping = Arc::new(AtomicBool::new(false));
    for signal in [SIGTERM, SIGINT] {
        signal_hook::flag::register(signal, is_stopping.clone())?;
    }
    let mut front = None;
    println!("{} of {} is serving", job.rank(), job.size());
    // A request that has been read is answered before rank 0 stops.
    while !is_stopping.load(Ordering::Relaxed)
        || front.as_ref().is_some_and(|front: &Front| front.request.is_some())
    {
        // Whichever process holds rank 0 takes the requests.
        front = (job.rank() == Rank(0))
            .then(|| front.take().map_or_else(|| Front::open(&address), Ok))
            .transpose()?;
        match step(&job, front.as_mut()) {
            Ok(None) => continue,
            Ok(Some(larger)) => job = larger,
            // A newcomer has failed, which does the job no harm.
            Err(error) if job.status().is_ok() => eprintln!("{error}"),
            Err(error) => job = recover(&job, error)?,
        }
        println!("{} of {} is serving", job.rank(), job.size());
    }
    println!("{} has stopped", job.rank());
    Ok(())
}

/// Carries out rank 0's next order, and returns the larger job if that was to grow.
fn step(job: &Communicator, mut front: Option<&mut Front>) -> Result<Option<Communicator>> {
    let mut order = [COUNT, 0];
    if let Some(front) = &mut front {
        // With no request the ranks count nothing, which lets each look at its signals a few times a second.
        order = if front.request.is_none() && job.newcomers() > 0 {
            [GROW, 0]
        } else {
            [COUNT, front.next().unwrap_or(0)]
        };
    }
    // Rank 0 may be held up for any time, and the wait still ends if its host is lost.
    job.run(Operation::broadcast(Buffers::in_place(&mut order), 0).timeout(None))?;
    let [COUNT, limit] = order else { return job.grow(Duration::from_secs(1)) };
    if limit > 0 {
        println!("{} counts below {limit}", job.rank());
    }

    let is_prime = |&number: &u64| number > 1 && (2..=number.isqrt()).all(|factor| number % factor != 0);
    let is_ours = |number: &u64| number / 1000 % job.size() as u64 == u64::from(job.rank().0);
    let mut primes = [(0..limit).filter(is_ours).filter(is_prime).count() as u64];
    job.all_reduce_in_place(&mut primes, Operator::Sum)?;
    // After a failure the request is still there, and the ranks that are left do it again.
    if let Some((mut client, _)) = front.and_then(|front| front.request.take()) {
        let _ = writeln!(client, "{} by {} ranks", primes[0], job.size());
    }
    Ok(None)
}

/// Shrinks the job, again if need be. A rank on the smaller side of a partition gets an error, and is restarted.
fn recover(job: &Communicator, mut error: Error) -> Result<Communicator> {
    loop {
        eprintln!("{error}");
        error = match job.shrink(error.peer()) {
            Err(another)
                if matches!(
                    another.kind(),
                    ErrorKind::PeerLost | ErrorKind::Timeout | ErrorKind::Network
                ) =>
            {
                another
            }
            outcome => return outcome,
        };
    }
}

/// Rank 0's socket, and the request that it has yet to answer.
struct Front {
    listener: TcpListener,
    request: Option<(TcpStream, u64)>,
}

impl Front {
    fn open(address: &str) -> io::Result<Self> {
        // The last rank 0 may be on this host, and about to let go of the port.
        let again = |_| {
            std::thread::sleep(Duration::from_secs(1));
            TcpListener::bind(address)
        };
        let listener = TcpListener::bind(address).or_else(again)?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, request: None })
    }

    /// The number of the present request. With none, this waits a moment for one.
    fn next(&mut self) -> Option<u64> {
        for _ in 0..20 {
            self.request = self.request.take().or_else(|| read_request(self.listener.accept().ok()?.0));
            if let Some((_, number)) = self.request {
                return Some(number);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        None
    }
}

fn read_request(client: TcpStream) -> Option<(TcpStream, u64)> {
    let mut line = String::new();
    client.set_read_timeout(Some(Duration::from_secs(5))).ok()?;
    BufReader::new((&client).take(32)).read_line(&mut line).ok()?;
    let number =
        line.trim().parse::<u32>().inspect_err(|cause| _ = writeln!(&client, "error: {cause}")).ok()?;
    Some((client, number.into()))
}
