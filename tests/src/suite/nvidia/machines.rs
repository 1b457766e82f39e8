//! On each of the stand-in's machines, every rank chooses the expected links and algorithm, and gets right results.

use weftline::Algorithm::{Hierarchical, Nvls, TwoShot};
use weftline::Features;

use super::lab::{Findings, Job, Lab, Work};
use crate::harness::{Outcome, Suite, tests};

tests! {
    Processes: [
        four_a100_use_virtual_memory_over_pcie_with_no_multicast,
        pcie_peer_access_stays_inside_a_numa_node,
        bridged_a100_have_nvlink_in_pairs,
        a100_with_no_peer_access_use_host_memory,
        eight_h100_use_nvls,
        the_switch_reduces_every_type_that_it_has,
        two_b200_nodes_that_fail_at_set_access_use_the_network,
        a_gb200_clique_is_one_domain_across_hosts,
        an_r535_driver_has_nvls_and_no_fabric,
        a_driver_with_no_multicast_calls_and_no_nvml_still_works,
        gpus_are_known_by_uuid_whichever_are_visible,
        ranks_that_share_a_gpu_go_without_multicast,
        what_is_turned_off_is_never_called,
        two_hosts_of_any_machine_stripe_fairly_from_device_memory_as_their_saved_topology_plans,
    ],
}

pub const SWITCH: (&str, u16) = ("nvswitch", 18);
pub const NETWORK: (&str, u16) = ("network", 1);
pub const HOST_MEMORY: (&str, u16) = ("host_memory", 1);

/// Runs a job with a process for each rank, and with one for each host: from a thread for each rank, and from one.
fn in_every_way(
    suite: &Suite,
    job: impl Fn(usize) -> Job,
    gpus: usize,
    check: impl Fn(&Findings),
) -> Outcome {
    let lab = Lab::open(suite)?;
    for job in [job(1), job(gpus), job(gpus).doing(Work::OneThread)] {
        check(&lab.run(&job)?);
    }
    Ok(())
}

fn has_called(findings: &Findings, prefix: &str) -> bool {
    findings.called.iter().any(|function| function.starts_with(prefix))
}

fn four_a100_use_virtual_memory_over_pcie_with_no_multicast(suite: &Suite) -> Outcome {
    in_every_way(
        suite,
        |together| Job::new("a100_pcie", 1, 4, together),
        4,
        |findings| {
            findings.assert_links(|_, _| ("pcie", 1)).assert_choice(TwoShot, Some("no multicast"));
            assert!(has_called(findings, "cuMemMap") && !has_called(findings, "cuMulticast"));
        },
    )
}

fn pcie_peer_access_stays_inside_a_numa_node(suite: &Suite) -> Outcome {
    // The GPUs in slots 2 and 3 are on one node, and those in 4 and 5 on the other.
    let (lab, job) =
        (Lab::open(suite)?, Job::new("a100_two_sockets", 1, 4, 2).with(|process| process.device += 2));
    let findings = lab.run(&job)?;
    findings.assert_links(|_, _| HOST_MEMORY).assert_reason([1, 2], "between NUMA nodes");
    findings.assert_choice(TwoShot, Some("no multicast"));
    lab.run(&job.doing(Work::Least).without(Features::NUMA))?.assert_links(|_, _| ("pcie", 1));
    Ok(())
}

fn bridged_a100_have_nvlink_in_pairs(suite: &Suite) -> Outcome {
    let findings = Lab::open(suite)?.run(&Job::new("a100_bridged", 1, 4, 2))?;
    findings.assert_links(|from, to| if from / 2 == to / 2 { ("nvlink", 12) } else { ("pcie", 1) });
    Ok(())
}

