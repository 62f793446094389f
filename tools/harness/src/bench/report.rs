//! Results, and their tables.

use std::{fs, path::Path};

use serde::{Deserialize, Serialize};

use super::{chart, meter::Sample};

const HEAD: &str = "| Contender | Runs | Wall s | Range s | Against first | Client CPU s | Server CPU s | Stolen s | Peak MiB | Stored MB |\n\
                    | --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: | ---: | ---: |\n";

/// What one case, or one half of it, found.
#[derive(Serialize, Deserialize)]
pub struct Finding {
    pub title: String,
    /// The first is the one that the others are compared with.
    pub rows: Vec<Row>,
    /// Results that are not the cost of a run.
    figures: Vec<(String, String)>,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub contender: String,
    samples: Vec<Sample>,
    /// Not measured in turns with the first row.
    is_earlier: bool,
}

impl Finding {
    pub fn new(title: impl Into<String>) -> Self {
        Self { title: title.into(), rows: Vec::new(), figures: Vec::new() }
    }

    pub fn add(&mut self, contender: &str, sample: Sample) {
        eprintln!("  {}: {contender}: {:.2} s", self.title, sample.seconds);
        match self.rows.iter_mut().find(|row| row.contender == contender) {
            Some(row) => row.samples.push(sample),
            None => {
                self.rows.push(Row { contender: contender.into(), samples: vec![sample], is_earlier: false })
            }
        }
    }

    pub fn figure(&mut self, name: &str, value: String) {
        eprintln!("  {}: {name}: {value}", self.title);
        self.figures.push((name.into(), value));
    }

    pub fn markdown(&self) -> String {
        let mut parts = vec![format!("### {}\n", self.title)];
        if let Some(first) = self.rows.first() {
            parts
                .push(HEAD.to_owned() + &self.rows.iter().map(|row| row.markdown(first)).collect::<String>());
        }
        if !self.figures.is_empty() {
            let lines: Vec<_> =
                self.figures.iter().map(|(name, value)| format!("| {name} | {value} |\n")).collect();
            parts.push(format!("| Figure | Value |\n| --- | ---: |\n{}", lines.concat()));
        }
        parts.join("\n")
    }
}

impl Row {
    pub fn seconds(&self) -> f64 {
        median(self.samples.iter().map(|sample| sample.seconds)).unwrap()
    }

    pub fn client_cpu_seconds(&self) -> f64 {
        median(self.samples.iter().map(|sample| sample.client_cpu_seconds)).unwrap()
    }

    fn markdown(&self, first: &Self) -> String {
        let cell = |part: fn(&Sample) -> Option<f64>, unit: f64, decimals: usize| {
            let middle = median(self.samples.iter().filter_map(part));
            middle.map(|value| format!("{:.decimals$}", value / unit)).unwrap_or_default()
        };
        let end = |pick| self.samples.iter().map(|sample| sample.seconds).reduce(pick).unwrap();
        let ends: [fn(f64, f64) -> f64; 2] = [f64::min, f64::max];
        let cells = [
            self.contender.replace('|', "\\|") + if self.is_earlier { " (earlier run)" } else { "" },
            self.samples.len().to_string(),
            format!("{:.2}", self.seconds()),
            ends.map(|pick| format!("{:.2}", end(pick))).join("–"),
            format!("{:.2}×", self.seconds() / first.seconds()),
            cell(|sample| Some(sample.client_cpu_seconds), 1.0, 2),
            cell(|sample| Some(sample.server_cpu_seconds), 1.0, 2),
            cell(|sample| Some(sample.stolen_seconds), 1.0, 2),
            cell(|sample| sample.peak_bytes, f64::from(1 << 20), 0),
            cell(|sample| sample.stored_bytes, 1e6, 1),
        ];
        format!("| {} |\n", cells.join(" | "))
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    Some(values.get(values.len() / 2)?.midpoint(values[(values.len() - 1) / 2]))
}

/// The latest finding of each title, kept from run to run.
#[derive(Default, Serialize, Deserialize)]
pub struct Results(Vec<Finding>);

impl Results {
    pub fn read(folder: &Path) -> Self {
        fs::read(folder.join("results.json"))
            .map(|json| serde_json::from_slice(&json).unwrap())
            .unwrap_or_default()
    }

    /// Contenders that were left out this time keep their rows.
    pub fn replace(&mut self, mut finding: Finding) -> &Finding {
        let place = self.0.iter().position(|old| old.title == finding.title).unwrap_or(self.0.len());
        if place < self.0.len() {
            for old in self.0.remove(place).rows {
                if finding.rows.iter().all(|row| row.contender != old.contender) {
                    finding.rows.push(Row { is_earlier: true, ..old });
                }
            }
        }
        self.0.insert(place, finding);
        &self.0[place]
    }

    pub fn write(&self, folder: &Path) {
        let tables: Vec<_> = self.0.iter().map(Finding::markdown).collect();
        fs::write(folder.join("results.json"), serde_json::to_vec_pretty(self).unwrap()).unwrap();
        fs::write(folder.join("results.md"), tables.join("\n")).unwrap();
        fs::write(folder.join("chart.svg"), chart::draw(&self.0)).unwrap();
    }
}
