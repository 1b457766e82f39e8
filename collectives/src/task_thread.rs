//! A thread that runs tasks in order.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use weftline_hal_core::{Error, Result};

use crate::sync::lock;

type Task = Box<dyn FnOnce() + Send>;

/// A thread that starts when there is a task. It ends when it has been idle for a while, or after this handle is dropped.
pub(crate) struct TaskThread {
    name: &'static str,
    linger: Duration,
    tasks: Arc<Mutex<Option<Sender<Task>>>>,
}

impl TaskThread {
    pub fn new(name: &'static str, linger: Duration) -> Self {
        Self { name, linger, tasks: Arc::default() }
    }

    pub fn push(&self, task: impl FnOnce() + Send + 'static) -> Result<()> {
        let tasks = &mut *lock(&self.tasks);
        let sender = match tasks {
            Some(sender) => sender,
            None => {
                let ((sender, receiver), slot, linger) =
                    (channel::<Task>(), Arc::downgrade(&self.tasks), self.linger);
                // Tasks are sent under the lock, so none can come between the last look and the end.
                let next = move || {
                    receiver.recv_timeout(linger).ok().or_else(|| {
                        let slot = slot.upgrade();
                        let mut sender = slot.as_deref().map(lock);
                        receiver
                            .try_recv()
                            .inspect_err(|_| sender.iter_mut().for_each(|sender| **sender = None))
                            .ok()
                    })
                };
                let thread = std::thread::Builder::new().name(self.name.into());
                let thread = thread.spawn(|| std::iter::from_fn(next).for_each(|task| task()));
                thread.map_err(|cause| Error::system("starting a thread", cause))?;
                tasks.insert(sender)
            }
        };
        sender.send(Box::new(task)).map_err(|_| Error::invalid("the communicator's thread has ended"))
    }
}
