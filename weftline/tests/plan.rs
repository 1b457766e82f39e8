//! The `weftline plan` command.
#![cfg(feature = "cli")]

use std::process::Command;

use serde_json::Value;

/// The exit status, and all that was printed.
fn plan(arguments: &str) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weftline"));
    let output = command
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .arg("plan")
        .args(arguments.split(' '))
        .output()
        .unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn json(arguments: &str) -> Value {
    let (status, text) = plan(&format!("{arguments} --json"));
    assert_eq!(status, 0, "{text}");
    serde_json::from_str(&text).unwrap()
}

#[test]
fn json_has_the_promised_fields() {
    let answer = json("all_reduce --topology hgx-b200-2x8 --bytes 1G");
    assert_eq!(
        (&answer["ranks"], &answer["algo"], &answer["verified"]),
        (&16.into(), &"hierarchical".into(), &true.into())
    );
    assert!(answer["predicted_us"].as_f64().unwrap() > 0.0);
}

#[test]
fn sizes_take_the_usual_units() {
    for (text, bytes) in [("0", 0), ("100B", 100), ("64k", 64 << 10), ("2MB", 2 << 20), ("1.5GiB", 3 << 29)] {
        assert_eq!(json(&format!("sendrecv --topology a100-8 --bytes {text}"))["bytes"], bytes);
    }
}

#[test]
fn the_table_names_the_choice_the_alternatives_and_the_verdict() {
    let (status, text) = plan("all_reduce --topology tests/topologies/max1550-8.txt --bytes 1G");
    assert_eq!(status, 0);
    for expected in ["* ring", "two_shot", "the ranks have no multicast", "model's", "verified: right"] {
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn the_graph_shows_switches_and_the_network() {
    let (_, text) = plan("all_reduce --topology hgx-b200-2x8 --bytes 1G --dot");
    for expected in ["digraph", "8 -> switch1", "0 -> 8 [label=\"128.0 MiB network\""] {
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn a_model_file_changes_the_prediction() {
    let time = |more| {
        json(&format!("all_reduce --topology 2xa100-8 --bytes 1G{more}"))["predicted_us"].as_f64().unwrap()
    };
    assert!(time(" --model tests/topologies/slow-network.json") > 5.0 * time(""));
}

#[test]
fn failures_name_their_cause() {
    for (arguments, status, cause) in [
        ("all_reduce --topology a100-8 --bytes 1G --algo nvls", 1, "no multicast"),
        ("all_reduce --topology a100-8 --bytes 1G --algo rung", 2, "one_shot"),
        ("all_reduce --topology a100-9 --bytes 1G", 2, "gb200-nvl72"),
        ("all_reduce --topology Cargo.toml --bytes 1G", 2, "no matrix"),
        ("all_reduce --topology a100-8 --bytes 1Q", 2, "is not a size"),
        ("all_reduce --topology a100-8 --bytes 1 --json --dot", 2, "--dot"),
        ("reduce --topology a100-8 --bytes 1G --root 8", 2, "8 ranks"),
        ("put --topology a100-8 --bytes 1G", 2, "one-sided"),
        ("dispatch --topology a100-8 --bytes 1G", 2, "more than a size"),
    ] {
        let (actual, text) = plan(arguments);
        assert!(actual == status && text.contains(cause), "{arguments}: {actual}, {text}");
    }
}

#[test]
fn the_switch_is_not_offered_an_average_that_it_would_round_first() {
    for topology in ["hgx-b200-8", "hgx-b200-2x8"] {
        let forced =
            |kinds| plan(&format!("all_reduce --topology {topology} --bytes 1G --algo nvls {kinds}")).0;
        assert_eq!(
            ["-d f16 -o avg", "-d bf16 -o avg", "-d f16 -o sum", "-d f32 -o avg"].map(forced),
            [1, 1, 0, 0]
        );
    }
}
