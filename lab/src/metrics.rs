//! Reads Prometheus's text format.

pub struct Scrape(pub String);

impl Scrape {
    /// The sum of the series of `name` that have all these labels. There has to be one, so that a misspelt name or
    /// label cannot pass for zero.
    #[track_caller]
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.try_sum(name, labels).unwrap_or_else(|| panic!("there is no series {name} {labels:?}"))
    }

    /// For waiting on a series that appears with its first count.
    pub fn try_sum(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let has = |line: &str, (label, value): &(&str, &str)| {
            ['{', ','].iter().any(|before| line.contains(&format!("{before}{label}=\"{value}\"")))
        };
        let matching = self.series(name).filter(|line| labels.iter().all(|label| has(line, label)));
        matching
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .reduce(|sum, value| sum + value)
    }

    /// As `sum`, for labels whose values get a series only once they occur. The metric and the labels' names have to exist.
    #[track_caller]
    pub fn count(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let has_names = |line: &str| labels.iter().all(|(label, _)| line.contains(&format!("{label}=\"")));
        assert!(self.series(name).any(has_names), "there is no metric {name} with the labels of {labels:?}");
        self.try_sum(name, labels).unwrap_or(0.0)
    }

    pub fn series<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0
            .lines()
            .filter(move |line| line.strip_prefix(name).is_some_and(|rest| rest.starts_with(['{', ' '])))
    }
}
