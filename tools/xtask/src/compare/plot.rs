//! Drawing one case: time against size on logarithmic axes, a line for Tenon and for each peer.

use anyhow::Result;
use plotters::prelude::*;

use super::peer::Peer;
use super::results::{Results, Rounds};

/// Okabe and Ito's colours, which colour-blind readers can tell apart. The first is Tenon's.
const COLOURS: [RGBColor; 7] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(230, 159, 0),
    RGBColor(0, 0, 0),
];
const GREY: RGBColor = RGBColor(160, 160, 160);
const FONT: (&str, u32) = ("sans-serif", 16);

/// The plot, as SVG.
pub(crate) fn draw(results: &Results) -> Result<String> {
    let sizes = results.case.sizes;
    // Sizes are placed by their exponents, so that each can have a tick of its own.
    let ticks: Vec<_> = sizes.iter().map(|size| size.0.max(1).ilog2() as i32).collect();
    let points = |rounds: &Rounds| -> Vec<_> {
        let point = |(&tick, &size)| Some((tick, rounds.median(size)?));
        ticks.iter().zip(sizes).filter_map(point).collect()
    };
    let mut lines = vec![("Tenon".into(), COLOURS[0].stroke_width(3), points(&results.tenon))];
    for ((peer, rounds), &colour) in results.peers.iter().zip(COLOURS[1..].iter().cycle()) {
        let colour = if *peer == Peer::BareLoop { GREY } else { colour };
        lines.push((peer.name(), colour.stroke_width(2), points(rounds)));
    }
    lines.retain(|(_, _, points)| !points.is_empty());

    let times = lines.iter().flat_map(|(_, _, points)| points).map(|point| point.1);
    let (least, most) = (times.clone().fold(f64::MAX, f64::min), times.fold(0.0, f64::max));
    let (left, right) =
        ticks.iter().fold((i32::MAX, 0), |(l, r), &tick| (l.min(tick), r.max(tick)));
    let size_at = |tick: &i32| {
        let index = ticks.iter().position(|other| other == tick);
        index.map(|index| results.case.job.show(sizes[index])).unwrap_or_default()
    };

    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (760, 420)).into_drawing_area();
        area.fill(&WHITE)?;
        let x_axis = (left - 1..right + 1).with_key_points(ticks.clone());
        let mut chart = ChartBuilder::on(&area)
            .caption(format!("{} (lower is better)", results.case.job.name()), FONT)
            .margin(12)
            .x_label_area_size(28)
            .y_label_area_size(76)
            .build_cartesian_2d(x_axis, (least / 2.0..most * 2.0).log_scale())?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .label_style(FONT)
            .x_label_formatter(&size_at)
            .y_label_formatter(&|&time| (time as f32).to_string())
            .y_desc("µs per call")
            .draw()?;
        for (name, style, points) in lines {
            let series =
                chart.draw_series(LineSeries::new(points, style.filled()).point_size(3))?;
            series.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::LowerRight)
            .label_font(FONT)
            .background_style(WHITE)
            .draw()?;
        area.present()?;
    }
    Ok(svg)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_plot_names_every_library_and_size() {
        let svg = draw(&crate::compare::results::tests::example()).unwrap();
        for label in ["Tenon", "Open MPI", "PyTorch Gloo", "Bare loop", "8 B", "1.5 KiB"] {
            assert!(svg.contains(label), "{label}");
        }
    }
}
