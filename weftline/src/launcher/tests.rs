use super::*;

const BATCH: &str = "SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_NTASKS=16 SLURM_LOCALID=0";
const STEP: &str = "SLURM_JOB_ID=77 SLURM_STEP_ID=2 SLURM_STEP_NODELIST=n[04-05] SLURM_STEP_NUM_NODES=2 \
                    SLURM_STEP_NUM_TASKS=2 SLURM_NTASKS=16 SLURM_PROCID=1 SLURM_LOCALID=0";
const TORCH: &str = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=n04 MASTER_PORT=29500";
const HYDRA: &str = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=3 MPI_LOCALNRANKS=4";
const PALS: &str = "PALS_APID=5f1c PALS_RANKID=3 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 PMI_RANK=3 PMI_SIZE=4";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_RANK=0";

/// Later settings win.
fn read(sets: &[&str]) -> Result<Option<Launch>> {
    let pairs = || sets.iter().flat_map(|set| set.split_whitespace()).filter_map(|pair| pair.split_once('='));
    Launch::read(&Variables(&|name| pairs().rfind(|pair| pair.0 == name).map(|pair| pair.1.into())))
}

fn summary(sets: &[&str]) -> Option<(Launcher, u32, usize, usize)> {
    read(sets).unwrap().map(|launch| (launch.launcher, launch.rank.0, launch.size, launch.local_rank))
}

fn root(sets: &[&str]) -> String {
    read(sets).unwrap().unwrap().root.unwrap().address
}

#[test]
fn the_innermost_launcher_gives_all_values() {
    assert_eq!(summary(&[STEP]), Some((Launcher::Srun, 1, 2, 0)));
    assert_eq!(summary(&[STEP, TORCH, "TORCHELASTIC_RUN_ID=none"]), Some((Launcher::Torchrun, 5, 8, 1)));
    assert_eq!(summary(&[STEP, HYDRA]), Some((Launcher::Hydra, 3, 4, 3)));
    assert_eq!(summary(&[STEP, OPEN_MPI]), Some((Launcher::OpenMpi, 2, 6, 0)));
    assert_eq!(summary(&[HYDRA, "WEFTLINE_RANK=1 WEFTLINE_SIZE=3"]), Some((Launcher::Weftline, 1, 3, 1)));
}

#[test]
fn srun_is_told_from_the_launchers_whose_interfaces_it_offers() {
    assert_eq!(summary(&[STEP, "PMI_RANK=1 PMI_SIZE=2"]), Some((Launcher::SrunWithPmi, 1, 2, 0)));
    assert_eq!(summary(&[STEP, "PMIX_RANK=1"]), Some((Launcher::SrunWithPmix, 1, 2, 0)));
}

#[test]
fn a_batch_script_or_a_shell_is_no_launcher() {
    assert_eq!(summary(&[BATCH]), None);
    assert_eq!(summary(&[STEP, "SLURM_STEP_ID=4294967290"]), None);
    assert_eq!(summary(&["RANK=captain WORLD_SIZE=8"]), None);
    assert_eq!(summary(&[BATCH, TORCH]), Some((Launcher::Torchrun, 5, 8, 1)));
}

#[test]
fn a_script_counts_if_it_has_started_more_ranks_than_the_launcher_around_it() {
    assert_eq!(summary(&[STEP, TORCH]), Some((Launcher::Torchrun, 5, 8, 1)));
    assert_eq!(summary(&[STEP, TORCH, "LOCAL_RANK="]), Some((Launcher::Srun, 1, 2, 0)));
    assert_eq!(summary(&[OPEN_MPI, TORCH, "WORLD_SIZE=6"]), Some((Launcher::OpenMpi, 2, 6, 0)));
    assert_eq!(summary(&["PALS_RANKID=5", TORCH]), Some((Launcher::Torchrun, 5, 8, 1)));
    assert_eq!(summary(&[PALS, TORCH, "RANK=0 WORLD_SIZE=1"]), Some((Launcher::Pals, 3, 4, 1)));
}

#[test]
fn pals_is_told_from_the_srun_that_imitates_it() {
    assert_eq!(summary(&[STEP, PALS]), Some((Launcher::Pals, 3, 4, 1)));
    assert_eq!(summary(&[STEP, "PALS_RANKID=1 PALS_APID=77.2"]), Some((Launcher::Srun, 1, 2, 0)));
    assert!(read(&[PALS, "PMI_RANK=0"]).is_err());
}

#[test]
fn a_bad_value_is_named() {
    assert!(read(&[TORCH, "WORLD_SIZE=many"]).unwrap_err().to_string().starts_with("WORLD_SIZE"));
    assert!(read(&["WEFTLINE_RANK=0"]).is_err());
}

#[test]
fn each_job_has_a_root_of_its_own_on_rank_0s_host() {
    assert!(root(&[STEP]).starts_with("n04:") && root(&[TORCH]).starts_with("n04:"));
    assert_eq!(root(&[STEP]), root(&[STEP, "SLURM_PROCID=0"]));
    assert_ne!(root(&[STEP]), root(&[STEP, "SLURM_STEP_ID=3"]));
    assert_ne!(root(&[TORCH]), root(&[TORCH, "MASTER_PORT=29501"]));
    assert!(root(&[TORCH, "MASTER_ADDR=fd00::1"]).starts_with("[fd00::1]:"));
}

#[test]
fn a_job_on_one_host_meets_on_loopback() {
    assert!(root(&[STEP, "SLURM_STEP_NUM_NODES=1"]).starts_with(LOOPBACK));
    assert!(root(&[TORCH, "LOCAL_WORLD_SIZE=8"]).starts_with(LOOPBACK));
    assert!(root(&[PALS, "PALS_LOCAL_SIZE=4"]).starts_with(LOOPBACK));
}
