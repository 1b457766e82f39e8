//! Draws time against size, for Weftline and the fastest peer.

use std::path::Path;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::cells::{Cell, HOST_MEMORY, Results, WEFTLINE, size_name};
use super::comparisons;

const OURS: RGBColor = RGBColor(0, 114, 178);
const THEIRS: RGBColor = RGBColor(213, 94, 0);
const PANEL: (u32, u32) = (440, 300);

/// A panel for each detailed comparison with a peer, in f32 and with its most ranks.
pub fn draw(results: &Results, file: &Path) -> Result<()> {
    let comparisons: Vec<_> = (comparisons::of(results.device).iter())
        .filter(|comparison| comparison.is_detailed && comparison.suite != HOST_MEMORY)
        .collect();
    let rows = comparisons.len().div_ceil(2);
    let sheet = SVGBackend::new(file, (2 * PANEL.0, rows as u32 * PANEL.1)).into_drawing_area();
    sheet.fill(&WHITE)?;
    for (comparison, area) in comparisons.into_iter().zip(sheet.split_evenly((rows, 2))) {
        let mut cells = comparison.cells(results)?;
        let ranks = cells.iter().map(|cell| cell.case.ranks).max().unwrap_or_default();
        cells.retain(|cell| cell.case.ranks == ranks && cell.case.data_type == "f32");
        let suffix =
            if comparison.title.contains("ranks") { String::new() } else { format!(", {ranks} ranks") };
        panel(&area, &format!("{}{suffix}", comparison.title), &cells)?;
    }
    Ok(sheet.present()?)
}

fn panel(area: &DrawingArea<SVGBackend<'_>, Shift>, title: &str, cells: &[&Cell]) -> Result<()> {
    let ours: Vec<_> = cells.iter().map(|cell| (cell.case.bytes.ilog2(), cell.weftline.time_us)).collect();
    let theirs: Vec<_> =
        ours.iter().zip(cells).filter_map(|(&(size, time), cell)| Some((size, time * cell.ratio?))).collect();
    let times = || ours.iter().chain(&theirs).map(|&(_, time)| time);
    let times = times().fold(f64::INFINITY, f64::min) / 2.0..times().fold(0.0, f64::max) * 2.0;
    let sizes = || ours.iter().map(|&(size, _)| size);
    let mut chart = (ChartBuilder::on(area).caption(title, ("sans-serif", 17)).margin(8))
        .x_label_area_size(24)
        .y_label_area_size(64)
        .build_cartesian_2d(
            sizes().min().unwrap_or(1) - 1..sizes().max().unwrap_or(0) + 1,
            times.log_scale(),
        )?;
    (chart.configure_mesh().light_line_style(TRANSPARENT).max_light_lines(1).x_labels(6).y_desc("µs"))
        .x_label_formatter(&|shift| size_name(1 << shift))
        .y_label_formatter(&|time| time.to_string())
        .draw()?;
    for (name, points, colour) in [(WEFTLINE, ours, OURS), ("Fastest peer", theirs, THEIRS)] {
        let series = chart.draw_series(LineSeries::new(points, colour.stroke_width(2)).point_size(2))?;
        series
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], colour.stroke_width(2)));
    }
    Ok(chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .background_style(WHITE)
        .draw()?)
}
