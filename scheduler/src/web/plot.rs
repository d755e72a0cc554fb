//! Stacked bars, in a box that is 100 units each way.

use askama::Template;

const FEWEST_SLOTS: usize = 24;

pub struct Column {
    pub title: String,
    pub link: String,
    /// From the bottom: a state, which gives the colour, and an amount.
    pub parts: Vec<(String, u64)>,
}

struct Bar {
    column: Column,
    x: f32,
    /// For each part, its top and its height.
    stack: Vec<(String, f32, f32)>,
}

#[derive(Template)]
#[template(path = "plot.html")]
pub struct Plot {
    title: &'static str,
    /// In words: the highest bar's amount, and the two ends of the other axis.
    top: String,
    ends: [String; 2],
    slot: f32,
    bars: Vec<Bar>,
}

impl Plot {
    pub fn new(
        title: &'static str,
        columns: Vec<Column>,
        ends: [String; 2],
        in_words: fn(u64) -> String,
    ) -> Self {
        let most =
            columns.iter().map(|column| column.parts.iter().map(|part| part.1).sum()).max().unwrap_or(0u64);
        let slots = columns.len().max(FEWEST_SLOTS);
        let (slot, first) = (100.0 / slots as f32, slots - columns.len());
        let bar = |(place, column): (usize, Column)| {
            let mut top = 100.0;
            let stacked = |(state, amount): &(String, u64)| {
                // One failure among thousands must show.
                let height = (*amount as f32 / most as f32 * 96.0).max(2.0);
                top -= height;
                (state.clone(), top, height)
            };
            Bar {
                stack: column.parts.iter().filter(|part| part.1 > 0).map(stacked).collect(),
                x: place as f32 * slot,
                column,
            }
        };
        let top = if most == 0 { String::new() } else { in_words(most) };
        Self { title, top, ends, slot, bars: (first..).zip(columns).map(bar).collect() }
    }
}
