//! The operations of inference as blocking calls, and the handle for experts.

use weftline_hal_core::plan::StepKinds;
use weftline_hal_core::{Element, F8E4M3, Result};

use super::Communicator;
use crate::call::{Buffers, DeviceCounts, ExpertIndex, ExpertRows, Operation, RmsNorm, Scale};
use crate::memory::{ExpertShape, Experts, Region};

impl Communicator {
    /// Runs [`Operation::all_reduce_rmsnorm`] and waits for it.
    pub fn all_reduce_rmsnorm<T: Element>(
        &self,
        input: &(impl Region<Element = T> + ?Sized),
        output: &mut (impl Region<Element = T> + ?Sized),
        norm: RmsNorm<'_>,
    ) -> Result<()> {
        self.run(Operation::all_reduce_rmsnorm(Buffers::new(input, output), norm))
    }

    /// Runs [`Operation::all_reduce_rmsnorm`] in place and waits for it.
    pub fn all_reduce_rmsnorm_in_place(
        &self,
        data: &mut (impl Region + ?Sized),
        norm: RmsNorm<'_>,
    ) -> Result<()> {
        self.run(Operation::all_reduce_rmsnorm(Buffers::in_place(data), norm))
    }

    /// Runs [`Operation::all_reduce_rmsnorm_fp8`] and waits for it.
    pub fn all_reduce_rmsnorm_fp8(
        &self,
        input: &(impl Region + ?Sized),
        norm: RmsNorm<'_>,
        output: &mut (impl Region<Element = F8E4M3> + ?Sized),
        scale: Scale<'_>,
    ) -> Result<()> {
        self.run(Operation::all_reduce_rmsnorm_fp8(Buffers::input(input), norm, output, scale))
    }

    /// Runs [`Operation::all_to_all_counted`] and waits for it.
    pub fn all_to_all_counted<T: Element>(
        &self,
        input: &(impl Region<Element = T> + ?Sized),
        output: &mut (impl Region<Element = T> + ?Sized),
        counts: DeviceCounts<'_>,
    ) -> Result<()> {
        self.run(Operation::all_to_all_counted(Buffers::new(input, output), counts))
    }

    /// Makes the handle for [`Operation::dispatch`] and [`Operation::combine`], for tokens of `f32`, `f16` or `bf16`.
    /// Every rank calls this, with the same type and shape.
    pub fn experts<T: Element>(&self, shape: ExpertShape) -> Result<Experts<T>> {
        self.showing(self.take_turn().and_then(|builder| {
            let parts =
                if self.topology.domains().len() > 1 { StepKinds::DEVICE_COUNTS } else { StepKinds::BASIC };
            let has_steps = builder.selector().require(StepKinds::EXPERTS | parts, "route tokens to experts");
            self.memory.open_experts(has_steps.map(|()| shape), self.geometry.channels)
        }))
    }
}

/// Declares calls that take the communicator, and then the operation's arguments after the handle.
macro_rules! on_experts {
    ($($name:ident$(<$index:ident>)?($($argument:ident: $kind:ty),*);)*) => {$(
        #[doc = concat!("Runs [`Operation::", stringify!($name), "`] and waits for it.")]
        pub fn $name$(<$index: ExpertIndex>)?(&self, communicator: &Communicator, $($argument: $kind),*) -> Result<()> {
            communicator.run(Operation::$name(self, $($argument),*))
        }
    )*};
}

impl<T: Element> Experts<T> {
    on_experts! {
        dispatch<I>(
            tokens: &(impl Region<Element = T> + ?Sized),
            choices: &(impl Region<Element = I> + ?Sized),
            received: ExpertRows<'_>
        );
        dispatch_send<I>(tokens: &(impl Region<Element = T> + ?Sized), choices: &(impl Region<Element = I> + ?Sized));
        dispatch_receive(received: ExpertRows<'_>);
        combine(
            rows: &(impl Region<Element = T> + ?Sized),
            weights: &(impl Region<Element = f32> + ?Sized),
            output: &mut (impl Region<Element = T> + ?Sized)
        );
        combine_send(rows: &(impl Region<Element = T> + ?Sized));
        combine_receive(
            weights: &(impl Region<Element = f32> + ?Sized),
            output: &mut (impl Region<Element = T> + ?Sized)
        );
    }
}