fn a100_with_no_peer_access_use_host_memory(suite: &Suite) -> Outcome {
    in_every_way(
        suite,
        |together| Job::new("a100_isolated", 1, 4, together),
        4,
        |findings| {
            findings.assert_links(|_, _| HOST_MEMORY).assert_reason([0, 3], "no peer access");
            findings.assert_choice(TwoShot, Some("no multicast"));
        },
    )?;
    let job = Job::new("a100_isolated", 1, 2, 1).without(Features::SHM);
    Lab::open(suite)?.run(&job)?.assert_links(|_, _| NETWORK);
    Ok(())
}

fn eight_h100_use_nvls(suite: &Suite) -> Outcome {
    in_every_way(
        suite,
        |together| Job::new("h100_nvswitch", 1, 8, together),
        8,
        |findings| {
            findings.assert_links(|_, _| SWITCH);
            assert_eq!(
                findings.assert_choice(Nvls, None).agreed().algorithms,
                [Nvls, Nvls, TwoShot].map(Some)
            );
        },
    )
}

fn the_switch_reduces_every_type_that_it_has(suite: &Suite) -> Outcome {
    let job = Job { algorithm: Some(Nvls), ..Job::new("h100_nvswitch", 1, 3, 1).doing(Work::Reductions) };
    Lab::open(suite)?.run(&job)?.assert_choice(Nvls, None);
    Ok(())
}

fn two_b200_nodes_that_fail_at_set_access_use_the_network(suite: &Suite) -> Outcome {
    in_every_way(
        suite,
        |together| Job::new("b200_pair", 2, 8, together),
        8,
        |findings| {
            findings.assert_links(|from, to| if from / 8 == to / 8 { SWITCH } else { NETWORK });
            findings.assert_reason([0, 8], "cuMemSetAccess failed with CUDA_ERROR_INVALID_VALUE");
            assert_eq!(findings.assert_choice(Hierarchical, None).agreed().network.as_deref(), Some("tcp"));
        },
    )
}

fn a_gb200_clique_is_one_domain_across_hosts(suite: &Suite) -> Outcome {
    in_every_way(
        suite,
        |together| Job::new("gb200", 2, 4, together),
        4,
        |findings| {
            assert_eq!(findings.assert_links(|_, _| SWITCH).assert_choice(Nvls, None).agreed().network, None);
        },
    )
}

fn an_r535_driver_has_nvls_and_no_fabric(suite: &Suite) -> Outcome {
    let job =
        |hosts, gpus, together| Job { build: "older".into(), ..Job::new("r535", hosts, gpus, together) };
    in_every_way(
        suite,
        |together| job(1, 8, together),
        8,
        |findings| {
            findings.assert_links(|_, _| SWITCH).assert_choice(Nvls, None);
            assert!(
                has_called(findings, "nvmlDeviceGetGpuFabricInfo")
                    && !has_called(findings, "nvmlDeviceGetGpuFabricInfoV")
            );
        },
    )?;
    let findings = Lab::open(suite)?.run(&job(2, 1, 1).doing(Work::Least))?;
    findings.assert_links(|_, _| NETWORK).assert_reason([0, 1], "fabric ends at its host");
    Ok(())
}

fn a_driver_with_no_multicast_calls_and_no_nvml_still_works(suite: &Suite) -> Outcome {
    let job = Job { build: "oldest".into(), ..Job::new("r535", 1, 3, 1) };
    let findings = Lab::open(suite)?.run(&job)?;
    findings.assert_links(|_, _| ("nvswitch", 8)).assert_choice(TwoShot, Some("lacks cuMulticast"));
    Ok(())
}

fn gpus_are_known_by_uuid_whichever_are_visible(suite: &Suite) -> Outcome {
    let lab = Lab::open(suite)?;
    // The ranks are on the GPUs in slots 3, 0, 2 and 0.
    let views = [("3", 0), ("2,0", 1), ("2,3,1", 0), ("1,3,2,0", 3)];
    let scramble = |job: Job| {
        job.with(|process| {
            let (visible, device) = views[process.ranks.start];
            (process.visible, process.device) = (Some(visible.into()), device);
        })
    };
    lab.run(&scramble(Job::new("a100_bridged", 1, 4, 1)))?.assert_links(|from, to| {
        match (from.min(to), from.max(to)) {
            (0, 2) => ("nvlink", 12),
            (1, 3) => ("same_device", 1),
            _ => ("pcie", 1),
        }
    });
    let isolated = scramble(Job::new("a100_isolated", 1, 3, 1).doing(Work::Least));
    lab.run(&isolated)?.assert_links(|_, _| HOST_MEMORY).assert_reason([0, 1], "no peer access");
    // With no NVML either, only the trial can tell.
    lab.run(&isolated.troubled(0, "no_nvml"))?.assert_links(|_, _| HOST_MEMORY);
    Ok(())
}

