//! `weftline plan`: which algorithm a call would use on a machine, and whether its plans are right.

use std::fmt::Write as _;
use std::path::Path;
use std::process::ExitCode;

use serde_json::json;
use weftline::explain::{Estimate, Explanation, Question, Verdict, explain};
use weftline::topology::{self, Topology};
use weftline::{
    Algorithm, Algorithms, Bytes, Collective, DataType, Error, ErrorKind, MAX_RANKS, Model, Operator, Rank,
    Result,
};

use crate::print;

#[derive(clap::Args)]
pub struct Arguments {
    /// all_reduce, all_gather, reduce_scatter, broadcast, reduce, alltoall, gather, scatter, barrier or sendrecv
    op: Collective,
    /// a100-pcie-4, a100-8, hgx-b200-8, hgx-b200-2x8, gb200-nvl72 or max1550-8; or a file of JSON, or of what
    /// `nvidia-smi topo -m` or `xpu-smi topology -m` prints. Nx before either stands for N such machines
    #[arg(long, value_name = "PRESET|FILE", value_parser = topology::load)]
    topology: Topology,
    /// The size of the larger buffer, such as 4096, 64K or 1.5GiB
    #[arg(long, value_name = "SIZE")]
    bytes: Bytes,
    /// auto, one_shot, two_shot, ring, tree, hierarchical or nvls, or a list as in WEFTLINE_ALGO
    #[arg(long, value_name = "NAME", default_value = "auto")]
    algo: Algorithms,
    /// The element type
    #[arg(short, long, value_name = "TYPE", default_value = "f32")]
    datatype: DataType,
    /// The reduction operator
    #[arg(short, long, visible_alias = "op", default_value = "sum")]
    operator: Operator,
    /// The root, or the sender of a sendrecv
    #[arg(short, long, value_name = "RANK", default_value_t = 0)]
    root: u32,
    /// Allow only reductions that fold all ranks in rank order
    #[arg(long)]
    reproducible: bool,
    /// A JSON file that overrides the model's figures
    #[arg(long, value_name = "FILE", value_parser = |path: &str| Model::from_file(Path::new(path)))]
    model: Option<Model>,
    /// Print one JSON object
    #[arg(long, group = "format")]
    json: bool,
    /// Print the traffic as a Graphviz graph
    #[arg(long, group = "format")]
    dot: bool,
    /// Print the topology as a JSON file that --topology reads, and plan nothing
    #[arg(long, group = "format")]
    print_topology: bool,
}

pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    if arguments.print_topology {
        return print(&topology::to_json(&arguments.topology)).map(|()| ExitCode::SUCCESS);
    }
    if arguments.topology.size() > MAX_RANKS {
        return Err(Error::invalid(format!(
            "a job has at most {MAX_RANKS} ranks, not {}",
            arguments.topology.size()
        )));
    }
    let question = Question::new(arguments.op, arguments.bytes)
        .data_type(arguments.datatype)
        .operator(arguments.operator)
        .root(Rank(arguments.root))
        .algorithm(arguments.algo.of(arguments.op))
        .reproducible(arguments.reproducible)
        .model(arguments.model.clone().unwrap_or_default());
    let answer = explain(&arguments.topology, &question)?;
    print(&match arguments {
        Arguments { json: true, .. } => as_json(arguments, &answer),
        Arguments { dot: true, .. } if answer.verdict == Verdict::TooLarge => {
            return Err(Error::new(ErrorKind::Unsupported, "the plans of all ranks are too large to draw"));
        }
        Arguments { dot: true, .. } => as_graph(arguments, &answer),
        _ => as_table(arguments, &answer),
    })?;
    Ok(if matches!(answer.verdict, Verdict::Flawed(_)) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn title(arguments: &Arguments) -> String {
    let Arguments { op, bytes, datatype, operator, topology, .. } = arguments;
    let operator = if op.reduces() { format!(" {operator}") } else { String::new() };
    let data = if *op == Collective::Barrier {
        String::new()
    } else {
        format!(" of {bytes} ({datatype}{operator})")
    };
    let (ranks, domains) =
        (counted(topology.size(), "rank"), counted(topology.domains().len(), "link domain"));
    format!("{op}{data} on {ranks} in {domains}")
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn verdict(answer: &Explanation) -> String {
    match &answer.verdict {
        Verdict::Verified { roundings } => {
            let rounding = format!("; a float is rounded at most {}", counted(*roundings as usize, "time"));
            let rounding = if *roundings > 0 { rounding.as_str() } else { "" };
            format!("verified: right results, and no deadlock, race or overrun{rounding}")
        }
        Verdict::Flawed(flaw) => format!("FLAWED: {flaw}"),
        _ => "not verified: the plans of all ranks together are too large to check".to_owned(),
    }
}

fn as_table(arguments: &Arguments, answer: &Explanation) -> String {
    let row = |algorithm: Algorithm, estimate: &Estimate, note: &str| {
        let Estimate { predicted_us, protocol, pieces, chunk, uses_multicast, .. } = estimate;
        let (pieces, switch) =
            (counted(*pieces as usize, "piece"), if *uses_multicast { ", in the switch" } else { "" });
        format!("{algorithm:<13}{predicted_us:>14.1}  {protocol}, {pieces}, chunks of {chunk}{switch}{note}")
    };
    let mut lines = vec![
        title(arguments),
        String::new(),
        format!("  {:<13}{:>14}  form", "algorithm", "model's us"),
        format!("* {}", row(answer.algorithm, &answer.estimate, "")),
    ];
    let mut alternatives: Vec<_> = answer.alternatives.iter().collect();
    let time = |estimate: &Result<Estimate, _>| {
        estimate.as_ref().map_or(f64::INFINITY, |estimate| estimate.predicted_us)
    };
    alternatives.sort_by(|a, b| time(&a.1).total_cmp(&time(&b.1)));
    lines.extend(alternatives.into_iter().map(|(algorithm, estimate)| match estimate {
        Ok(estimate) => format!(
            "  {}",
            row(*algorithm, estimate, if estimate.competes { "" } else { " (only if forced)" })
        ),
        Err(why) => format!("  {algorithm:<13}{:>14}  {why}", "-"),
    }));
    let how = if arguments.algo.of(arguments.op) == Some(answer.algorithm) { "forced" } else { "chosen" };
    let basis = if answer.is_measured { ", by the measured times in the model's file" } else { "" };
    lines.push(format!(
        "\n{how}: {}{basis}. The times are a model's predictions, not measurements.",
        answer.algorithm
    ));
    lines.push(verdict(answer));
    lines.join("\n") + "\n"
}

fn as_json(arguments: &Arguments, answer: &Explanation) -> String {
    let alternatives = answer.alternatives.iter().map(|(algorithm, estimate)| match estimate {
        Ok(estimate) => json!({"algo": algorithm, "predicted_us": estimate.predicted_us}),
        Err(why) => json!({"algo": algorithm, "reason": why}),
    });
    let object = json!({
        "op": arguments.op,
        "bytes": arguments.bytes,
        "ranks": arguments.topology.size(),
        "algo": answer.algorithm,
        "measured": answer.is_measured,
        "protocol": answer.estimate.protocol,
        "pieces": answer.estimate.pieces,
        "chunk_bytes": answer.estimate.chunk,
        "predicted_us": answer.estimate.predicted_us,
        "verified": matches!(answer.verdict, Verdict::Verified { .. }),
        "verdict": verdict(answer),
        "alternatives": alternatives.collect::<Vec<_>>(),
    });
    format!("{object}\n")
}

fn as_graph(arguments: &Arguments, answer: &Explanation) -> String {
    let topology = &arguments.topology;
    let mut graph = format!("digraph plan {{\n  label=\"{}: {}\";\n", title(arguments), answer.algorithm);
    for (index, domain) in topology.domains().iter().enumerate() {
        let mut nodes: Vec<_> = domain.ranks().iter().map(|rank| format!("{};", rank.0)).collect();
        if answer.estimate.uses_multicast && domain.has_multicast() {
            nodes.push(format!("switch{index} [label=\"switch\", shape=box];"));
        }
        let _ =
            writeln!(graph, "  subgraph cluster{index} {{ label=\"domain {index}\"; {} }}", nodes.join(" "));
    }
    let node = |end: Option<Rank>, other: Option<Rank>| match end {
        Some(rank) => rank.0.to_string(),
        None => format!("switch{}", other.map_or(0, |rank| topology.domain_index(rank))),
    };
    for flow in &answer.flows {
        let pair = flow.from.zip(flow.to);
        let kind = pair.map_or("multicast", |(from, to)| topology.link(from, to).kind.name());
        let style =
            if pair.is_some_and(|(from, to)| !topology.are_linked(from, to)) { "dashed" } else { "solid" };
        let (from, to) = (node(flow.from, flow.to), node(flow.to, flow.from));
        let _ =
            writeln!(graph, "  {from} -> {to} [label=\"{} {kind}\", style={style}];", rounded(flow.bytes));
    }
    graph + "}\n"
}

fn rounded(bytes: Bytes) -> String {
    let unit = [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter().find(|(shift, _)| bytes.0 >> shift > 0);
    unit.map_or(bytes.to_string(), |(shift, name)| {
        format!("{:.1} {name}", bytes.0 as f64 / f64::from(1 << shift))
    })
}
