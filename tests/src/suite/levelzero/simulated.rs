//! Intel's own driver and compiler, for a Max 1550 that is not there. They move no data.

use std::collections::HashSet;
use std::process::Command;

use weftline::hal::links::LinkKind;
use weftline_kernels_sycl::{BUILD_FLAGS, LANES, ROWS_SPIRV, SPIRV};
use weftline_level_zero_sys::{ZE_STRUCTURE_TYPE_KERNEL_PROPERTIES, ze_kernel_properties_t};

use super::client::{Client, ok};
use super::{need_file, need_level_zero, own_rank};
use crate::harness::{Outcome, Suite};

/// Not every build of the driver can simulate a card. This one is known to.
const DRIVER: &str = "/usr/lib/x86_64-linux-gnu/libze_intel_gpu.so.1.3.24595";
const OCLOC: &str = "/usr/bin/ocloc";

/// Six cards of two tiles. The receiver of commands is a file.
const SIMULATION: [(&str, &str); 6] = [
    ("NEOReadDebugKeys", "1"),
    ("SetCommandStreamReceiver", "1"),
    ("ProductFamilyOverride", "pvc"),
    ("HardwareInfoOverride", "4x16x8"),
    ("CreateMultipleRootDevices", "6"),
    ("CreateMultipleSubDevices", "2"),
];

/// Whether tiles are listed instead of cards, the mask, and how many tiles and pairs of one card that leaves.
const VIEWS: [(bool, &str, usize, usize); 3] =
    [(false, "", 12, 6), (true, "", 12, 6), (false, "1,4.1", 3, 1)];

pub fn intels_driver_lists_the_tiles_of_a_simulated_pvc_and_spills_nothing(suite: &Suite) -> Outcome {
    need_level_zero(suite)?;
    need_file(DRIVER, "intel-opencl-icd, on Debian 12")?;
    let folder = tempfile::tempdir().unwrap();
    let prepare = |rank: usize, command: &mut Command| {
        let (is_flat, mask, ..) = VIEWS[rank];
        command.current_dir(&folder).envs(SIMULATION).env("ZE_ENABLE_ALT_DRIVERS", DRIVER);
        command.env("ZE_FLAT_DEVICE_HIERARCHY", if is_flat { "FLAT" } else { "COMPOSITE" });
        // Drivers from before the hierarchies list tiles in this way.
        command.envs(is_flat.then_some(("ReturnSubDevicesAsApiDevices", "1")));
        command.env_remove("ZE_AFFINITY_MASK").envs((!mask.is_empty()).then_some(("ZE_AFFINITY_MASK", mask)));
    };
    suite.in_prepared_processes(VIEWS.len(), prepare, || {
        let (_, _, tiles, cards) = VIEWS[own_rank(suite)];
        assert_eq!(suite.backend.device_count(), Ok(tiles));
        let devices = Vec::from_iter((0..tiles).map(|index| suite.device(index)));
        assert_eq!(devices.iter().map(|device| device.info().uuid).collect::<HashSet<_>>().len(), tiles);
        let links =
            devices.iter().flat_map(|from| devices.iter().map(|to| from.links().link(to.info(), true)));
        assert_eq!(links.flatten().filter(|link| link.kind == LinkKind::Mdfi).count(), 2 * cards);
        assert_eq!(devices[0].executor().limits(1).workers, 32);
        match own_rank(suite) {
            0 => assert_no_spills(),
            // Connecting builds the kernel through the backend, and allocates all that a launch needs.
            1 => drop(suite.setup(1).builder().connect_all(1).unwrap()),
            _ => {}
        }
    })
}

fn assert_no_spills() {
    let mut client = Client::new();
    let mut found =
        ze_kernel_properties_t { stype: ZE_STRUCTURE_TYPE_KERNEL_PROPERTIES, ..Default::default() };
    let kernel = client.kernel();
    // SAFETY: the query only writes `found`.
    ok(unsafe { client.api.zeKernelGetProperties(kernel, &mut found) });
    assert_eq!((found.spillMemSize, found.privateMemSize), (0, 0));
    assert_eq!((found.numKernelArgs, found.maxSubgroupSize, found.maxNumSubgroups), (4, LANES, 64));
    assert!(found.localMemSize <= 64 << 10, "it takes {} bytes of local memory", found.localMemSize);
    client.close();
}

pub fn ocloc_compiles_the_module_for_pvc_with_fences_of_system_scope(suite: &Suite) -> Outcome {
    need_level_zero(suite)?;
    need_file(OCLOC, "intel-opencl-icd")?;
    assert!(!compile_with_fences(SPIRV).contains("spill"));
    compile_with_fences(ROWS_SPIRV);
    Ok(())
}

/// Asserts that the module compiles to code that has the fences, and returns what the compiler has said.
fn compile_with_fences(module: &[u8]) -> String {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("module.spv"), module).unwrap();
    let mut ocloc = Command::new(OCLOC);
    ocloc.current_dir(&folder).args([
        "compile",
        "-spirv_input",
        "-file",
        "module.spv",
        "-device",
        "pvc",
        "-options",
    ]);
    ocloc.env("IGC_ShaderDumpEnable", "1").env("IGC_DumpToCustomDir", folder.path());
    let output = ocloc.arg(BUILD_FLAGS.to_str().unwrap()).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains("Build succeeded"), "{said}");

    let mut dumps = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let assembly = dumps.find(|path| path.extension().is_some_and(|extension| extension == "asm")).unwrap();
    let assembly = std::fs::read_to_string(assembly).unwrap();
    for fence in ["fence.ugm.evict.sysrel", "fence.ugm.invalidate.sysacq"] {
        assert!(assembly.contains(fence), "the machine code has no {fence}");
    }
    said.into_owned()
}
