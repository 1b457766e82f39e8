//! Notices, failures and goodbyes.

use super::*;

#[test]
fn what_a_rank_floods_arrives_before_its_goodbye_and_is_replayed() {
    let mut bootstraps = world(12);
    let leaver = bootstraps.remove(8);
    leaver.announce(b"one");
    leaver.announce(b"two");
    leaver.fail(Error::new(ErrorKind::Aborted, "stop"));
    leaver.fail(Error::invalid("again"));
    drop(leaver);
    let notice = |body: &[u8]| Heard::Notice(8, body.to_vec());
    let expected = [notice(b"one"), notice(b"two"), Heard::Failed(ErrorKind::Aborted), Heard::Gone(8, true)];
    for bootstrap in &bootstraps {
        assert_eq!(Recorder::on(bootstrap).wait_for(4), expected);
    }
}

#[test]
fn ranks_that_leave_together_are_never_taken_for_dead() {
    for stride in [2, 3, 7, 9, 19] {
        let (stay, leave): (Vec<_>, Vec<_>) =
            world(20).into_iter().partition(|each| (each.rank().0 + 1) % stride == 0);
        let recorders: Vec<_> = stay.iter().map(Recorder::on).collect();
        let count = each(leave, drop).len();
        for recorder in &recorders {
            let heard = recorder.wait_for(count);
            assert!(
                heard.len() == count && heard.iter().all(|each| matches!(each, Heard::Gone(_, true))),
                "{heard:?}"
            );
        }
        stay[stay.len() - 1].announce(b"still here");
        for recorder in &recorders[..stay.len() - 1] {
            assert!(matches!(recorder.wait_for(count + 1)[count], Heard::Notice(..)));
        }
    }
}

#[test]
fn a_handler_may_drop_its_own_bootstrap() {
    struct Quitter(Mutex<Option<Bootstrap>>);
    impl Handler for Quitter {
        fn request(&self, _: Rank, _: &[u8], _: Vec<OwnedFd>, _: Reply) {}
        fn notice(&self, _: Rank, _: &[u8]) {}
        fn failed(&self, _: Error) {}
        fn gone(&self, _: Rank, _: Fate) {}
        fn tick(&self, _: Moment) {
            self.0.lock().unwrap().take();
        }
    }
    let mut bootstraps = world(2);
    let quitter = Arc::new(Quitter(Mutex::new(bootstraps.pop())));
    quitter.0.lock().unwrap().as_ref().unwrap().set_handler(Arc::downgrade(&quitter) as Weak<dyn Handler>);
    assert_eq!(Recorder::on(&bootstraps[0]).wait_for(1), [Heard::Gone(1, true)]);
}
