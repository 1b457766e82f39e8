//! `weftline tune`, and the choice of algorithm by its file or by `WEFTLINE_ALGO`.
#![cfg(feature = "cli")]

mod command;

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use tempfile::TempDir;

use self::command::{End, PROGRAM, json, weftline};

/// A path for a model, in a folder of its own.
struct File {
    folder: TempDir,
    path: String,
}

impl File {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { path: folder.path().join("model.json").to_str().unwrap().into(), folder }
    }

    fn try_to_tune(&self, command: &str, variables: &[(&str, &str)]) -> End {
        weftline(command.split(' ').chain(["--output", &self.path]), variables)
    }

    fn tune(&self, command: &str, variables: &[(&str, &str)]) -> End {
        let end = self.try_to_tune(command, variables);
        assert_eq!(end.status, 0, "{}", end.stderr);
        end
    }

    /// A file for 2 ranks whose times for `op` are `times`.
    fn with_times(op: &str, times: Value) -> Self {
        let file = Self::new();
        file.tune("tune reduce --ranks 2 -e 8", &[]);
        let mut model = file.read();
        model["tuned"][0]["times_us"] = json!({op: times});
        fs::write(&file.path, model.to_string()).unwrap();
        file
    }

    fn read(&self) -> Value {
        serde_json::from_slice(&fs::read(&self.path).unwrap()).unwrap()
    }

    fn as_model(&self) -> (&str, &str) {
        ("WEFTLINE_MODEL", &self.path)
    }
}

/// The algorithm of each row of a checked bench.
fn algorithms(arguments: &str, variables: &[(&str, &str)]) -> Vec<String> {
    let report = json(&format!("bench {arguments} -n 1 -w 0"), variables);
    report["results"].as_array().unwrap().iter().map(|row| row["algo"].as_str().unwrap().into()).collect()
}

#[test]
fn a_job_runs_the_winners_that_tuning_has_measured() {
    for job in ["--ranks 3", "--ranks 2 --threads --net-only"] {
        let file = File::new();
        let end = file.tune(&format!("tune all_reduce all_gather {job} -e 64"), &[]);
        assert!(end.stderr.contains("] all_gather") && end.stdout.contains(&file.path), "{}", end.stderr);
        for (op, sizes) in file.read()["tuned"][0]["times_us"].as_object().unwrap() {
            for (size, times) in sizes.as_object().unwrap() {
                let time = |name: &str| times[name].as_f64().unwrap_or(f64::INFINITY);
                let names = times.as_object().unwrap().keys();
                assert!(names.len() > 1, "{times}");
                let least = names.map(|name| time(name)).fold(f64::INFINITY, f64::min);
                let ran =
                    algorithms(&format!("{op} {job} -b {size} -e {size}"), &[file.as_model()]).remove(0);
                assert_eq!(
                    time(&ran).min(time(&format!("{ran}+ll"))),
                    least,
                    "{op} of {size} ran {ran}: {times}"
                );
            }
        }
    }
}

#[test]
fn under_a_launcher_every_collective_is_tuned_once() {
    let file = File::new();
    let end = file.tune(&format!("run -n 2 -- {PROGRAM} tune -e 8"), &[("WEFTLINE_ALGO", "tree")]);
    assert_eq!((end.stderr.lines().count(), end.stdout.lines().count()), (8, 1), "{}", end.stderr);
    assert_eq!(file.read()["tuned"][0]["times_us"].as_object().unwrap().len(), 8);
}

#[test]
fn the_fastest_candidate_that_can_serve_runs_unless_one_is_forced() {
    let times = json!({"1024": {"nvls": 1, "tree": 2, "two_shot": 3}, "4096": {"ring": 1, "one_shot": 2}});
    let file = File::with_times("all_reduce", times);
    let with = |variable| algorithms("all_reduce --ranks 2 -b 1K -e 4K -f 4", &[file.as_model(), variable]);
    assert_eq!(with(("WEFTLINE_ALGO", "reduce:tree")), ["tree", "ring"]);
    assert_eq!(with(("WEFTLINE_REPRODUCIBLE", "1")), ["two_shot", "one_shot"]);
    assert_eq!(with(("WEFTLINE_ALGO", "all_reduce:two_shot")), ["two_shot", "two_shot"]);
}

#[test]
fn plan_follows_the_file_too() {
    let file = File::with_times("all_gather", json!({"8": {"one_shot": 1}, "16": {"ring": 1}}));
    let topology = file.folder.path().join("topology.json");
    let domains = json!([{"ranks": [0, 1], "kind": "shared_memory"}]);
    fs::write(&topology, json!({"version": 1, "ranks": [{}, {}], "domains": domains}).to_string()).unwrap();
    let plan = json(
        &format!("plan all_gather --bytes 16 --topology {} --model {}", topology.display(), file.path),
        &[],
    );
    assert_eq!((&plan["algo"], &plan["measured"]), (&"ring".into(), &true.into()));
}

