//! Presets, topology files, and matrices as people paste them.

use weftline::topology::{Link, LinkKind, Topology, load, parse, to_json};
use weftline::{ErrorKind, Model, Rank};

const SWITCHED: &str = include_str!("topologies/switched-4.txt");
const TILES: &str = include_str!("topologies/max1550-8.txt");
// Users keep files of these forms, so the samples must go on loading unchanged.
const VERSION_1: &str = include_str!("topologies/version-1.json");
const OF_A_JOB: &str = include_str!("topologies/version-1-of-a-job.json");
const MODEL: &str = include_str!("topologies/model-every-figure.json");

fn links(topology: &Topology) -> Vec<Link> {
    topology.ranks().flat_map(|from| topology.ranks().map(move |to| topology.link(from, to))).collect()
}

#[test]
fn a_matrix_gives_links_nics_and_numa_nodes() {
    let topology = parse(SWITCHED).unwrap();
    assert_eq!(topology.link(Rank(0), Rank(3)), Link { kind: LinkKind::NvSwitch, width: 18 });
    assert!(topology.domains()[0].has_multicast());
    let sites = topology.ranks().map(|rank| topology.site(rank));
    let sites: Vec<_> =
        sites.map(|site| (site.numa_node.unwrap(), site.nic, site.nic_numa_node.unwrap())).collect();
    assert_eq!(sites, [(0, 0, 0), (0, 1, 0), (1, 2, 1), (1, 2, 1)]);
}

#[test]
fn a_gpu_stripes_over_its_share_of_the_nearest_nics() {
    let rows =
        "GPU0 GPU1 NIC0 NIC1 NIC2 NIC3 NIC4\nGPU0 X PIX PIX PIX SYS PIX PIX\nGPU1 PIX X PIX PIX SYS PIX PIX";
    let topology = parse(rows).unwrap();
    let sites = [0, 1].map(|rank| topology.site(Rank(rank)));
    assert_eq!(sites.map(|site| (site.nic, site.nic_count)), [(0, 2), (3, 2)]);
}

#[test]
fn only_more_links_than_a_gpu_has_mean_a_switch() {
    // These GPUs are on two NUMA nodes, so with only PCIe they meet in host memory.
    for (entry, kind) in
        [("NV4", LinkKind::NvLink), ("NV12", LinkKind::NvSwitch), ("PHB", LinkKind::HostMemory)]
    {
        let topology = parse(&SWITCHED.replace("NV18", entry)).unwrap();
        assert_eq!(
            (topology.link(Rank(1), Rank(2)).kind, topology.domains()[0].has_multicast()),
            (kind, false)
        );
    }
}

#[test]
fn the_tiles_preset_matches_the_real_matrix() {
    let (pasted, preset) = (parse(TILES).unwrap(), load("max1550-8").unwrap());
    assert_eq!(links(&pasted), links(&preset));
    assert!(pasted.ranks().all(|rank| pasted.site(rank).numa_node == preset.site(rank).numa_node));
}

#[test]
fn a_paste_reads_the_same_however_it_travelled() {
    let status = "\n \tGPU0\tGPU1\n GPU0\tX\tOK\n GPU1\tOK\tX\n";
    for text in [SWITCHED, TILES] {
        let each_line =
            |change: &dyn Fn(&str) -> String| text.lines().map(change).collect::<Vec<_>>().join("\n");
        for variant in [
            text.replace('\n', "\r\n"),
            text.replace('\n', "\r"),
            text.replace('\n', "\n\n"),
            text.replace('\t', "    "),
            text.replace(' ', "\u{a0}"),
            text.replace('\u{1b}', ""),
            text.replace('\u{1b}', "^["),
            text.replace('*', "\\*"),
            text.to_lowercase(),
            format!("\u{feff}GPU0 is slow here:\n```\n{}\n```\nGPU1 is fine.", text.trim()),
            format!("{status}{text}{status}"),
            each_line(&|line| format!("> {line}")),
            each_line(&|line| format!("12:00:01 [INFO] {line}")),
            each_line(&|line| format!("| {} |\n|---|", line.replace('\t', " | "))),
        ] {
            assert_eq!(parse(&variant), parse(text), "{variant}");
        }
    }
}

#[test]
fn older_drivers_name_their_nics_and_omit_the_numa_column() {
    let topology =
        parse("GPU0 GPU1 mlx5_0 CPU Affinity\nGPU0 X SOC PIX 0-7\nGPU1 SOC X SOC 8-15\nmlx5_0 PIX SOC X")
            .unwrap();
    let far = topology.site(Rank(1));
    assert_eq!((far.numa_node, far.nic_numa_node), (Some(1), Some(0)));
}

