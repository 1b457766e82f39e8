//! The steps of a round, and the memory that they use. A wrong result is a panic.

use weftline::hal::exec::Recorder;
use weftline::{Buffer, Operation, Result, Window};

use super::round::{Round, STEPS};
use crate::model::{Case, Draw, Form, Storage};
use crate::world::{Batch, Player, Stage, stream};

const PUT_LEN: usize = 512 << 10;
const SCRIBBLE: u8 = 0;

pub enum Step {
    Call(Case),
    /// A call on the rank's stream and a replay on another, with no wait between them. Without graphs, two calls.
    Mixed([Case; 2]),
    /// Each rank fills the next one's window, and signals it.
    Put,
}

impl Step {
    pub fn all(round: &Round, draw: &mut Draw) -> Vec<Self> {
        let sizes = if round.is_zero_copy { 128 << 10..=2 << 20 } else { 0..=256 << 10 };
        // Regression tests name their rounds by seed, and another form here would change the calls of every round. Later
        // forms are drawn after a split or a shrink.
        let is_later = |form: &Form| matches!(form, Form::GatherUneven | Form::ScatterUneven);
        let forms = Vec::from_iter(Form::ALL.into_iter().filter(|form| !is_later(form)));
        let mut cases = draw.several(&forms, 2 * STEPS, sizes).into_iter();
        let mut case = |rng: &mut fastrand::Rng| {
            let (case, storage) =
                (cases.next().unwrap(), [Storage::Registered, Storage::Window][rng.usize(..2)]);
            if round.is_zero_copy { case.stored(storage) } else { case }
        };
        let step = |_| match draw.rng.u8(..6) {
            0 => Self::Put,
            1 => Self::Mixed([(); 2].map(|()| case(&mut draw.rng))),
            _ => Self::Call(case(&mut draw.rng)),
        };
        (0..STEPS).map(step).collect()
    }

    pub fn cases(&self) -> &[Case] {
        match self {
            Self::Call(case) => std::slice::from_ref(case),
            Self::Mixed(cases) => cases,
            Self::Put => &[],
        }
    }
}

/// One rank's memory for the steps.
pub struct Room {
    pub stage: Stage,
    window: Window<u8>,
    outgoing: Buffer<u8>,
}

impl Room {
    pub fn new(player: &Player, size: usize) -> Result<Self> {
        Ok(Self {
            stage: Stage::try_new(player, size)?,
            window: player.window(PUT_LEN)?,
            outgoing: player.allocate(PUT_LEN)?,
        })
    }

    /// Runs a step, and overwrites its memory as soon as it has ended. `on_start` comes after the loading.
    pub fn play(&mut self, player: &Player, step: &Step, on_start: impl FnOnce()) -> Result<()> {
        if let Step::Put = step {
            return self.put(player, on_start);
        }
        let batch = self.stage.load(step.cases());
        let recorder = player.device().executor().recorder().ok().filter(|_| matches!(step, Step::Mixed(_)));
        let outcome = match recorder {
            Some(recorder) => mix(player, recorder, &batch, on_start),
            None => {
                on_start();
                let queued =
                    (0..step.cases().len()).map(|case| batch.enqueue_one(case, player, player.stream));
                queued.fold(Ok(()), Result::and).and(player.finish())
            }
        };
        if outcome.is_ok() {
            batch.check()
        } else {
            batch.check_right_or_poisoned()
        }
        batch.scribble();
        outcome
    }

    fn put(&mut self, player: &Player, on_start: impl FnOnce()) -> Result<()> {
        let [next, previous] =
            [1, player.size() - 1].map(|ahead| ((player.number() + ahead) % player.size()) as u32);
        self.outgoing.write(0, &vec![1 + player.number() as u8; PUT_LEN])?;
        // No put comes before its window has been overwritten.
        player.call(Operation::barrier())?;
        on_start();
        player.call(Operation::put(&self.outgoing, &self.window, next, 0))?;
        player.call(Operation::signal(&self.window, next))?;
        player.call(Operation::wait(&self.window, previous))?;
        assert!(self.window_holds(1 + previous as u8), "the put of rank {previous} is not whole");
        self.scribble_window();
        Ok(())
    }

    pub fn scribble_window(&mut self) {
        self.window.write(0, &vec![SCRIBBLE; PUT_LEN]).unwrap();
    }

    /// Asserts that no peer has written since the memory of `step`, and the window, were overwritten.
    pub fn check_scribbled(&self, step: Option<&Step>) {
        assert!(self.window_holds(SCRIBBLE), "a put has landed late");
        self.stage.place(step.map_or(&[], Step::cases)).check_scribbled();
    }

    fn window_holds(&self, byte: u8) -> bool {
        let mut found = vec![0; PUT_LEN];
        self.window.read(0, &mut found).unwrap();
        found == vec![byte; PUT_LEN]
    }
}

fn mix(player: &Player, recorder: &dyn Recorder, batch: &Batch<'_>, on_start: impl FnOnce()) -> Result<()> {
    let (other, mut recorded) = (stream(player.device(), 1), Ok(()));
    // SAFETY: the streams live as long as the process, and the batch's memory until both have been waited for.
    unsafe {
        // A call that is recorded after a failure says so, and is replayed all the same.
        let mut record = || {
            recorded = batch.enqueue_one(1, player, other);
            Ok(())
        };
        let graph = recorder.record(other, &mut record).unwrap();
        on_start();
        let queued = batch.enqueue_one(0, player, player.stream);
        graph.replay(other).unwrap();
        recorded.and(queued).and(player.synchronize(other)).and(player.finish())
    }
}