fn ranks_that_share_a_gpu_go_without_multicast(suite: &Suite) -> Outcome {
    let job = Job::new("h100_nvswitch", 1, 3, 1).doing(Work::Least).with(|process| process.device %= 2);
    let findings = Lab::open(suite)?.run(&job)?;
    assert!(
        findings.agreed().multicast.as_ref().is_err_and(|reason| reason.to_string().contains("same_device"))
    );
    assert!(!has_called(&findings, "cuMulticast"));
    Ok(())
}

fn what_is_turned_off_is_never_called(suite: &Suite) -> Outcome {
    let (lab, job) = (Lab::open(suite)?, Job::new("gb200", 2, 2, 1).doing(Work::Least));
    let by_host = |inside| move |from: usize, to: usize| if from / 2 == to / 2 { inside } else { NETWORK };
    let never = |findings: &Findings, prefixes: &[&str]| {
        let used: Vec<_> = prefixes.iter().filter(|prefix| has_called(findings, prefix)).collect();
        assert!(used.is_empty(), "{used:?} were called");
    };
    let off = |findings: &Findings| {
        assert!(
            findings
                .agreed()
                .multicast
                .as_ref()
                .is_err_and(|reason| reason.to_string().contains("turned off"))
        );
        assert_ne!(findings.agreed().algorithms[0], Some(Nvls));
    };

    let findings = lab.run(&job.clone().without(Features::NVLS))?;
    off(findings.assert_links(|_, _| SWITCH));
    never(&findings, &["cuMulticast"]);

    let findings = lab.run(&job.clone().without(Features::FABRIC))?;
    findings
        .assert_links(by_host(SWITCH))
        .assert_reason([0, 2], "turned off")
        .agreed()
        .multicast
        .clone()
        .unwrap();
    never(&findings, &["fabric"]);

    let findings = lab.run(&job.clone().without(Features::VMM))?;
    off(findings.assert_links(by_host(SWITCH)));
    never(
        &findings,
        &["cuMulticast", "cuMemCreate", "cuMemMap", "cuMemAddress", "cuMemRetain", "cuMemImport"],
    );
    never(&findings, &["cuMemExport", "cuMemSetAccess", "cuMemGetAllocationGranularity", "fabric"]);

    let findings = lab.run(&job.without(Features::P2P))?;
    findings.assert_links(by_host(HOST_MEMORY));
    never(&findings, &["cuMulticast", "cuMemImport", "cuIpc", "cuCtxEnablePeerAccess", "fabric"]);
    Ok(())
}

fn two_hosts_of_any_machine_stripe_fairly_from_device_memory_as_their_saved_topology_plans(
    suite: &Suite,
) -> Outcome {
    let lab = Lab::open(suite)?;
    for (machine, gpus, nics) in [
        ("h100", 1, 4),
        ("a100_pcie", 4, 2),
        ("a100_bridged", 4, 4),
        ("a100_isolated", 3, 2),
        ("h100_nvswitch", 2, 8),
        ("r535", 2, 2),
        ("b200_pair", 8, 8),
        ("gb200", 4, 4),
    ] {
        // With fabric handles, two hosts of GB200 would be one domain.
        let job = Job::new(machine, 2, gpus, gpus).without(Features::FABRIC).doing(Work::Striped(nics));
        assert!(lab.run(&job)?.agreed().network.is_some());
    }
    Ok(())
}
