//! Draws the live view. Whatever a client or another gateway wrote passes through `printable`.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Cell, Paragraph, Row, Table, TableState, Wrap};

use super::columns::{self, DEPRECATED_HEADS, HEADS};
use super::screen::Screen;
use crate::callers::Usage;
use crate::callers::report::CallerReport;
use crate::cli::table::{duration, short};
use crate::clock::unix_now;
use crate::text::printable;

pub fn draw(frame: &mut Frame<'_>, screen: &Screen) {
    let (header, width) = (header(screen), usize::from(frame.area().width.max(1)));
    let height =
        header.iter().map(|line| line.width().div_ceil(width).max(1)).sum::<usize>().min(MAX_HEADER_ROWS);
    let heights = [Constraint::Length(height as u16 + 1), Constraint::Fill(1), Constraint::Length(2)];
    let [top, middle, bottom] = Layout::vertical(heights).areas(frame.area());
    frame.render_widget(Paragraph::new(header).wrap(Wrap { trim: true }), top);
    if let Some(top) = &screen.top {
        let table = match screen.shows_deprecated {
            true => deprecated_table(&top.report),
            false => usage_table(screen, &top.report, middle),
        };
        let mut state = TableState::new().with_selected(screen.cursor());
        frame.render_stateful_widget(table.row_highlight_style(Style::new().reversed()), middle, &mut state);
    }
    frame.render_widget(Paragraph::new(vec![hint(screen), keys(screen)]), bottom);
}

fn header(screen: &Screen) -> Vec<Line<'static>> {
    let title = "evenkeel top".bold();
    let mut lines = vec![Line::from(vec![title.clone(), "  asking".into()])];
    if let Some(top) = &screen.top {
        let CallerReport { seconds, total, .. } = &top.report;
        let rate = |count: u64| short(count as f64 / seconds.max(1.0));
        let (wanted, covered) = (duration(screen.query.seconds), duration(*seconds as u64));
        let span =
            if (*seconds as u64) < screen.query.seconds { format!("{covered} of {wanted}") } else { wanted };
        let sums = format!(
            "  last {span}: {} requests/s, {} bytes/s, {} watches",
            rate(total.requests),
            rate(total.bytes),
            total.watches
        );
        lines = vec![Line::from(vec![title, sums.into()])];
        let is_guarding = top.guards.iter().any(|entry| entry.guard.limit.is_some());
        let is_partial = top.reach.iter().flat_map(|reach| &reach.gateways).any(|gateway| !gateway.answered);
        let style = if is_guarding || is_partial { Style::new().yellow() } else { Style::new().dim() };
        lines.extend(columns::notes(top).iter().map(|note| Line::styled(printable(note), style)));
    }
    lines.splice(1..1, screen.trouble.iter().map(|why| Line::from(printable(why)).red()));
    lines
}

/// A narrow terminal loses columns from the right, but never the name or the column that the rows are ranked by.
fn usage_table<'a>(screen: &Screen, report: &'a CallerReport, area: Rect) -> Table<'a> {
    let width = |index: usize| HEADS[index].0.len().max(6) as u16;
    let is_ranked_by = |index: usize| HEADS[index].1 == Some(screen.query.sort);
    let mut shown: Vec<_> = (0..HEADS.len()).collect();
    while shown.iter().map(|index| width(*index) + 1).sum::<u16>() + MIN_NAME_WIDTH > area.width
        && let Some(last) = shown.iter().rposition(|index| *index > 2 && !is_ranked_by(*index))
    {
        shown.remove(last);
    }
    let name_width = area.width.saturating_sub(shown.iter().map(|index| width(*index) + 1).sum::<u16>() + 1);
    let row = |name: &str, usage: &Usage| {
        let figures = columns::figures(usage, report);
        let cells = shown.iter().map(|index| Cell::from(Line::from(figures[*index].clone()).right_aligned()));
        Row::new(cells.chain([format!(" {}", fit(&printable(name), name_width.into())).into()]))
    };
    let mut rows: Vec<_> = report.callers.iter().map(|caller| row(&caller.user, &caller.usage)).collect();
    for (head, parts) in
        report.callers.first().filter(|_| !screen.shows_callers()).into_iter().flat_map(columns::details)
    {
        rows.push(Row::new([""]));
        rows.push(Row::new(shown.iter().map(|_| String::new()).chain([format!(" {head}")])).bold());
        rows.extend(parts.iter().map(|part| row(&part.name, &part.usage)));
    }
    let head = |index: &usize| {
        let style = if is_ranked_by(*index) { Style::new().underlined() } else { Style::new() };
        Cell::from(Line::from(Span::styled(HEADS[*index].0, style)).right_aligned())
    };
    let widths = shown.iter().map(|index| Constraint::Length(width(*index))).chain([Constraint::Fill(1)]);
    Table::new(rows, widths).header(Row::new(shown.iter().map(head).chain([" USER".into()])).bold())
}

