//! Has a C compiler compare the declarations with libfabric's own headers.

use std::io::Write;
use std::process::{Command, Stdio};

use super::{CONSTANTS, FIELDS};

#[test]
#[ignore = "needs libfabric's headers; `cargo xtask test --backend=ofi` runs it"]
fn declarations_match_the_headers() {
    let headers = ["fabric", "fi_cm", "fi_domain", "fi_endpoint", "fi_errno", "fi_rma", "fi_tagged"];
    let mut source: String = headers.map(|header| format!("#include <rdma/{header}.h>\n")).concat();
    let mut require = |fact: String| source += &format!("_Static_assert({fact}, \"{fact}\");\n");
    for (name, value) in CONSTANTS {
        require(format!("{name} == {value}ULL"));
    }
    for (name, field, offset, size) in FIELDS.iter().filter(|(_, field, ..)| !field.starts_with('_')) {
        let field = field.trim_start_matches("r#");
        require(format!("offsetof(struct {name}, {field}) == {offset}"));
        require(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
    }
    for (name, size) in [
        ("fi_av_attr", size_of::<super::fi_av_attr>()),
        ("fi_cq_attr", size_of::<super::fi_cq_attr>()),
        ("fi_cq_data_entry", size_of::<super::fi_cq_data_entry>()),
        ("fi_msg_rma", size_of::<super::fi_msg_rma>()),
        ("fi_msg_tagged", size_of::<super::fi_msg_tagged>()),
        ("fi_context2", size_of::<crate::queue::Scratch>()),
    ] {
        require(format!("sizeof(struct {name}) == {size}"));
    }
    require(format!("sizeof(struct fi_cq_err_entry) <= {}", size_of::<super::fi_cq_err_entry>()));

    let mut compiler =
        Command::new("cc").args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}
