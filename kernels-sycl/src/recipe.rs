//! How the SPIR-V is made, and the stamp that ties it to its sources.

use std::io;
use std::mem::offset_of;
use std::path::Path;

use crate::{CLOCK_STEP, LANES, RequestQueue, RequestedCopy};

/// The release of Intel's DPC++ compiler to compile with.
pub const COMPILER: &str = "2025.3.2";

/// Each module's file, and the argument that it adds.
pub const MODULES: [(&str, &str); 2] =
    [("run_plans.spv", "-DSTEPS=NoRowSteps"), ("run_rows.spv", "-DSTEPS=RowSteps")];

const FLAGS: &[&str] = &[
    "run_plans.cpp",
    "-fsycl",
    "-fsycl-device-only",
    "-fsycl-device-obj=spirv",
    "-std=c++20",
    "-O2",
    // The GPU compilers of older drivers crash on what these leave.
    "-fno-sycl-early-optimizations",
    // Records are copied as words.
    "-fno-strict-aliasing",
    "-fp-model=precise",
    "-ffp-contract=off",
    "-Wall",
    "-Werror",
    "-Wno-overriding-option",
    "-Wno-parentheses",
];

/// The arguments for `icpx`. It runs in the source folder, and also needs the common headers.
pub fn arguments() -> Vec<String> {
    let constants = [
        ("LANES", LANES as usize),
        ("CLOCK_STEP_NS", CLOCK_STEP.as_nanos() as usize),
        ("QUEUE_ASKED", offset_of!(RequestQueue, asked)),
        ("QUEUE_ANSWER", offset_of!(RequestQueue, answer)),
        ("QUEUE_COUNT", offset_of!(RequestQueue, count)),
        ("QUEUE_COPIES", offset_of!(RequestQueue, copies)),
        ("COPY_STRIDE", size_of::<RequestedCopy>()),
        ("COPY_SOURCE", offset_of!(RequestedCopy, source)),
        ("COPY_TARGET", offset_of!(RequestedCopy, target)),
        ("COPY_SIZE", offset_of!(RequestedCopy, size)),
    ];
    let macros = constants.map(|(name, value)| format!("-D{name}={value}u"));
    FLAGS.iter().map(|&flag| flag.into()).chain(macros).collect()
}

/// The line that is committed beside the `modules`: a digest of them and of all that they were made from.
pub fn stamp(sources: &Path, modules: &[&[u8]]) -> io::Result<String> {
    weftline_kernels_common::stamp(sources, &[vec![COMPILER.into()], arguments()].concat(), modules)
}
