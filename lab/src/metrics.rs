//! Reads Prometheus's text format.

pub struct Scrape(pub String);

impl Scrape {
    /// Returns the sum of the series of `name` that have all these labels. Panics if there is none, so that a
    /// misspelt name or label is not mistaken for zero.
    #[track_caller]
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.try_sum(name, labels).unwrap_or_else(|| panic!("there is no series {name} {labels:?}"))
    }

    /// Works like `sum`, but returns `None` if no series matches. Use it to wait for a series to appear.
    pub fn try_sum(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let has = |line: &str, (label, value): &(&str, &str)| {
            ['{', ','].iter().any(|before| line.contains(&format!("{before}{label}=\"{value}\"")))
        };
        let matching = self.series(name).filter(|line| labels.iter().all(|label| has(line, label)));
        matching
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .reduce(|sum, value| sum + value)
    }

    /// Works like `sum`, but returns zero for label values that have not occurred yet and so have no series.
    /// The metric and the labels' names have to exist.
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
