//! Safe calls on cudarc's slices and streams. This needs the `cudarc` feature.
//!
//! ```no_run
//! use weftline::cuda::{OnStream, cudarc::driver::CudaContext};
//! use weftline::{Builder, Operator};
//!
//! let stream = CudaContext::new(0)?.default_stream();
//! let communicator = Builder::new().backend("cuda").connect_from_env()?;
//! let mut data = stream.clone_htod(&[1.0_f32; 1024])?;
//! let calls = OnStream::new(&communicator, &stream)?;
//! calls.all_reduce_in_place(&mut data, Operator::Sum)?;
//! calls.completion()?.wait()?;
//! assert_eq!(stream.clone_dtoh(&data)?[0], communicator.size() as f32);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod group;
mod inference;
mod loan;
mod one_sided;

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

pub use cudarc;
use cudarc::driver::sys::CUstreamCaptureStatus;
use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DriverError};
use weftline_collectives::{AllToAllLayout, Buffers, Communicator, Completion, Operation, Reduction};
use weftline_hal_core::{Address, Backend, Element, Error, ErrorKind, Rank, Result, Stream};
use weftline_hal_cuda::CudaBackend;

pub use self::group::StreamGroup;
pub use self::inference::{DeviceCounts, ExpertRows, RmsNorm, Scale};
use self::loan::Loan;

mod sealed {
    pub trait Sealed {
        /// Whether a mutable borrow of it excludes every other use of its allocation.
        const IS_WHOLE: bool = false;
    }
}

/// Device memory that cudarc keeps track of: a `CudaSlice`, or a view of one.
pub trait Tracked: sealed::Sealed {}

impl<T> sealed::Sealed for CudaSlice<T> {
    const IS_WHOLE: bool = true;
}
impl<T> sealed::Sealed for CudaView<'_, T> {}
impl<T> sealed::Sealed for CudaViewMut<'_, T> {}
impl<S: sealed::Sealed> Tracked for S {}

/// A communicator's calls, queued on a stream.
///
/// The calls return before they have run, and borrow their buffers only until then: each buffer's later uses, and
/// its release, wait for the call. A failure shows in [`Self::completion`] and in every later call.
///
/// cudarc frees a slice on the stream that allocated it. If that is another stream, it is made to wait for
/// the call. The exception is a whole `CudaSlice` that the call writes, from a stream made by `new_stream`
/// with event tracking on. So work on such a stream can overlap an all-reduce in place.
///
/// A buffer of another GPU or context is an error. So is a stream that is capturing a graph, unless you
/// [allow that](Self::allowing_capture).
#[derive(Clone, Copy, Debug)]
pub struct OnStream<'a> {
    communicator: &'a Communicator,
    stream: &'a CudaStream,
    allows_capture: bool,
}

const NOTHING: (Address, usize) = (Address(0), 0);

fn driver_error(cause: DriverError) -> Error {
    Error::new(ErrorKind::System, cause.to_string()).with_code(cause.0 as i64)
}

