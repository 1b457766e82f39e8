use std::path::Path;

use crate::{INTERPRETER, LANES, ROWS_SPIRV, SPIRV, recipe};

/// The operands of each of the module's instructions with one of these opcodes.
fn instructions(module: &[u8], opcodes: impl Fn(u32) -> bool) -> Vec<Vec<u32>> {
    let words: Vec<u32> = module.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
    let (mut rest, mut found) = (&words[5..], Vec::new());
    while let Some(&first) = rest.first() {
        let instruction = rest.split_off(..first as usize >> 16).unwrap();
        found.extend(opcodes(first & 0xffff).then(|| instruction[1..].to_vec()));
    }
    found
}

#[test]
fn the_committed_spirv_is_not_stale() {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("sycl");
    let committed = include_str!("../spirv/stamp").trim();
    assert_eq!(
        committed,
        recipe::stamp(&sources, &[SPIRV, ROWS_SPIRV]).unwrap(),
        "run `cargo xtask kernels sycl`"
    );
}

#[test]
fn the_one_kernel_has_its_sub_groups_and_fuses_nothing() {
    const ENTRY_POINT: u32 = 15;
    const EXECUTION_MODE: u32 = 16;
    const CONTRACTION_OFF: u32 = 31;
    const SUBGROUP_SIZE: u32 = 35;
    for module in [SPIRV, ROWS_SPIRV] {
        let [entry] = &instructions(module, |opcode| opcode == ENTRY_POINT)[..] else {
            panic!("not one entry point")
        };
        let name: Vec<u8> = entry[2..].iter().flat_map(|word| word.to_le_bytes()).collect();
        assert!(name.starts_with(INTERPRETER.to_bytes_with_nul()));
        let modes = instructions(module, |opcode| opcode == EXECUTION_MODE);
        assert!(modes.contains(&vec![entry[1], CONTRACTION_OFF]));
        assert!(modes.contains(&vec![entry[1], SUBGROUP_SIZE, LANES]));
    }
}

/// An atomic load or store would become a read-modify-write on a peer's card or in host memory.
#[test]
fn the_only_atomic_operations_update_the_tiles_own_counters() {
    const ADD: u32 = 234;
    let atomics = (227..=242).chain([318, 319, 5614, 5615, 6035]);
    let used: Vec<u32> = atomics
        .filter(|&atomic| {
            [SPIRV, ROWS_SPIRV]
                .iter()
                .any(|module| !instructions(module, |opcode| opcode == atomic).is_empty())
        })
        .collect();
    assert_eq!(used, [ADD]);
}
