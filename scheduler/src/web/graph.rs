//! A job's steps as a drawing: each stands one column to the right of the last that it comes after.

use askama::Template;
use tideload_common::definition::{Action, Job, JobFile};

const WIDTH: usize = 232;
const HEIGHT: usize = 76;
const COLUMN: usize = WIDTH + 56;
const ROW: usize = HEIGHT + 16;
const MOST_CHARACTERS: usize = 30;

struct Node {
    x: usize,
    y: usize,
    /// Its name, and two on what it does.
    lines: [String; 3],
}

#[derive(Template)]
#[template(path = "graph.html")]
pub struct Graph {
    nodes: Vec<Node>,
    /// A path, and whether it is taken after a failure.
    edges: Vec<(String, bool)>,
    width: usize,
    height: usize,
}

fn clipped(line: &str) -> String {
    match line.char_indices().nth(MOST_CHARACTERS) {
        Some((end, _)) => format!("{}…", &line[..end]),
        None => line.to_owned(),
    }
}

fn what(action: Option<Action>) -> [String; 2] {
    match action {
        Some(Action::Import { from, to }) => {
            let (tables, query) = (from.tables.join(", "), from.query.as_ref().map(|_| "a query"));
            let read = from.table.as_deref().or(from.files.as_deref()).or(query).unwrap_or(&tables);
            let source = if from.input { "input".to_owned() } else { format!("{} {read}", from.connection) };
            [source, format!("→ {} {}", to.connection, if to.sql.is_some() { "by SQL" } else { to.name() })]
        }
        Some(Action::Sql { connection, sql, .. }) => [format!("SQL in {connection}"), sql.trim().to_owned()],
        Some(Action::Sleep(time)) => [format!("sleeps {}", humantime::format_duration(time)), String::new()],
        None => Default::default(),
    }
}

impl Graph {
    pub fn of(file: &JobFile, job: &Job) -> Self {
        let mut links = Vec::new();
        for (to, step) in job.steps.values().enumerate() {
            let link =
                |name| Some((job.steps.get_index_of::<String>(name)?, to, step.after_failure.contains(name)));
            links.extend(step.predecessors().filter_map(link));
        }
        // There is no cycle, so this ends.
        let (mut columns, mut has_moved) = (vec![0; job.steps.len()], true);
        while std::mem::take(&mut has_moved) {
            for &(from, to, _) in &links {
                has_moved |= columns[to] <= columns[from];
                columns[to] = columns[to].max(columns[from] + 1);
            }
        }
        let mut filled = vec![0; columns.iter().max().map_or(1, |last| last + 1)];
        let node = |((name, step), &column): ((&String, _), &usize)| {
            let [source, target] = what(file.resolve(step).action());
            filled[column] += 1;
            Node { x: column * COLUMN, y: (filled[column] - 1) * ROW, lines: [name.clone(), source, target] }
        };
        let nodes: Vec<Node> = job.steps.iter().zip(&columns).map(node).collect();
        let edge = |&(from, to, after_failure): &(usize, usize, bool)| {
            let (x, y, end_x, end_y) =
                (nodes[from].x + WIDTH, nodes[from].y + HEIGHT / 2, nodes[to].x, nodes[to].y + HEIGHT / 2);
            let bend = end_x - (COLUMN - WIDTH) / 2;
            (
                format!(
                    "M{x} {y}H{}C{bend} {y} {bend} {end_y} {end_x} {end_y}m-6 -4l6 4l-6 4",
                    end_x + WIDTH - COLUMN
                ),
                after_failure,
            )
        };
        let rows = filled.iter().max().copied().unwrap_or(0).max(1);
        Self {
            edges: links.iter().map(edge).collect(),
            nodes,
            width: (filled.len() - 1) * COLUMN + WIDTH + 2,
            height: (rows - 1) * ROW + HEIGHT + 2,
        }
    }
}
