//! Formats the results as a table and as a plot.

use lab::load::quantile;

use crate::contenders::Contender;
use crate::work::Work;

/// The results for one kind of work: each contender's cost in each round.
pub struct Row {
    pub work: Work,
    pub costs: Vec<(Contender, Vec<f64>)>,
}

impl Row {
    /// Divides each round's cost by the better L7 peer's cost in the same round, and returns the median ratio.
    fn relative(&self, costs: &[f64]) -> Option<f64> {
        let peers = self.costs.iter().filter(|(contender, _)| contender.is_reference());
        let (_, better) = peers.min_by(|(_, a), (_, b)| quantile(a, 0.5).total_cmp(&quantile(b, 0.5)))?;
        Some(quantile(&costs.iter().zip(better).map(|(cost, peer)| cost / peer).collect::<Vec<_>>(), 0.5))
    }

    fn ratio(&self) -> Option<f64> {
        self.relative(&self.costs.iter().find(|(contender, _)| *contender == Contender::Evenkeel)?.1)
    }

    pub fn falls_short(&self) -> bool {
        self.ratio().is_some_and(|ratio| ratio > self.work.describe().2)
    }

    pub fn line(&self) -> String {
        let (name, unit, target) = self.work.describe();
        let cell = |(_, costs): &(Contender, Vec<f64>)| {
            let [low, median, high] = [0.25, 0.5, 0.75].map(|share| quantile(costs, share));
            let digits = usize::from(median < 100.0);
            format!("{median:.digits$} ({low:.digits$}–{high:.digits$})")
        };
        let cells: Vec<_> = self.costs.iter().map(cell).collect();
        let ratio = self.ratio().map(|ratio| format!("**{ratio:.2}**")).unwrap_or_default();
        format!("| {name}, {unit} | {} | {ratio} | {target:.2} |", cells.join(" | "))
    }
}

/// Describes the CPU. Its feature flags decide the cost of AES, and which library the gateway uses for AES.
pub fn hardware() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    let field = |name| {
        info.lines()
            .find(|line| line.starts_with(name))
            .and_then(|line| line.split_once(": "))
            .unwrap_or_default()
            .1
    };
    let flags: Vec<_> =
        field("flags").split(' ').filter(|flag| ["aes", "vaes", "avx2", "avx512f"].contains(flag)).collect();
    format!("{}, with {}", field("model name"), flags.join(", "))
}

pub fn heading(contenders: &[Contender]) -> String {
    let names: Vec<_> = contenders.iter().map(|contender| contender.name()).collect();
    format!("| Cost of one | {} | Ratio | Target |\n|{}", names.join(" | "), "---|".repeat(names.len() + 3))
}

/// Draws an SVG bar chart, scaled so that the better L7 peer's cost is 1.
pub fn plot(rows: &[Row]) -> String {
    const COLOURS: [&str; 4] = ["#2a7ab9", "#e69f00", "#cc79a7", "#b8bec7"];
    const MAX_RATIO: f64 = 1.9;
    let (x, height) = (|ratio: f64| 230.0 + 250.0 * ratio.min(MAX_RATIO), 70 + 58 * rows.len());
    let mut svg = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="-20 0 780 {height}" font-family="sans-serif" font-size="13">"#
        ),
        r##"<rect x="-20" width="100%" height="100%" fill="#fff"/>"##.into(),
        format!(r##"<path d="M{} 36V{}" stroke="#888" stroke-dasharray="3"/>"##, x(1.0), height - 26),
        format!(
            r#"<text x="{}" y="{}" text-anchor="middle">the better of HAProxy and Envoy; long bars are cut</text>"#,
            x(1.0),
            height - 10
        ),
    ];
    for (index, row) in rows.iter().enumerate() {
        let top = 42 + 58 * index;
        svg.push(format!(
            r#"<text x="220" y="{}" text-anchor="end">{}</text>"#,
            top + 27,
            row.work.describe().0
        ));
        for (place, (contender, costs)) in row.costs.iter().enumerate() {
            let (ratio, colour) =
                (row.relative(costs).expect("a plot needs a peer"), COLOURS[*contender as usize]);
            let y = top + 12 * place;
            svg.push(format!(r#"<path d="M230 {y}H{:.0}v10H230Z" fill="{colour}"/>"#, x(ratio)));
            svg.push(format!(
                r#"<text x="{:.0}" y="{}" font-size="11">{ratio:.2}</text>"#,
                x(ratio) + 4.0,
                y + 9
            ));
            if index == 0 {
                let left = 230 + 110 * place;
                svg.push(format!(
                    r#"<path d="M{left} 12h11v11h-11Z" fill="{colour}"/><text x="{}" y="22">{}</text>"#,
                    left + 16,
                    contender.name()
                ));
            }
        }
    }
    svg.join("\n") + "\n</svg>\n"
}
