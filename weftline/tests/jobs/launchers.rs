//! A process that has a rank joins its job, or says why it cannot.

use crate::apinfo::apinfo;
use crate::command::{PROGRAM, json};
use crate::{BENCH, assert_one_job, assert_refused, bench, finish, free_root, pairs, prepare};

const STEP_OF_ONE: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=localhost SLURM_STEP_NUM_NODES=1 \
                           SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0";

#[test]
fn a_job_that_cannot_form_is_an_error_in_every_command() {
    for (variables, words) in [
        ("PALS_RANKID=0 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=4 PMIX_RANK=0", "PALS_APINFO is not set"),
        ("PALS_RANKID=1 PALS_APINFO=/no/apinfo", "PALS_APINFO=/no/apinfo"),
        (&format!("{STEP_OF_ONE} PALS_RANKID=0"), "PALS"),
        ("PMIX_RANK=0", "PMIX_RANK is set"),
        ("PMI_RANK=0 PMI_SIZE=2", "sets PMI_RANK"),
        (&format!("{STEP_OF_ONE} PMI_RANK=0 PMI_SIZE=2"), "sets PMI_RANK"),
        ("PMI_ID=0 MPI_LOCALRANKID=0", "PMI_ID is set"),
        ("FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2", "Flux"),
        ("JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2", "jsrun"),
        ("MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2", "MVAPICH"),
        ("ALPS_APP_PE=0", "ALPS_APP_PE"),
        ("OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_RANK"),
        ("SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=2", "srun"),
        ("SLURM_PROCID=3", "SLURM_PROCID"),
        ("TORCHELASTIC_RUN_ID=none RANK=0 WORLD_SIZE=2", "torchrun"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost", "sets RANK"),
        ("LOCAL_RANK=0 WORLD_SIZE=2", "LOCAL_RANK is set"),
        ("WEFTLINE_RANK=0", "WEFTLINE_RANK is set"),
        (
            "WEFTLINE_RANK=0 WEFTLINE_LOCAL_RANK=0 WEFTLINE_SIZE=1 OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4",
            "is alone",
        ),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2", "is alone"),
        ("WEFTLINE_SIZE=2", "has no rank"),
        ("FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2 WEFTLINE_SIZE=1", "under Flux the size is 2"),
    ] {
        for arguments in [BENCH, "links -b 8 -n 1"] {
            assert_refused(
                &finish(prepare(PROGRAM, arguments, variables).spawn().unwrap()),
                &[words, "WEFTLINE_"],
            );
        }
    }
    let doctor = finish(prepare(PROGRAM, "doctor", "PMIX_RANK=1 FI_PROVIDER=tcp").spawn().unwrap());
    assert!(doctor.status == 1 && doctor.stdout.contains("PMIX_RANK is set"), "{}", doctor.stdout);
}

#[test]
fn a_process_that_is_alone_needs_no_setting() {
    // With no launcher, `bench` starts two ranks of its own.
    for (variables, ranks) in [
        ("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=16", 2),
        ("WORLD_SIZE=16 MASTER_ADDR=localhost MASTER_PORT=29500", 2),
        ("RANK=0 WORLD_SIZE=1 LOCAL_RANK=0", 2),
        ("RANK=captain LOCAL_RANK=-1", 2),
        ("PMIX_RANK=0 OMPI_APP_CTX_NUM_PROCS=1", 2),
        ("FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1", 1),
        ("PALS_RANKID=0 PMI_RANK=0 PMI_SIZE=1", 1),
        ("WEFTLINE_RANK=0 WEFTLINE_SIZE=1", 1),
        (&format!("{STEP_OF_ONE} PMIX_RANK=0"), 1),
    ] {
        assert_eq!(json(BENCH, &pairs(variables))["ranks"], ranks, "{variables}");
    }
}

#[test]
fn any_launchers_ranks_meet_at_a_root() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, apinfo(&["a", "b"], &[0, 1, 1])).unwrap();
    for variables in [
        &format!("PALS_RANKID=# PMIX_RANK=# PALS_APID=7 PALS_APINFO={}", file.path().display()),
        "PALS_RANKID=# PMIX_RANK=# WEFTLINE_SIZE=3",
        "FLUX_TASK_RANK=# FLUX_JOB_SIZE=3",
        "PMIX_RANK=# WEFTLINE_SIZE=3",
        &format!("{STEP_OF_ONE} RANK=# WORLD_SIZE=3 MASTER_ADDR=localhost MASTER_PORT=29500"),
    ] {
        let variables = format!("{variables} WEFTLINE_ROOT={}", free_root());
        assert_one_job((0..3).map(|rank| bench(&variables.replace('#', &rank.to_string()))), 3);
    }
}

#[test]
fn a_damaged_apinfo_file_is_named() {
    let (file, whole) = (tempfile::NamedTempFile::new().unwrap(), apinfo(&["a"], &[0, 0]));
    let newer = [&6_i32.to_ne_bytes(), &whole[4..]].concat();
    for (bytes, words) in
        [(&whole[..0], "damaged"), (&whole[..whole.len() - 1], "damaged"), (&newer, "version 6")]
    {
        std::fs::write(&file, bytes).unwrap();
        assert_refused(
            &finish(bench(&format!("PALS_RANKID=0 PALS_APINFO={}", file.path().display()))),
            &[words],
        );
    }
}
