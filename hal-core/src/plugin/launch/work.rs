//! A launch's work as C structs. A plan crosses only when the plug-in has not seen it lately.

use std::any::Any;
use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, MutexGuard, PoisonError};

use super::Attached;
use super::kept::{Kept, Loan};
use crate::exec::image::{RouteRecord, Tables, WorkRecord};
use crate::exec::{Batch, Executor, Keep, Parts, PeerArguments, Route, Session, Span, Work};
use crate::plan::{Lane, Plan, Step};
use crate::plugin::object::{Object, Remote, Returned, attempt, foreign, receive};
use crate::plugin::value::{Blob, Cross, Json, Slice};
use crate::{Count, Error, Result, Stream};

/// The most plans that a session remembers.
const REMEMBERED: usize = 1024;

#[repr(C)]
pub struct RawBatch {
    session: Returned<Attached>,
    /// How many of the launch's work records are its own. They follow those of the batch before.
    work_count: usize,
    workers: u32,
}

/// Something of the caller's, with a number that stands for it and the means to fetch it. Null is none.
#[repr(C)]
struct Reference<C> {
    id: u64,
    this: *const c_void,
    fetch: unsafe extern "C" fn(*const c_void, *mut C) -> Blob,
}

/// The record that kernels get, with what would be in their image beside it.
#[repr(C)]
pub struct RawWork {
    record: WorkRecord,
    spans: Slice<Span>,
    peers: Slice<[u64; 2]>,
    more_buffers: Slice<u64>,
    /// The staged plan and the direct one, as JSON lists of lanes.
    plans: [Reference<Blob>; 2],
    keep: [Reference<Object>; 2],
}

impl RawWork {
    fn of(work: &Work) -> Self {
        unsafe extern "C" fn describe(this: *const c_void, out: *mut Blob) -> Blob {
            // SAFETY: the plan is lent for the launch, and the caller has room for the result.
            unsafe {
                attempt(out, || {
                    Ok(Json(Vec::from_iter((*this.cast::<Plan>()).lanes().iter().map(Lane::steps))).to_blob())
                })
            }
        }
        unsafe extern "C" fn retain(this: *const c_void, out: *mut Object) -> Blob {
            // SAFETY: likewise for the kept value.
            unsafe { attempt(out, || Ok(Object::boxed(Box::new(Loan((*this.cast::<Keep>()).clone()))))) }
        }
        fn pointer<T>(value: Option<&T>) -> *const c_void {
            value.map_or(std::ptr::null(), |value| std::ptr::from_ref(value).cast())
        }

        let plan = |plan: Option<&Plan>| Reference {
            id: plan.map_or(0, Plan::id),
            this: pointer(plan),
            fetch: describe,
        };
        let kept = |keep: Option<&Keep>| Reference {
            id: keep.map_or(0, |keep| Arc::as_ptr(keep).addr() as u64),
            this: pointer(keep),
            fetch: retain,
        };
        let Tables { spans, peers, more_buffers } = Tables::of(&work.call);
        Self {
            record: WorkRecord::of(work),
            spans: Slice::of(spans),
            peers: Slice::of(peers),
            more_buffers: Slice::of(more_buffers),
            plans: [Some(&work.staged), work.direct.as_ref()]
                .map(|route| plan(route.map(|route| &*route.plan))),
            keep: work.keep.each_ref().map(|keep| kept(keep.as_ref())),
        }
    }
}

