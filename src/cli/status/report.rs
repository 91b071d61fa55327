//! What one look of `status` found, as data and as a table.

use jiff::Timestamp;
use serde::Serialize;

use crate::cli::diagnosis::{FindingReport, Overview, VolumeReport};
use crate::cli::person::Tone;
use crate::cli::table::aligned;
use crate::safety::{Span, escaped};

/// More would push the stuck volumes off the screen.
const MOST_REMARKS: usize = 10;

/// Fields may be added, but never renamed or removed.
#[derive(Serialize)]
pub struct Report {
    pub at: Timestamp,
    pub checked: usize,
    pub stuck: Vec<VolumeReport>,
    pub remarks: Vec<VolumeReport>,
    #[serde(flatten)]
    pub overview: Overview,
}

impl Report {
    /// What must change for a watch to report again. Ages and errors' texts change all the time.
    pub fn gist(&self) -> String {
        let findings = (self.stuck.iter().chain(&self.remarks)).flat_map(|volume| {
            volume.findings.iter().map(move |it| {
                let machine = it.instance.as_ref().map(|it| it.state);
                (
                    volume.name(),
                    &volume.pods,
                    it.problem,
                    it.stuck,
                    &it.node,
                    machine,
                    it.reason,
                )
            })
        });
        let overview = &self.overview;
        let rest = (
            overview.who_acts(),
            overview.node_lines(),
            overview.warnings.len(),
        );
        format!("{:?}", (Vec::from_iter(findings), rest))
    }

    pub fn lines(&self, is_wide: bool) -> Vec<String> {
        let mut lines = self.overview.who_acts();
        lines.push(String::new());
        match self.stuck.is_empty() {
            true => lines.push(self.overview.all_clear(
                &format!("No volume is stuck ({} checked)", self.checked),
                "Found no stuck volume",
            )),
            false => lines.extend(self.table(is_wide)),
        }
        let shown = if is_wide { usize::MAX } else { MOST_REMARKS };
        let remarks = self
            .remarks
            .iter()
            .filter_map(|it| Some((it, it.findings.first()?)));
        for (volume, finding) in remarks.take(shown) {
            let node = finding.node.as_ref().map(|it| format!(" on {it}"));
            let remark = format!(
                "Remark: {}{}: {}",
                volume.name(),
                node.unwrap_or_default(),
                finding.message
            );
            lines.extend([
                String::new(),
                Tone::Doubtful.paint(remark),
                format!("  next: {}", finding.next),
            ]);
        }
        let more = self.remarks.len().saturating_sub(shown);
        lines.extend((more > 0).then(|| format!("\n-o wide shows {more} more remarks.")));
        lines.extend(self.overview.node_lines());
        lines
    }

    /// The words go beneath each row, where they cannot push the columns off the screen.
    fn table(&self, is_wide: bool) -> Vec<String> {
        const HEADING: [&str; 10] = [
            "POD", "CLAIM", "NODE", "MACHINE", "FOR", "PROBLEM", "INSTANCE", "PV", "VOLUME",
            "DRIVER",
        ];
        let (columns, findings) = if is_wide {
            (HEADING.len(), usize::MAX)
        } else {
            (6, 1)
        };
        let stuck = self.stuck.iter().flat_map(|volume| {
            let stuck = volume.findings.iter().filter(|it| it.stuck);
            stuck.take(findings).map(move |it| (volume, it))
        });
        let rows = stuck
            .clone()
            .map(|(volume, finding)| self.cells(volume, finding, is_wide));
        let rows = [HEADING.map(str::to_owned)].into_iter().chain(rows);
        let mut table = aligned(&Vec::from_iter(rows.map(|it| it[..columns].to_vec()))).into_iter();
        let mut lines = Vec::from_iter(table.next().map(|it| Tone::Heading.paint(it)));
        for (row, (_, finding)) in table.zip(stuck) {
            let why = format!("  why:  {}", finding.message);
            let next = format!("  next: {}", finding.next);
            lines.extend([Tone::Bad.paint(row), why, next]);
        }
        lines
    }

    fn cells(&self, volume: &VolumeReport, finding: &FindingReport, is_wide: bool) -> [String; 10] {
        let pod = volume.pods.first().map(|first| match volume.pods.len() {
            count @ 2.. if !is_wide => format!("{first} +{}", count - 1),
            _ => volume.pods.join(","),
        });
        let age = |since| self.at.duration_since(since).try_into().unwrap_or_default();
        let machine = finding.instance.as_ref();
        let cells = [
            pod,
            Some(volume.name()),
            finding.node.as_ref().map(ToString::to_string),
            machine.map(|it| format!("{:?}", it.state)),
            finding.since.map(|it| Span::rounded(age(it)).to_string()),
            Some(finding.problem.to_owned()),
            machine.map(|it| it.id.to_string()),
            volume.persistent_volume.as_ref().map(ToString::to_string),
            volume.volume.as_ref().map(ToString::to_string),
            volume.driver.clone(),
        ];
        cells.map(|it| escaped(it.as_deref().unwrap_or("-")))
    }
}