fn is_capturing(stream: &CudaStream) -> Result<bool> {
    Ok(stream.capture_status().map_err(driver_error)? != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// The identity of a GPU. It is remembered, because opening a device asks the driver about all of its links, and a
/// program may make an [`OnStream`] for every call.
fn uuid_of(ordinal: usize) -> Result<[u8; 16]> {
    static KNOWN: Mutex<BTreeMap<usize, [u8; 16]>> = Mutex::new(BTreeMap::new());
    let known = || KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(&uuid) = known().get(&ordinal) {
        return Ok(uuid);
    }
    let uuid = CudaBackend::default().open(ordinal)?.info().uuid;
    known().insert(ordinal, uuid);
    Ok(uuid)
}

/// Declares calls that take an input, an output, and then the operation's other arguments.
macro_rules! with_two_buffers {
    ($($name:ident($($argument:ident: $kind:ty),*);)*) => {$(
        #[doc = concat!("Queues [`Operation::", stringify!($name), "`].")]
        pub fn $name<T: Element>(
            &self,
            input: &(impl DevicePtr<T> + Tracked),
            output: &mut (impl DevicePtrMut<T> + Tracked),
            $($argument: $kind),*
        ) -> Result<()> {
            let (input, output) = (self.lend(input)?, self.lend_mut(output)?);
            self.queue::<T>(input.place, output.place, |buffers| Operation::$name(buffers, $($argument),*))
        }
    )*};
}

impl<'a> OnStream<'a> {
    /// The stream must be of the primary context of the communicator's GPU.
    pub fn new(communicator: &'a Communicator, stream: &'a CudaStream) -> Result<Self> {
        let (info, context) = (communicator.device().info(), stream.context());
        let uuid = uuid_of(context.ordinal())?;
        if info.backend != "cuda" || info.uuid != uuid || !context.is_primary() {
            let message = format!(
                "the stream is not of the primary context of {}, the communicator's device",
                info.name
            );
            return Err(Error::invalid(message)
                .with_hint(format!("connect with `.backend(\"cuda\").device({})`", context.ordinal())));
        }
        Ok(Self { communicator, stream, allows_capture: false })
    }

    /// Lets the calls be captured into a graph, which can run long after their borrows have ended.
    ///
    /// # Safety
    /// Each buffer of a captured call must stay allocated until the graph's last launch has ended. While a
    /// launch runs, nothing else may write the call's inputs or touch its outputs.
    ///
    /// ```compile_fail,E0133
    /// fn capture(calls: weftline::cuda::OnStream<'_>) {
    ///     let _ = calls.allowing_capture();
    /// }
    /// ```
    #[must_use]
    pub unsafe fn allowing_capture(self) -> Self {
        Self { allows_capture: true, ..self }
    }

    with_two_buffers! {
        all_reduce(reduction: impl Into<Reduction>);
        reduce(reduction: impl Into<Reduction>, root: impl Into<Rank>);
        reduce_scatter(reduction: impl Into<Reduction>);
        reduce_scatter_uneven(reduction: impl Into<Reduction>, counts: &[usize]);
        all_gather();
        all_gather_uneven(counts: &[usize]);
        all_to_all();
        all_to_all_uneven(send: &[usize], receive: &[usize]);
        all_to_all_at(layout: AllToAllLayout<'_>);
        gather(root: impl Into<Rank>);
        gather_uneven(root: impl Into<Rank>, counts: &[usize]);
        scatter(root: impl Into<Rank>);
        scatter_uneven(root: impl Into<Rank>, counts: &[usize]);
    }

    /// Queues [`Operation::all_reduce`] in place.
    pub fn all_reduce_in_place<T: Element>(
        &self,
        data: &mut (impl DevicePtrMut<T> + Tracked),
        reduction: impl Into<Reduction>,
    ) -> Result<()> {
        let data = self.lend_mut(data)?;
        self.queue::<T>(data.place, data.place, |buffers| Operation::all_reduce(buffers, reduction))
    }

    /// Queues [`Operation::broadcast`] in place.
    pub fn broadcast<T: Element>(
        &self,
        data: &mut (impl DevicePtrMut<T> + Tracked),
        root: impl Into<Rank>,
    ) -> Result<()> {
        let data = self.lend_mut(data)?;
        self.queue::<T>(data.place, data.place, |buffers| Operation::broadcast(buffers, root))
    }

    /// Queues [`Operation::barrier`].
    pub fn barrier(&self) -> Result<()> {
        self.queue::<u8>(NOTHING, NOTHING, |_| Operation::barrier())
    }

    /// Queues [`Operation::send`].
    pub fn send<T: Element>(
        &self,
        data: &(impl DevicePtr<T> + Tracked),
        peer: impl Into<Rank>,
    ) -> Result<()> {
        let data = self.lend(data)?;
        self.queue::<T>(data.place, NOTHING, |buffers| Operation::send(buffers, peer))
    }

    /// Queues [`Operation::receive`].
    pub fn receive<T: Element>(
        &self,
        data: &mut (impl DevicePtrMut<T> + Tracked),
        peer: impl Into<Rank>,
    ) -> Result<()> {
        let data = self.lend_mut(data)?;
        self.queue::<T>(NOTHING, data.place, |buffers| Operation::receive(buffers, peer))
    }

    /// Queues a send and a receive as a [group](Self::group), so that ranks in a ring cannot deadlock.
    pub fn exchange<T: Element>(
        &self,
        outgoing: &(impl DevicePtr<T> + Tracked),
        to: impl Into<Rank>,
        incoming: &mut (impl DevicePtrMut<T> + Tracked),
        from: impl Into<Rank>,
    ) -> Result<()> {
        self.group(|group| {
            group.send(outgoing, to.into()).receive(incoming, from.into());
        })
    }

    /// The end of all that is now queued on the stream.
    pub fn completion(&self) -> Result<Completion> {
        if is_capturing(self.stream)? {
            return Err(Error::invalid("work that is being captured has no completion"));
        }
        // SAFETY: the stream is a live one of the communicator's device, and is not capturing.
        unsafe { self.communicator.completion(self.handle()) }
    }

    fn handle(&self) -> Stream {
        Stream(self.stream.cu_stream() as usize)
    }

    fn lend<'b, T>(&'b self, data: &'b impl DevicePtr<T>) -> Result<Loan<'b>> {
        let (home, len) = (data.stream().clone(), data.len());
        Loan::new(self, home, len, false, || data.device_ptr(self.stream))
    }

    fn lend_mut<'b, T, D: DevicePtrMut<T> + Tracked>(&'b self, data: &'b mut D) -> Result<Loan<'b>> {
        let (home, len) = (data.stream().clone(), data.len());
        Loan::new(self, home, len, D::IS_WHOLE, || data.device_ptr_mut(self.stream))
    }

    /// Each side is nothing, or of a [`Loan`] that outlives this call.
    fn queue<'b, T: Element>(
        &self,
        input: (Address, usize),
        output: (Address, usize),
        operation: impl FnOnce(Buffers<'b>) -> Operation<'b>,
    ) -> Result<()> {
        // SAFETY: the stream is a live one of the communicator's device. The stream already waits for the buffers'
        // earlier uses, and their later uses and their release will wait for the stream. In a graph, the caller of
        // `allowing_capture` has promised that.
        unsafe { self.communicator.enqueue(operation(Buffers::raw(T::TYPE, input, output)), self.handle()) }
    }
}
