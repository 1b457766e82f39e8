//! Compiles modules and runs launches, through `runtime.c`. Every work-group gets a thread, so all are resident.

use std::ffi::{CStr, c_char, c_int};
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::ThreadId;
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_NOW};
use sha2::{Digest, Sha256};

use crate::report;
use crate::spirv::{Outline, for_cpus};

/// Programs and runners are addresses, and 0 is a failure.
struct Runtime {
    path: PathBuf,
    build: unsafe extern "C" fn(*const u8, usize, c_int) -> usize,
    save: unsafe extern "C" fn(usize, *mut u8) -> usize,
    open: unsafe extern "C" fn(usize, *const c_char) -> usize,
    run: unsafe extern "C" fn(usize, usize, *const usize, *const u64, usize, usize) -> c_int,
    close: unsafe extern "C" fn(usize),
    _library: Library,
}

fn runtime() -> Result<&'static Runtime, String> {
    static RUNTIME: OnceLock<Result<Runtime, String>> = OnceLock::new();
    let load = || -> Result<Runtime, Box<dyn std::error::Error>> {
        let path = PathBuf::from(std::env::var_os("STAND_IN_RUNTIME").ok_or("STAND_IN_RUNTIME is not set")?);
        // SAFETY: the library is `runtime.c`, whose functions have these signatures, and it stays loaded.
        unsafe {
            let library = Library::open(Some(&path), RTLD_NOW | libc::RTLD_DEEPBIND)?;
            if library.get::<unsafe extern "C" fn() -> c_int>(b"runtime_start")?() == 0 {
                return Err("OpenCL did not start".into());
            }
            let (build, save) = (*library.get(b"runtime_build")?, *library.get(b"runtime_save")?);
            let (open, run) = (*library.get(b"runtime_open")?, *library.get(b"runtime_run")?);
            Ok(Runtime {
                path,
                build,
                save,
                open,
                run,
                close: *library.get(b"runtime_close")?,
                _library: library,
            })
        }
    };
    RUNTIME.get_or_init(|| load().map_err(|cause| cause.to_string())).as_ref().map_err(Clone::clone)
}

pub struct Program {
    pub outline: Outline,
    /// Of the SPIR-V. It serves as the module's native binary.
    pub digest: String,
    runtime: &'static Runtime,
    handle: usize,
}

static PROGRAMS: Mutex<Vec<&'static Program>> = Mutex::new(Vec::new());

pub fn find(digest: &[u8]) -> Result<&'static Program, String> {
    let programs = PROGRAMS.lock().unwrap();
    programs
        .iter()
        .find(|program| program.digest.as_bytes() == digest)
        .copied()
        .ok_or("the binary is unknown".into())
}

pub fn build(spirv: &[u8]) -> Result<&'static Program, String> {
    let digest = format!("{:x}", Sha256::digest(spirv));
    if let Ok(program) = find(digest.as_bytes()) {
        return Ok(program);
    }
    let (outline, spirv) = Outline::of(spirv).zip(for_cpus(spirv)).ok_or("the module is not SPIR-V")?;
    let runtime = runtime()?;
    let handle =
        compile(runtime, &spirv, &digest).map_err(|cause| format!("the cache of modules: {cause}"))?;
    if handle == 0 {
        return Err("OpenCL could not build the module".into());
    }
    let program = Box::leak(Box::new(Program { outline, digest, runtime, handle }));
    PROGRAMS.lock().unwrap().push(program);
    Ok(program)
}

/// Compiling takes many seconds, so the first process to need a module does it for all.
fn compile(runtime: &Runtime, spirv: &[u8], digest: &str) -> std::io::Result<usize> {
    let (cached, turn) = (runtime.path.with_file_name(digest), File::open(&runtime.path)?);
    turn.lock()?;
    // SAFETY: the code has the stated size, and saving is given the room that it asked for.
    unsafe {
        let saved = fs::read(&cached).map_or(0, |saved| {
            let _ = turn.unlock();
            (runtime.build)(saved.as_ptr(), saved.len(), 1)
        });
        let program = if saved == 0 { (runtime.build)(spirv.as_ptr(), spirv.len(), 0) } else { saved };
        if saved == 0 && program != 0 {
            let (mut room, draft) =
                (vec![0; (runtime.save)(program, std::ptr::null_mut())], cached.with_extension("draft"));
            (runtime.save)(program, room.as_mut_ptr());
            fs::write(&draft, room).and_then(|()| fs::rename(draft, cached))?;
        }
        Ok(program)
    }
}

pub struct Launch {
    pub program: &'static Program,
    pub name: &'static CStr,
    pub sizes: &'static [usize],
    pub values: Vec<u64>,
    pub items: usize,
}

/// A work-group to run. The sender is dropped when it has ended.
type Task = (Arc<Launch>, usize, Sender<()>);

/// The threads that wait for a work-group.
static IDLE: Mutex<Vec<(ThreadId, Sender<Task>)>> = Mutex::new(Vec::new());

impl Launch {
    pub fn run(self, groups: usize) {
        let (launch, (running, ended)) = (Arc::new(self), channel());
        for group in 0..groups {
            let (task, idle) = ((launch.clone(), group, running.clone()), IDLE.lock().unwrap().pop());
            match idle {
                Some((_, thread)) => thread.send(task).unwrap(),
                None => drop(std::thread::Builder::new().stack_size(16 << 20).spawn(|| work(task)).unwrap()),
            }
        }
        drop(running);
        let _ = ended.recv();
    }
}

/// Runs work-groups until none has come for a while, so that tests which count threads see them go.
fn work(first: Task) {
    let ((sender, tasks), me, runtime) = (channel(), std::thread::current().id(), first.0.program.runtime);
    let (mut next, mut runners) = (Some(first), Vec::<(&CStr, usize)>::new());
    while let Some((launch, group, running)) = next {
        let Launch { program, name, sizes, ref values, items } = *launch;
        // SAFETY: the runner is this thread's, and the launch's caller vouches for the arguments.
        let has_run = unsafe {
            let known =
                runners.iter().find(|(other, _)| std::ptr::eq(*other, name)).map(|&(_, runner)| runner);
            let runner = known.unwrap_or_else(|| (runtime.open)(program.handle, name.as_ptr()));
            runners.extend((known.is_none() && runner != 0).then_some((name, runner)));
            runner != 0
                && (runtime.run)(runner, sizes.len(), sizes.as_ptr(), values.as_ptr(), group, items) != 0
        };
        if !has_run {
            report::note("OpenCL could not run a work-group");
        }
        IDLE.lock().unwrap().push((me, sender.clone()));
        drop(running);
        next = tasks.recv_timeout(Duration::from_millis(500)).ok().or_else(|| {
            // If a launch has just taken this thread off the list, its task is on the way.
            let was_idle = IDLE.lock().unwrap().extract_if(.., |(thread, _)| *thread == me).count() != 0;
            if was_idle { None } else { tasks.recv().ok() }
        });
    }
    // SAFETY: the runners are this thread's, and are not used again.
    runners.into_iter().for_each(|(_, runner)| unsafe { (runtime.close)(runner) });
}
