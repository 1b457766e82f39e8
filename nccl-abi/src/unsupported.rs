//! The rest of the functions that NCCL 2.32 exports.
//!
//! Under a preload the real NCCL may be loaded too. It would follow our handles as its pointers, and report success for
//! settings that we never see.

use std::ffi::c_int;

use weftline::{Error, Result};

use crate::boundary::{exports, guard, raw_exports};
use crate::versioned::{Header, Versioned};

fn refuse(what: &str, hint: &str) -> Result<()> {
    Err(Error::unsupported(format!("{what} is unsupported in Weftline")).with_hint(hint))
}

/// Exports functions that always fail. They read no argument, so C may pass whichever it likes.
macro_rules! refusals {
    ($($what:literal, $hint:literal: $($name:ident)*;)*) => {
        exports! {$($(
            fn $name() {
                refuse($what, $hint)
            }
        )*)*}
    };
}

refusals! {
    "NCCL's device-side interface", "a kernel can take addresses from ncclGetPeerDevicePointer":
        ncclDevCommCreate ncclDevCommDestroy ncclCommQueryProperties
        ncclLsaBarrierCreateRequirement ncclLLA2ACreateRequirement
        ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement
        ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo ncclGetMultimemDevicePointer ncclGetPeerDeviceLeInfo;
    "reading NCCL's parameters", "read the environment":
        ncclParamBind ncclParamGet ncclParamGetStr ncclParamGetParameter ncclParamGetAllParameterKeys ncclParamDumpAll
        ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64
        ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64;
}

exports! {
    fn ncclSetEncryption(config: *const Header) {
        const PLAINTEXT: c_int = 0;
        // SAFETY: the crate's contract. The mode is the first field after the header.
        let mode = unsafe {
            let config = Versioned::open(config, "NCCL_ENCRYPTION_CONFIG_INITIALIZER")?;
            config.and_then(|config| config.field::<c_int>(size_of::<Header>()))
        };
        match mode {
            None | Some(PLAINTEXT) => Ok(()),
            Some(_) => refuse("encryption", "its traffic stays in plain text, so use an encrypted network, such as WireGuard's"),
        }
    }
}

raw_exports! {
    // It cannot return a code, and its only use is as an argument of a function that is refused.
    fn ncclLLA2ACalcSlots() -> c_int {
        guard("ncclLLA2ACalcSlots", || refuse("NCCL's device-side interface", "the number of slots is 0"));
        0
    }

    fn ncclResetDebugInit() -> () {
        reset_logging();
    }
}

#[unsafe(export_name = "ncclResetDebugInitInternal")]
extern "C" fn reset_logging() {
    guard("ncclResetDebugInit", || refuse("changing the log's settings", "set them before the first call"));
}