fn deprecated_table(report: &CallerReport) -> Table<'_> {
    let rows = report.deprecated.iter().map(|used| {
        let [_, calls, api, user, agent, _] = columns::deprecated_cells(used).map(|cell| printable(&cell));
        let age = unix_now().saturating_sub(used.last_called).max(0).unsigned_abs();
        Row::new([
            format!("{} ago", duration(if age < 60 { age } else { age / 60 * 60 })),
            calls,
            api,
            user,
            agent,
        ])
    });
    let widths = [
        Constraint::Length(14),
        Constraint::Length(7),
        Constraint::Fill(3),
        Constraint::Fill(4),
        Constraint::Fill(2),
    ];
    Table::new(rows, widths).header(Row::new(DEPRECATED_HEADS.into_iter().take(widths.len())).bold())
}

/// Returns a line about the row under the cursor.
fn hint(screen: &Screen) -> Line<'static> {
    let Some(report) = screen.top.as_ref().map(|top| &top.report) else { return Line::default() };
    let text = match (report.deprecated.get(screen.cursor()), &screen.query.user) {
        (Some(used), _) if screen.shows_deprecated => used.warning.clone(),
        (None, _) if screen.shows_deprecated => {
            "Nobody has called a deprecated API since the gateway started.".into()
        }
        _ if report.callers.is_empty() => "No request has come in this time.".into(),
        (_, Some(user)) => {
            format!("evenkeel block --for 10m --user {}", shlex::try_quote(user).unwrap_or_default())
        }
        (_, None) => {
            report.callers.get(screen.cursor()).map(|caller| caller.user.clone()).unwrap_or_default()
        }
    };
    Line::from(printable(&text))
}

fn keys(screen: &Screen) -> Line<'static> {
    let deprecated = screen.top.as_ref().map_or(0, |top| top.report.deprecated.len());
    let keys = [
        if screen.shows_callers() { ("enter", "details".into()) } else { ("esc", "back".into()) },
        ("s", "sort".into()),
        ("t", "time".into()),
        ("n", if screen.query.fold_nodes { "unfold nodes" } else { "fold nodes" }.into()),
        ("d", format!("deprecated ({deprecated})")),
        ("q", "quit".into()),
    ];
    keys.into_iter().flat_map(|(key, action)| [key.bold().cyan(), format!(" {action}  ").into()]).collect()
}

/// Cuts a name in its middle, because service accounts differ at their ends.
fn fit(name: &str, width: usize) -> String {
    let excess = (name.chars().count() + 1).saturating_sub(width);
    if excess <= 1 {
        return name.into();
    }
    let start = width / 4;
    name.chars().take(start).chain(['…']).chain(name.chars().skip(start + excess)).collect()
}

const MIN_NAME_WIDTH: u16 = 34;
const MAX_HEADER_ROWS: usize = 8;