#[test]
fn a_job_of_another_shape_says_once_that_it_ignores_the_times() {
    let file = File::with_times("all_reduce", json!({"1024": {"tree": 1}}));
    for (job, shape) in [("--ranks 3", "this job (3 ranks"), ("--ranks 2 --net-only", "network tcp")] {
        let bench = format!("bench all_reduce {job} -b 1K -e 1K -n 1");
        let end = weftline(bench.split(' '), &[file.as_model()]);
        assert!(end.status == 0 && end.stderr.contains(shape), "{}", end.stderr);
        assert_eq!(end.stderr.matches("tuned for (2 ranks").count(), 1, "{}", end.stderr);
        let arguments = format!("all_reduce {job} -b 1K -e 1K");
        assert_eq!(algorithms(&arguments, &[file.as_model()]), algorithms(&arguments, &[]));
    }
}

#[test]
fn ranks_with_different_times_do_not_form_a_job() {
    let [first, second] = ["tree", "ring"].map(|name| File::with_times("reduce", json!({"8": {name: 1}})));
    let script = format!(
        "[ $WEFTLINE_RANK = 0 ] && model={} || model={}; WEFTLINE_MODEL=$model exec {PROGRAM} bench reduce -e 8",
        first.path, second.path
    );
    let end = weftline(["run", "-n", "2", "--", "sh", "-c", &script], &[]);
    assert!(end.status == 1 && end.stderr.contains("the model is one with hash"), "{}", end.stderr);
}

#[test]
fn tuning_adds_to_the_model_in_use() {
    let file = File::new();
    file.tune("tune reduce --ranks 2 -e 16", &[file.as_model()]);
    let mut model = file.read();
    model["tcp"]["latency_us"] = 77.0.into();
    fs::write(&file.path, model.to_string()).unwrap();
    fs::set_permissions(&file.path, fs::Permissions::from_mode(0o640)).unwrap();
    file.tune("tune reduce --ranks 3 -e 16", &[file.as_model()]);
    file.tune("tune gather --ranks 2 -e 16", &[file.as_model()]);
    let after = file.read();
    let times = &after["tuned"][0]["times_us"];
    assert_eq!((&after["tcp"], &times["reduce"]), (&model["tcp"], &model["tuned"][0]["times_us"]["reduce"]));
    assert!(times["gather"].is_object() && after["tuned"][1]["job"]["machine"]["ranks"] == 3, "{after}");
    assert_eq!(fs::metadata(&file.path).unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn a_failure_leaves_the_old_file_and_nothing_else() {
    let file = File::new();
    fs::write(&file.path, "old").unwrap();
    let end = file.try_to_tune("tune --ranks 2 -e 1000T", &[]);
    assert!(end.status == 1 && end.stderr.contains("allocating"), "{}", end.stderr);
    assert_eq!(fs::read_to_string(&file.path).unwrap(), "old");
    assert_eq!(fs::read_dir(&file.folder).unwrap().count(), 1);
}

#[test]
fn bad_usage_is_refused_before_anything_is_timed() {
    let file = File::new();
    let (path, folder) = (&file.path, file.folder.path().display());
    for (arguments, words) in [
        ("tune --ranks 2".into(), "--output"),
        (format!("tune --ranks 1 --output {path}"), "at least 2 ranks"),
        (format!("tune --ranks 2 -e 1 --output {path}"), "at least 8 B"),
        (format!("tune barrier --output {path}"), "all_reduce"),
        (format!("tune --ranks 2 --output {folder}"), "not a regular file"),
        (format!("tune --ranks 2 --threads --output {folder}/absent/model.json"), "cannot write"),
    ] {
        let end = weftline(arguments.split(' '), &[]);
        assert!(end.status == 2 && end.stderr.contains(words), "{arguments}: {}", end.stderr);
        assert!(!end.stderr.contains("in us"), "{arguments}: {}", end.stderr);
    }
}

#[test]
fn each_operation_can_be_forced_apart() {
    let forced = [("WEFTLINE_ALGO", "ring,all_reduce:tree,alltoall:auto")];
    let ran =
        ["all_reduce", "broadcast", "alltoall"].map(|op| algorithms(&format!("{op} -b 1K -e 1K"), &forced));
    assert_eq!(ran, [["tree"], ["ring"], ["one_shot"]]);
}
