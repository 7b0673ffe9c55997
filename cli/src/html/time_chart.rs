//! A chart over time. The plot is an SVG that stretches to any width, and the labels are HTML, so that they keep their size.

use std::time::Duration;

use itertools::Itertools;
use maud::{Html, html};

use super::{
    Color,
    axis::{list_time_ticks, list_value_ticks},
    format_css_percent, render_swatch,
};

/// The width and the height of the SVG's coordinate system.
const PLOT_SIZE: f64 = 1000.0;

#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Mark {
    Line,
    Dashed,
    /// Stacked on the areas before it.
    Area,
}

#[derive(Clone, Copy)]
pub enum Unit {
    Dollars,
    Count,
    /// The mean of a count, which may stay below 1.
    Mean,
}

pub struct Series {
    pub label: String,
    pub color: Color,
    pub mark: Mark,
    /// The end of each interval with the value during it. The first interval starts at zero. All areas of a chart have
    /// the same intervals.
    pub intervals: Vec<(Duration, f64)>,
}

/// Series are drawn in order, so the last is on top. `description` is for screen readers.
pub fn render(description: &str, unit: Unit, mut all_series: Vec<Series>) -> Html {
    let legend = html! {
        @if all_series.len() > 1 {
            ul.legend {
                @for series in all_series.iter().rev() {
                    li.(<&str>::from(series.mark)) { (render_swatch(series.color)) (series.label) }
                }
            }
        }
    };
    stack_areas(&mut all_series);
    let list_intervals = || all_series.iter().flat_map(|series| &series.intervals);
    let duration = list_intervals().map(|(end, _)| *end).max().unwrap_or_default();
    let max_value = list_intervals().map(|(_, value)| *value).fold(0.0, f64::max);
    let value_ticks = match unit {
        Unit::Dollars => list_value_ticks(max_value, 0.01, "$"),
        Unit::Mean if max_value > 0.0 => list_value_ticks(max_value, 0.01, ""),
        Unit::Count | Unit::Mean => list_value_ticks(max_value, 1.0, ""),
    };
    let axis_end = value_ticks.last().map_or(1.0, |tick| tick.value);
    html! {
        figure.chart {
            (legend)
            div.plot {
                @for tick in &value_ticks {
                    div.y style={ "bottom:" (format_css_percent(tick.value, axis_end)) } { span { (tick.label) } }
                }
                @for tick in list_time_ticks(duration) {
                    span.x style={ "left:" (format_css_percent(tick.value, duration.as_secs_f64())) } { (tick.label) }
                }
                svg viewBox={ "0 0 " (PLOT_SIZE) " " (PLOT_SIZE) } preserveAspectRatio="none" role="img"
                    aria-label=(description) {
                    @for series in &all_series {
                        path.(series.color.to_class()).(<&str>::from(series.mark))
                            d=(format_path(series, duration, axis_end)) { title { (series.label) } }
                    }
                }
            }
        }
    }
}

/// Adds to each area those that are drawn after it, which cover its lower part.
fn stack_areas(all_series: &mut [Series]) {
    let mut totals = Vec::new();
    for series in all_series.iter_mut().rev().filter(|series| series.mark == Mark::Area) {
        totals.resize(series.intervals.len(), 0.0);
        for ((_, value), total) in series.intervals.iter_mut().zip(&mut totals) {
            *total += *value;
            *value = *total;
        }
    }
}

/// An area is a step function. A line joins the middles of the intervals.
fn format_path(series: &Series, duration: Duration, axis_end: f64) -> String {
    let to_x = |time: &Duration| if duration.is_zero() { 0.0 } else { time.div_duration_f64(duration) * PLOT_SIZE };
    let to_y = |value: &f64| (1.0 - value / axis_end) * PLOT_SIZE;
    let points = series.intervals.iter().map(|(end, value)| (to_x(end), to_y(value))).collect_vec();
    let (Some((_, first_y)), Some((last_x, _))) = (points.first(), points.last()) else { return String::new() };
    if series.mark == Mark::Area {
        let steps = points.iter().map(|(x, y)| format!("V{y:.0}H{x:.1}")).join("");
        return format!("M0 {PLOT_SIZE}{steps}V{PLOT_SIZE}Z");
    }
    let starts = [0.0].into_iter().chain(points.iter().map(|(x, _)| *x));
    let segments = starts.zip(&points).map(|(start, (end, y))| format!("L{:.1} {y:.0}", start.midpoint(*end))).join("");
    format!("M0 {first_y:.0}{segments}H{last_x:.1}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_series(mark: Mark, values: [f64; 2]) -> Series {
        let intervals = [10, 40].map(Duration::from_secs).into_iter().zip(values).collect();
        Series { label: String::new(), color: Color::Muted, mark, intervals }
    }

    #[test]
    fn areas_are_stacked_and_lines_are_not() {
        let all_series = [(Mark::Area, [1.0, 3.0]), (Mark::Area, [1.0, 1.0]), (Mark::Line, [1.0, 2.0])]
            .map(|(a, b)| build_series(a, b));
        let chart = render("", Unit::Count, all_series.into()).into_string();
        let paths = chart.split(" d=\"").skip(1).filter_map(|rest| rest.split('"').next()).collect_vec();
        let expected = [
            "M0 1000V500H250.0V0H1000.0V1000Z",
            "M0 1000V750H250.0V750H1000.0V1000Z",
            "M0 750L125.0 750L625.0 500H1000.0",
        ];
        assert_eq!(paths, expected);
    }
}
