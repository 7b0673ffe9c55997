//! The components of the HTML reports. A page is one file, with no script and no reference to another resource.

mod axis;
pub mod bar_table;
pub mod time_chart;

use maud::{DOCTYPE, Html, html};

use crate::terminal::escape_control_characters;

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

/// A colour of the style sheet, which has a value for each colour scheme.
#[derive(Clone, Copy, PartialEq)]
pub enum Color {
    /// An index into the categorical palette, which wraps around.
    Series(usize),
    /// What berth is compared with.
    Baseline,
    /// Idle capacity, and the sum of the smallest categories.
    Muted,
}

impl Color {
    pub const PALETTE_SIZE: usize = 8;

    pub fn to_class(self) -> String {
        match self {
            Self::Series(index) => format!("c{}", index % Self::PALETTE_SIZE),
            Self::Baseline => "baseline".into(),
            Self::Muted => "muted".into(),
        }
    }
}

/// `command` names the report. Control characters in `body`, which only users' text has, are escaped.
pub fn render_page(command: &str, body: Html) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(CONTENT_SECURITY_POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (command) }
                // Without an icon, a browser requests /favicon.ico.
                link rel="icon" href="data:,";
                style { (Html::from_already_escaped_const(include_str!("style.css"))) }
            }
            body {
                main { (Html::from_already_escaped(escape_control_characters(&body.into_string()))) }
                footer { (command) " · version " (env!("CARGO_PKG_VERSION")) }
            }
        }
    };
    page.into_string() + "\n"
}

/// A large number with its caption.
pub struct KeyFigure {
    pub label: &'static str,
    pub value: String,
    pub detail: String,
}

pub fn render_header(context: &str, headline: &str, summary: &str, figures: &[KeyFigure]) -> Html {
    html! {
        header {
            p.context { (context) }
            h1 { (headline) }
            p.summary { (summary) }
            dl.figures {
                @for figure in figures {
                    div { dt { (figure.label) } dd.value { (figure.value) } dd { (figure.detail) } }
                }
            }
        }
    }
}

pub fn render_section(title: &str, caption: &str, content: Html) -> Html {
    html! { section { h2 { (title) } p.caption { (caption) } (content) } }
}

/// Renders nothing if there are no `items`.
pub fn render_warning(title: &str, items: impl IntoIterator<Item = Html>) -> Html {
    let mut items = items.into_iter().peekable();
    html! {
        @if items.peek().is_some() {
            aside { h2 { (title) } ul { @for item in items { li { (item) } } } }
        }
    }
}

pub fn render_swatch(color: Color) -> Html {
    html! { i.swatch.(color.to_class()) {} }
}

/// The CSS percentage that `part` is of `total`, at most 100%.
pub fn format_css_percent(part: f64, total: f64) -> String {
    format!("{:.2}%", if total > 0.0 { (part / total).min(1.0) * 100.0 } else { 0.0 })
}
