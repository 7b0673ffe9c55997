//! A table with a horizontal bar in each row.

use itertools::Itertools;
use maud::{Html, html};

use super::{Color, format_css_percent};
use crate::numbers::{format_grouped_count, format_part_of_dollars, format_percent};

/// The cheaper rows of a cost table are summed.
const MAX_COST_ROWS: usize = 12;

pub struct Row {
    pub label: String,
    pub color: Color,
    /// The length of the bar.
    pub value: f64,
    pub cells: Vec<String>,
}

/// `header` names the labels and then each of the cells.
pub fn render(header: &[&str], rows: &[Row]) -> Html {
    let max_value = rows.iter().map(|row| row.value).fold(0.0, f64::max);
    html! {
        table.bars {
            thead { tr { @for (index, name) in header.iter().enumerate() { th colspan=[(index == 0).then_some(2)] { (name) } } } }
            tbody {
                @for row in rows {
                    tr {
                        th { (row.label) }
                        td.bar { i.(row.color.to_class()) style={ "width:" (format_css_percent(row.value, max_value)) } {} }
                        @for cell in &row.cells { td { (cell) } }
                    }
                }
            }
        }
    }
}

pub struct Cost {
    pub label: String,
    pub color: Color,
    pub dollars: f64,
}

/// Lists the largest of `costs`, the sum of the others, and then each of `overheads` that is not zero.
pub fn render_costs(
    [label_name, cost_name]: [&str; 2],
    costs: impl IntoIterator<Item = Cost>,
    overheads: &[(&str, f64)],
) -> Html {
    let mut costs = costs.into_iter().sorted_by(|a, b| b.dollars.total_cmp(&a.dollars)).collect_vec();
    if costs.len() > MAX_COST_ROWS {
        let others = costs.split_off(MAX_COST_ROWS - 1);
        let dollars = others.iter().map(|cost| cost.dollars).sum();
        costs.push(Cost { label: format_grouped_count(others.len() as u64, "other"), color: Color::Baseline, dollars });
    }
    let overheads = overheads.iter().filter(|(_, dollars)| *dollars > 0.0);
    costs.extend(overheads.map(|&(label, dollars)| Cost { label: label.into(), color: Color::Muted, dollars }));
    let total = costs.iter().map(|cost| cost.dollars).sum();
    let rows = costs.into_iter().map(|Cost { label, color, dollars }| Row {
        label,
        color,
        value: dollars,
        cells: vec![format_part_of_dollars(dollars, total), format_percent(dollars, total)],
    });
    render(&[label_name, cost_name, "Share"], &rows.collect_vec())
}
