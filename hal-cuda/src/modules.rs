//! Loads the kernels' code into a context, where it stays for the life of the process.

use std::ffi::CStr;

use once_cell::sync::OnceCell;
use weftline_hal_core::{Address, Bytes, Result};
use weftline_kernels_cuda as kernels;

use crate::context::Context;
use crate::per_gpu::PerGpu;
use crate::sys::Object;

/// A module's two builds of the interpreter.
#[derive(Clone, Copy)]
pub struct Interpreters {
    pub plain: Object,
    pub with_rows: Object,
}

pub struct Kernels {
    pub interpreters: Interpreters,
    pub ll: Object,
    pub one_shot: Object,
    pub one_shot_norm: Object,
    /// The start and size of the module's device memory for launch images.
    pub images: (Address, Bytes),
}

/// A context's modules, each of which is loaded on first use.
pub struct Modules {
    context: &'static Context,
    kernels: OnceCell<Kernels>,
    /// The interpreters that have the multicast steps, and a test's substitutes for them.
    multicast: [OnceCell<Interpreters>; 2],
}

impl Modules {
    pub fn of(context: &'static Context) -> &'static Self {
        static MODULES: PerGpu<Modules> = PerGpu::new();
        MODULES.get(context.index, || Self {
            context,
            kernels: OnceCell::new(),
            multicast: Default::default(),
        })
    }

    /// The kernels, loaded on the first call. Looking them up also overrides lazy loading, which could
    /// otherwise make a first launch wait for a kernel that is waiting for that launch.
    pub fn kernels(&self) -> Result<&Kernels> {
        let prepare = |module| {
            let (mut start, mut size) = (0, 0);
            // SAFETY: the name ends in a NUL, and the call only writes the two numbers.
            unsafe {
                self.context.driver.cuModuleGetGlobal_v2(
                    &mut start,
                    &mut size,
                    module,
                    kernels::IMAGES.as_ptr(),
                )
            }?;
            Ok(Kernels {
                interpreters: self.interpreters(module)?,
                one_shot_norm: self.function(module, kernels::ONE_SHOT_NORM)?,
                ll: self.function(module, kernels::LL)?,
                one_shot: self.function(module, kernels::ONE_SHOT)?,
                images: (Address(start), Bytes(size)),
            })
        };
        let load = || self.load(&kernels::PLAIN, prepare);
        self.kernels.get_or_try_init(|| load().map_err(|error| error.during("loading the kernels")))
    }

    /// Like [`Self::kernels`], for the interpreters that have the multicast steps.
    pub fn multicast_kernels(&self, substitute: Option<&[u8]>) -> Result<Interpreters> {
        let look_up = |module| self.interpreters(module);
        let load = || {
            let loaded = substitute.map_or_else(
                || self.load(&kernels::MULTICAST, look_up),
                |image| self.load_image(image, look_up),
            );
            loaded.map_err(|error| error.during("loading the multicast kernel"))
        };
        self.multicast[usize::from(substitute.is_some())].get_or_try_init(load).copied()
    }

    /// Loads the machine code for this GPU, or has the driver compile the PTX if there is none that it accepts.
    fn load<T>(&self, module: &kernels::Module, look_up: impl Fn(Object) -> Result<T>) -> Result<T> {
        let architecture = self.context.gpu.architecture;
        let reason = match module.machine_code(architecture).map(|code| self.load_image(&code, &look_up)) {
            Some(Ok(loaded)) => return Ok(loaded),
            Some(Err(error)) => error.to_string(),
            None => "this release has none".into(),
        };
        tracing::info!(
            "no machine code loads on sm_{architecture} ({reason}), so the driver compiles the kernels, which can take seconds"
        );
        self.load_image(module.ptx(architecture).as_bytes(), look_up)
    }

    /// Loads a module for good, unless `look_up` fails on it.
    fn load_image<T>(&self, image: &[u8], look_up: impl FnOnce(Object) -> Result<T>) -> Result<T> {
        // Text must end in a NUL, and a binary image must be aligned.
        let mut words = vec![0_u64; image.len() / 8 + 1];
        bytemuck::cast_slice_mut(&mut words)[..image.len()].copy_from_slice(image);
        let (mut module, _entered) = (Object::default(), self.context.enter()?);
        // SAFETY: the image is as the driver needs it, and is unloaded only if nobody gets its functions.
        unsafe {
            self.context.driver.cuModuleLoadData(&mut module, words.as_ptr().cast())?;
            look_up(module).inspect_err(|_| _ = self.context.driver.cuModuleUnload(module))
        }
    }

    fn interpreters(&self, module: Object) -> Result<Interpreters> {
        let [plain, with_rows] =
            [kernels::INTERPRETER, kernels::ROWS].map(|name| self.function(module, name));
        Ok(Interpreters { plain: plain?, with_rows: with_rows? })
    }

    fn function(&self, module: Object, name: &CStr) -> Result<Object> {
        let mut function = Object::default();
        // SAFETY: the name ends in a NUL, and the call only writes `function`.
        unsafe { self.context.driver.cuModuleGetFunction(&mut function, module, name.as_ptr()) }?;
        Ok(function)
    }
}
