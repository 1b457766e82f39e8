//! One rank of a round. A wrong result is a panic.

use std::process::ExitCode;
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use rustix::process::{Signal, getpid, kill_process};
use weftline::{Builder, DataType, Features, Launch, Operation, Operator, Rank, Result};

use super::Options;
use super::round::{ENDLESS, Event, Harm, Moment, Round};
use super::steps::{Room, Step};
use crate::model::{Case, Draw, Form};
use crate::world::{Player, Stage, World};

const LARGEST: usize = 256 << 10;

pub fn main(options: &Options, round: &Round) -> ExitCode {
    let rank = Launch::from_env().unwrap().expect("a launcher").rank.index();
    let is_victim = rank == round.victim;
    let mut builder = Builder::new().backend(&options.backend);
    builder.connect_all(1).unwrap();
    if let Some(net) = &options.net {
        builder = builder.net(net).disable(Features::P2P | Features::SHM);
    }
    if options.launcher.is_none() {
        Event::Ready.tell();
        std::io::read_to_string(std::io::stdin()).unwrap();
    }

    // Of two ranks, the higher is no majority while the lower is only stopped.
    let builder = builder.majority((round.size, round.victim, round.harm) != (2, 0, Harm::Stop));
    let mut job = Job::default();
    let outcome = job.play(&builder.timeout(round.timeout), round, rank);
    if is_victim && round.is_fatal() {
        // This rank's harm is on the way.
        std::thread::sleep(ENDLESS);
    }
    job.room.iter_mut().for_each(Room::scribble_window);
    Event::Ended(outcome.clone().err(), SystemTime::now()).tell();
    job.fuse.take().into_iter().for_each(|fuse| fuse.join().unwrap());
    if let (Err(_), true, Some(world)) = (outcome, round.is_in_a_call(), job.world.take()) {
        let excluded = (round.harm == Harm::Stop).then_some(Rank(round.victim as u32));
        let shrunk = World::new(vec![world.players[0].shrink(excluded).unwrap()], None, false);
        assert_eq!(shrunk.size(), round.size - usize::from(round.is_fatal()));
        // A victim that was paused has now come out of its call too.
        job.room.take().inspect(|room| room.check_scribbled(job.last_step.as_ref()));
        drop(world);
        shrunk.verify(&draw(round, shrunk.size()).several(&Form::ALL, 4, 0..=LARGEST));
        Event::Recovered.tell();
    }
    ExitCode::SUCCESS
}

fn draw(round: &Round, size: usize) -> Draw {
    Draw { rng: fastrand::Rng::with_seed(round.seed), size, in_order: false }
}

/// What a rank has made so far.
#[derive(Default)]
struct Job {
    room: Option<Room>,
    world: Option<World>,
    last_step: Option<Step>,
    fuse: Option<JoinHandle<()>>,
}

impl Job {
    /// Takes the round's steps, until the first error.
    fn play(&mut self, builder: &Builder, round: &Round, rank: usize) -> Result<()> {
        let (mut draw, is_victim) = (draw(round, round.size), rank == round.victim);
        let mut steps = Step::all(round, &mut draw);
        let [usual, odd] = disagreement(&mut draw);
        let footprint = |cases: &[Case]| cases.iter().map(Stage::footprint).sum();
        let size = steps
            .iter()
            .map(|step| footprint(step.cases()))
            .fold(footprint(&[usual.clone(), odd.clone()]), usize::max);
        if let (Harm::Mismatch, Moment::Call(step)) = (round.harm, round.moment) {
            steps[step] = Step::Call(if is_victim { odd } else { usual });
        }
        let mut reach = |moment| {
            if moment == round.moment && is_victim {
                self.fuse = light_fuse(round);
            }
        };

        reach(Moment::SetUp);
        let player =
            &self.world.insert(World::new(vec![builder.connect_from_env()?], None, false)).players[0];
        let room = self.room.insert(Room::new(player, size)?);
        player.call(Operation::barrier())?;
        std::thread::scope(|scope| {
            let abort_soon = || {
                std::thread::sleep(round.fuse + Duration::from_millis(20));
                player.abort();
            };
            steps.into_iter().enumerate().try_for_each(|(number, step)| {
                room.play(player, self.last_step.insert(step), || {
                    reach(Moment::Call(number));
                    if (round.harm, round.moment, rank)
                        == (Harm::Pause, Moment::Call(number), round.aborter())
                    {
                        scope.spawn(abort_soon);
                    }
                })
            })
        })?;
        if let moment @ (Moment::Split | Moment::Shrink) = round.moment {
            reach(moment);
            regroup(player, round, moment)?;
        }
        // The others must need the victim once more, however long its fuse is.
        if is_victim && round.is_fatal() { Ok(()) } else { player.call(Operation::barrier()) }
    }
}

/// Splits or shrinks, and makes calls on the new communicator.
fn regroup(parent: &Player, round: &Round, moment: Moment) -> Result<()> {
    let colour = (parent.number() as u64 & round.seed & 1) as u32;
    let child = if moment == Moment::Split {
        parent.split(Some(colour), 0)?.unwrap()
    } else {
        parent.shrink(None)?
    };
    let child = World::new(vec![child], None, false);
    let steps = draw(round, child.size()).several(&Form::ALL, 4, 0..=LARGEST).into_iter().map(Step::Call);
    let steps: Vec<Step> = steps.collect();
    let size = steps.iter().flat_map(Step::cases).map(Stage::footprint).max().unwrap();
    let mut room = Room::new(&child.players[0], size)?;
    steps.iter().try_for_each(|step| room.play(&child.players[0], step, || ()))
}

/// Two calls that differ in one thing. In both, every rank needs every other.
fn disagreement(draw: &mut Draw) -> [Case; 2] {
    let count = 1 << draw.rng.u8(..16);
    let usual = (Form::AllReduce, DataType::F32, Operator::Sum, count);
    let mut odd = usual;
    match draw.rng.u8(..5) {
        0 => odd.0 = Form::AllGather,
        1 => odd.1 = DataType::I32,
        2 => odd.2 = Operator::Max,
        3 => odd.3 += 1,
        _ => odd.3 = (1 << 16) / count + 2 * usize::from(count == 256),
    }
    [usual, odd].map(|(form, data_type, operator, count)| draw.case(form, data_type, operator, count))
}

/// Gives the thread that does the harm, if one does.
fn light_fuse(&Round { harm, fuse, .. }: &Round) -> Option<JoinHandle<()>> {
    let strike = move || {
        std::thread::sleep(fuse);
        Event::Harmed(SystemTime::now()).tell();
        if harm == Harm::Exit {
            std::process::exit(0);
        }
        kill_process(getpid(), if harm == Harm::Kill { Signal::KILL } else { Signal::STOP }).unwrap();
    };
    match harm {
        Harm::Delay => std::thread::sleep(fuse * 20),
        Harm::Mismatch => Event::Harmed(SystemTime::now()).tell(),
        Harm::Kill | Harm::Exit | Harm::Stop | Harm::Pause => return Some(std::thread::spawn(strike)),
    }
    None
}