/// The program's side. It reuses the memory of the thread's last launch.
pub fn with_raw_work(
    batches: &[Batch<'_>],
    launch: impl FnOnce(&[RawBatch], &[RawWork]) -> Result<()>,
) -> Result<()> {
    thread_local! {
        static ROOM: Cell<(Vec<RawBatch>, Vec<RawWork>)> = const { Cell::new((Vec::new(), Vec::new())) };
    }
    let (mut raw, mut work) = ROOM.try_with(Cell::take).unwrap_or_default();
    raw.clear();
    work.clear();
    for batch in batches {
        let Some(Attached::Remote(session)) = (batch.session as &dyn Any).downcast_ref() else {
            return Err(foreign());
        };
        raw.push(RawBatch { session: session.lend(), work_count: batch.work.len(), workers: batch.workers });
        work.extend(batch.work.iter().map(RawWork::of));
    }
    let outcome = launch(&raw, &work);
    let _ = ROOM.try_with(|room| room.set((raw, work)));
    outcome
}

/// What a session needs on the plug-in's side to make work again.
#[derive(Default)]
pub struct Decoder {
    work: Vec<Work>,
    plans: HashMap<u64, Arc<Plan>>,
    spare_spans: Vec<Vec<Span>>,
    spare_pairs: Vec<Vec<[u64; 2]>>,
    spare_words: Vec<Vec<u64>>,
}

fn refill<T: Copy>(spare: &mut Vec<Vec<T>>, elements: &[T]) -> Vec<T> {
    let mut list = spare.pop().unwrap_or_default();
    list.clear();
    list.extend_from_slice(elements);
    list
}

impl Decoder {
    /// # Safety
    /// The launch that lent the reference must not have returned.
    unsafe fn route(&mut self, plan: &Reference<Blob>, record: RouteRecord) -> Result<Route> {
        if !self.plans.contains_key(&plan.id) {
            // SAFETY: the caller's promise.
            let Json(lanes) =
                unsafe { Json::<Vec<Vec<Step>>>::import(receive(|out| (plan.fetch)(plan.this, out))?) }?;
            if self.plans.len() >= REMEMBERED {
                self.plans.clear();
            }
            self.plans.insert(plan.id, Arc::new(Plan::new(lanes.into_iter().map(Lane::new).collect())));
        }
        Ok(Route { plan: self.plans[&plan.id].clone(), chunk: Count(record.chunk as usize) })
    }

    /// # Safety
    /// As for [`Self::route`].
    unsafe fn keep(kept: &Kept, value: &Reference<Object>) -> Result<Option<Keep>> {
        // SAFETY: the caller's promise.
        let fetch = || unsafe { Remote::new(receive(|out| (value.fetch)(value.this, out))?) };
        (!value.this.is_null()).then(|| kept.get(value.id, fetch)).transpose()
    }

    /// # Safety
    /// As for [`Self::route`].
    unsafe fn add(&mut self, raw: &RawWork, kept: &Kept) -> Result<()> {
        // SAFETY: the caller's promise.
        let (tables, routes, keep) = unsafe {
            let direct = (!raw.plans[1].this.is_null())
                .then(|| self.route(&raw.plans[1], raw.record.direct))
                .transpose()?;
            (
                Tables {
                    spans: raw.spans.get(),
                    peers: raw.peers.get(),
                    more_buffers: raw.more_buffers.get(),
                },
                (self.route(&raw.plans[0], raw.record.staged)?, direct),
                [Self::keep(kept, &raw.keep[0])?, Self::keep(kept, &raw.keep[1])?],
            )
        };
        let Self { work, spare_spans, spare_pairs, spare_words, .. } = self;
        let decoded = raw.record.to_work(
            tables,
            routes,
            keep,
            |spans| refill(spare_spans, spans),
            |pairs| refill(spare_pairs, pairs),
            |words| refill(spare_words, words),
        );
        work.push(decoded.ok_or_else(|| Error::unsupported("the plug-in is older than this call"))?);
        Ok(())
    }
}

/// One session's share of a launch. Its work lasts as long as this does.
struct Share<'a> {
    session: &'a dyn Session,
    decoder: MutexGuard<'a, Decoder>,
    workers: u32,
}

impl Share<'_> {
    fn batch(&self) -> Batch<'_> {
        Batch { session: self.session, work: &self.decoder.work, workers: self.workers }
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        let Decoder { work, spare_spans, spare_pairs, spare_words, .. } = &mut *self.decoder;
        for Work { call, .. } in work.drain(..) {
            if let Parts::Listed(spans) = call.parts {
                spare_spans.push(spans);
            }
            if let PeerArguments::Buffers(pairs) | PeerArguments::Counts(pairs) = call.peers {
                spare_pairs.push(pairs);
            }
            if !call.operands.is_empty() {
                spare_words.push(call.operands);
            }
        }
    }
}

impl Attached {
    /// The plug-in's side.
    ///
    /// # Safety
    /// As for [`Executor::launch`], with what [`with_raw_work`] has made of its arguments.
    pub unsafe fn launch<'a>(
        executor: &dyn Executor,
        stream: Stream,
        batches: &'a [RawBatch],
        mut work: &[RawWork],
    ) -> Result<()> {
        let mut share = |batch: &'a RawBatch| {
            let (Self::Local(session, decoder, kept), Some(own)) =
                (batch.session.get()?, work.split_off(..batch.work_count))
            else {
                return Err(foreign());
            };
            let decoder = decoder.lock().unwrap_or_else(PoisonError::into_inner);
            let mut share = Share { session: &**session, decoder, workers: batch.workers };
            // SAFETY: the launch has not returned.
            own.iter().try_for_each(|raw| unsafe { share.decoder.add(raw, kept) }).map(|()| share)
        };
        // SAFETY: the caller's promise.
        let launch = |batches: &[Batch<'_>]| unsafe { executor.launch(stream, batches) };
        if let [batch] = batches {
            return launch(&[share(batch)?.batch()]);
        }
        let shares = batches.iter().map(share).collect::<Result<Vec<_>>>()?;
        launch(&Vec::from_iter(shares.iter().map(Share::batch)))
    }
}
