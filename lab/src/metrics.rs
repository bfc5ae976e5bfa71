//! Reads Prometheus's text format.

pub struct Scrape(pub String);

impl Scrape {
    /// The sum of the series of `name` that have all these labels.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let has = |line: &str, (label, value): &(&str, &str)| {
            ['{', ','].iter().any(|before| line.contains(&format!("{before}{label}=\"{value}\"")))
        };
        let matching = self.series(name).filter(|line| labels.iter().all(|label| has(line, label)));
        matching
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .fold(0.0, |sum, value| sum + value)
    }

    pub fn series<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0
            .lines()
            .filter(move |line| line.strip_prefix(name).is_some_and(|rest| rest.starts_with(['{', ' '])))
    }
}
