//! How the committed code is made.

use crate::THREADS;

/// The CUDA toolkit release to compile with. A newer one writes PTX that R535 drivers refuse.
pub const TOOLKIT: &str = "12.2";

/// The release that assembles from sm_90 on. It knows the later GPUs, and its LL kernel for sm_90 is up to 8 percent faster.
/// Machine code from any release 12 loads on drivers from R525, by CUDA's minor version compatibility.
pub const NEWER_TOOLKIT: &str = "12.9";

/// The arguments for `nvcc` that all modules share. It runs in the source folder, and also needs the common headers.
pub fn arguments() -> Vec<String> {
    let fixed = ["-I.", "-std=c++17", "-O3", "--fmad=false", "--Werror=all-warnings"];
    fixed.into_iter().map(String::from).chain([format!("-DTHREADS={THREADS}")]).collect()
}

/// The compiler's `ptx`, with the instructions that start at sm_90 if the architecture has them.
pub fn ptx_for(ptx: String, architecture: u32) -> String {
    match architecture {
        ..90 => ptx,
        _ => ptx.replacen(".target sm_80", ".target sm_90", 1).replace("// sm_90: ", ""),
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::{INTERPRETER, LL, MULTICAST, Module, ONE_SHOT, ONE_SHOT_NORM, PLAIN, ROWS};

    #[test]
    fn the_committed_code_is_not_stale_and_fits_a_package() {
        let files = |module: &Module| module.machine_code.iter().map(|&(_, code)| code).chain([module.ptx]);
        let code = Vec::from_iter([&PLAIN, &MULTICAST].into_iter().flat_map(files));
        let stamp = weftline_kernels_common::stamp(
            &Path::new(env!("CARGO_MANIFEST_DIR")).join("cuda"),
            &arguments(),
            &code,
        );
        assert_eq!(stamp.unwrap(), include_str!("../code/stamp").trim(), "run `cargo xtask kernels`");
        assert!(code.concat().len() < 5_000_000, "a package must stay well under 10 MB");
    }

    #[test]
    fn a_gpu_gets_the_machine_code_of_its_own_generation() {
        // The architecture is in the ELF header's flags, whose layout changed with version 8 of the ABI.
        let built_for = |architecture| {
            PLAIN.machine_code(architecture).map(|code| code[if code[8] < 8 { 48 } else { 49 }])
        };
        let expected =
            [(75, None), (80, Some(80)), (86, Some(86)), (87, Some(86)), (89, Some(89)), (90, Some(90))];
        let later = [
            (100, Some(100)),
            (103, Some(100)),
            (110, None),
            (120, Some(120)),
            (121, Some(120)),
            (130, None),
        ];
        for (architecture, expected) in expected.into_iter().chain(later) {
            assert_eq!(built_for(architecture), expected, "sm_{architecture}");
        }
    }

    #[test]
    fn the_ptx_is_for_r535_and_its_architecture() {
        for (module, oldest, entries) in [
            (&PLAIN, 80, &[INTERPRETER, ROWS, LL, ONE_SHOT, ONE_SHOT_NORM][..]),
            (&MULTICAST, 90, &[INTERPRETER, ROWS]),
        ] {
            let ptx = module.ptx(oldest);
            let has_line = |wanted: &str| ptx.lines().any(|line| line.trim() == wanted);
            assert!(has_line(".version 8.2") && has_line(&format!(".target sm_{oldest}")));
            assert!(
                entries.iter().all(|entry| ptx.contains(&format!(".entry {}(", entry.to_str().unwrap())))
            );
        }
    }

    #[test]
    fn every_kernel_for_sm_90_waits_for_earlier_launches() {
        let waits = |kernel: &str| kernel.lines().any(|line| line.trim() == "griddepcontrol.wait;");
        for ptx in [PLAIN.ptx(90), MULTICAST.ptx(90)] {
            assert!(ptx.contains(".target sm_90") && ptx.split(".entry ").skip(1).all(waits));
        }
        assert!(!waits(&PLAIN.ptx(89)));
    }

    #[test]
    fn only_the_multicast_module_has_multicast_instructions() {
        let (plain, multicast) = (PLAIN.ptx(90), MULTICAST.ptx(90));
        for instruction in ["multimem.ld_reduce", "multimem.st", "fence.proxy.alias"] {
            assert!(multicast.contains(instruction) && !plain.contains(instruction), "{instruction}");
        }
    }

    #[test]
    fn arithmetic_is_neither_fused_nor_flushed() {
        let ptx = PLAIN.ptx(90) + &MULTICAST.ptx(90);
        // The assembler may fuse an operation that names no rounding.
        for forbidden in ["fma.", ".ftz", ".approx", "\tadd.f32", "\tmul.f32", "\tadd.f64", "\tmul.f64"] {
            assert!(!ptx.contains(forbidden), "the PTX has {forbidden}");
        }
    }
}