#[test]
fn what_cannot_be_read_gets_its_line_and_cause() {
    let first_lines = |count| TILES.lines().take(count).collect::<Vec<_>>().join("\n");
    for (text, cause) in [
        (SWITCHED.replacen("NV18", "NVX", 1), "line 3: GPU0 to GPU1 is \"NVX\", which is no link"),
        (SWITCHED.replacen("NV18", "NV12", 1), "line 4: GPU1 to GPU0 is \"NV18\", but line 3 has \"NV12\""),
        (SWITCHED.replacen("\tPXB\tPXB", "\n\tPXB\tPXB", 1), "line 3: GPU0 has 4 of its 7 entries"),
        (SWITCHED.replacen("\tPXB", "", 1), "line 3: \"0-15,32-47\" is no path to a NIC"),
        (first_lines(6), "line 6: the matrix ends here, with no row for GPU2/1"),
        (
            TILES.split_once('\n').unwrap().1.to_owned(),
            "line 1: the line before this row is not a whole header",
        ),
        (format!("{TILES}{TILES}"), "line 10: a second matrix"),
        (String::new(), "no matrix"),
        (OF_A_JOB.replace("\"nic_count\": 4", "\"nic_count\": 0"), "rank 0 uses 0 NICs"),
        (OF_A_JOB.replace("\"workers\": 32", "\"workers\": 0"), "workers must be from 1 to"),
        (OF_A_JOB.replace("packets", "pockets"), "\"pockets\" is no kind of step"),
        (r#"{"version": 2}"#.to_owned(), "version 2"),
        ("{\"version\": 1,\n\"rank\": []}".to_owned(), "line 2"),
        (
            r#"{"version": 1, "ranks": [{}, {}], "domains": [{"ranks": [0, 1]}]}"#.to_owned(),
            "no link joins rank 0",
        ),
        (
            r#"{"version": 1, "ranks": [{}, {}], "domains": [{"ranks": [0]}]}"#.to_owned(),
            "rank 1 is in no link domain",
        ),
    ] {
        let error = parse(&text).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn json_reads_back_what_was_saved() {
    for name in ["a100-pcie-4", "hgx-b200-2x8", "gb200-nvl72", "3xmax1550-8"] {
        let topology = load(name).unwrap();
        assert_eq!(parse(&to_json(&topology)).unwrap(), topology);
    }
}

#[test]
fn a_saved_file_of_version_1_is_read_and_written_as_it_is() {
    let topology = parse(VERSION_1).unwrap();
    let kinds = [(0, 1), (2, 1), (3, 4), (0, 4)].map(|(from, to)| topology.link(Rank(from), Rank(to)).kind);
    assert_eq!(kinds, [LinkKind::NvLink, LinkKind::Pcie, LinkKind::NvSwitch, LinkKind::Network]);
    assert_eq!((topology.site(Rank(1)).nic, topology.domains()[1].has_multicast()), (1, true));
    assert_eq!(to_json(&topology), VERSION_1);
}

#[test]
fn a_jobs_file_keeps_its_provider_its_nics_and_its_limits() {
    let topology = parse(OF_A_JOB).unwrap();
    let conditions = topology.conditions();
    assert_eq!(conditions.provider.as_deref(), Some("ofi:efa"));
    assert_eq!((conditions.limits.unwrap().workers, topology.site(Rank(1)).nic_count), (32, 4));
    assert_eq!(parse(&to_json(&topology)).unwrap(), topology);
}

#[test]
fn topology_and_model_files_are_read_in_utf_8_and_utf_16() {
    let encodings = |text: &str| {
        let marked = format!("\u{feff}{text}");
        let utf_16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
        [text.into(), marked.clone().into(), utf_16(u16::to_le_bytes), utf_16(u16::to_be_bytes)]
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    for text in [VERSION_1, SWITCHED] {
        for bytes in encodings(text) {
            std::fs::write(&file, bytes).unwrap();
            assert_eq!(load(file.path().to_str().unwrap()).unwrap(), parse(text).unwrap());
        }
    }
    for bytes in encodings(MODEL) {
        std::fs::write(&file, bytes).unwrap();
        assert_eq!(Model::from_file(file.path()).unwrap(), serde_json::from_str(MODEL).unwrap());
    }
}

#[test]
fn a_count_repeats_a_machine() {
    let racks = load(" 2xGB200_NVL72").unwrap();
    assert_eq!((racks.size(), racks.domains().len(), racks.site(Rank(143)).host), (144, 2, 35));
    assert_eq!(
        load(concat!("3x", env!("CARGO_MANIFEST_DIR"), "/tests/topologies/switched-4.txt")).unwrap().size(),
        12
    );
    for (name, cause) in [("0xa100-8", "not 0"), ("8193xa100-8", "1 to 8192"), ("h100", "the presets are")] {
        assert!(load(name).unwrap_err().to_string().contains(cause), "{name}");
    }
}
