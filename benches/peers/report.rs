//! Formats the results as a table and as a plot.

use lab::load::quantile;

use crate::contenders::Contender;
use crate::work::{Sample, Work};

/// The results for one kind of work: each contender's turn in each round.
pub struct Row {
    pub work: Work,
    pub turns: Vec<(Contender, Vec<Sample>)>,
}

impl Row {
    fn better_peer(&self) -> Option<&[Sample]> {
        let peers = self.turns.iter().filter(|(contender, _)| contender.is_reference());
        peers.map(|(_, turns)| &turns[..]).min_by(|a, b| mean(a).total_cmp(&mean(b)))
    }

    fn gateway(&self) -> Option<&[Sample]> {
        Some(&self.turns.iter().find(|(contender, _)| *contender == Contender::Evenkeel)?.1)
    }

    fn relative(&self, turns: &[Sample]) -> Option<f64> {
        Some(mean(turns) / mean(self.better_peer()?))
    }

    pub fn falls_short(&self) -> bool {
        self.gateway()
            .and_then(|turns| self.relative(turns))
            .is_some_and(|ratio| ratio > self.work.describe().2)
    }

    pub fn line(&self) -> String {
        let (name, unit, target) = self.work.describe();
        let cell = |(_, turns): &(Contender, Vec<Sample>)| {
            format!("{:.*}", usize::from(mean(turns) < 100.0), mean(turns))
        };
        let cells: Vec<_> = self.turns.iter().map(cell).collect();
        let ratio = self.gateway().zip(self.better_peer()).map(|(own, peer)| {
            let rounds: Vec<_> =
                own.iter().zip(peer).map(|(own, peer)| mean(&[*own]) / mean(&[*peer])).collect();
            let [low, high] = [0.25, 0.75].map(|share| quantile(&rounds, share));
            format!("**{:.2}** ({low:.2}–{high:.2})", mean(own) / mean(peer))
        });
        format!("| {name}, {unit} | {} | {} | {target:.2} |", cells.join(" | "), ratio.unwrap_or_default())
    }
}

/// Divides all the cost by all the work. A median of turns would leave out what happens in only some of them.
fn mean(turns: &[Sample]) -> f64 {
    turns.iter().map(|turn| turn.cost).sum::<f64>() / turns.iter().map(|turn| turn.units).sum::<f64>()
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
        for (place, (contender, turns)) in row.turns.iter().enumerate() {
            let (ratio, colour) =
                (row.relative(turns).expect("a plot needs a peer"), COLOURS[*contender as usize]);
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
