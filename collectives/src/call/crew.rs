//! Shares a launch's workers among crews, each of which runs its work apart from the others.

/// Some workers, and the work that they share.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Crew {
    /// The number of channels that the work is spread over. More workers than that would be idle.
    pub channels: u32,
    /// About the bytes that the work moves.
    pub weight: u64,
    pub workers: u32,
    /// The first of its workers in the launch.
    pub first: u32,
}

impl Crew {
    /// How many channels the busiest worker runs in turn.
    fn laps(&self) -> u32 {
        self.channels.div_ceil(self.workers)
    }

    /// The bytes that the busiest worker moves.
    fn duration(&self) -> u64 {
        self.weight / u64::from(self.channels) * u64::from(self.laps())
    }

    /// How many more workers would save a lap.
    fn wish(&self) -> Option<u32> {
        (self.laps() > 1).then(|| self.channels.div_ceil(self.laps() - 1) - self.workers)
    }
}

/// Gives each crew one worker, and the rest of `budget` to whichever would finish last. Returns the number handed out.
pub(super) fn staff(crews: &mut [Crew], budget: u32) -> u32 {
    let has_enough = crews.iter().map(|crew| crew.channels).sum::<u32>() <= budget;
    crews.iter_mut().for_each(|crew| crew.workers = if has_enough { crew.channels } else { 1 });
    let mut spare = budget.saturating_sub(crews.iter().map(|crew| crew.workers).sum());
    loop {
        let wishes =
            crews.iter_mut().filter_map(|crew| Some((crew.wish().filter(|&more| more <= spare)?, crew)));
        let Some((more, crew)) = wishes.max_by_key(|(_, crew)| crew.duration()) else { break };
        crew.workers += more;
        spare -= more;
    }
    crews.iter_mut().fold(0, |used, crew| {
        crew.first = used;
        used + crew.workers
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn workers<const N: usize>(work: [(u32, u64); N], budget: u32) -> [u32; N] {
        let mut crews = work.map(|(channels, weight)| Crew { channels, weight, ..Crew::default() });
        let used = staff(&mut crews, budget);
        assert_eq!(used, crews[N - 1].first + crews[N - 1].workers);
        crews.map(|crew| crew.workers)
    }

    #[test]
    fn workers_go_where_the_data_is() {
        assert_eq!(workers([(32, 1 << 28), (1, 8), (1, 8)], 18), [16, 1, 1]);
        assert_eq!(workers([(8, 4 << 20), (8, 2 << 20), (8, 1 << 20), (8, 1 << 20)], 16), [8, 4, 2, 2]);
    }

    #[test]
    fn no_worker_is_taken_that_would_be_idle() {
        assert_eq!(workers([(2, 1 << 28), (3, 8)], 32), [2, 3]);
        assert_eq!(workers([(8, 1 << 28)], 7), [4]);
    }

    #[test]
    fn every_crew_has_a_worker() {
        assert_eq!(workers([(4, 1 << 28), (4, 0), (4, 0)], 1), [1, 1, 1]);
    }
}
