//! The state of the live view, and what each key does to it.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::columns::HEADS;
use crate::admin::report::Top;
use crate::callers::report::CallerQuery;

pub struct Screen {
    pub query: CallerQuery,
    pub shows_deprecated: bool,
    /// It is `None` until the present query has been answered.
    pub top: Option<Top>,
    /// Why the last refresh has failed.
    pub trouble: Option<String>,
    /// The caller under the cursor. The cursor follows it when the order changes, and stays on top until it is moved.
    selected_user: Option<String>,
    /// The row under the cursor in a caller's details, or among the deprecated APIs.
    row: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Effect {
    Redraw,
    Refetch,
    Quit,
}

impl Screen {
    pub fn new(query: CallerQuery, shows_deprecated: bool) -> Self {
        let query = CallerQuery { limit: ROWS, detailed: usize::from(query.user.is_some()), ..query };
        Self { query, shows_deprecated, top: None, trouble: None, selected_user: None, row: 0 }
    }

    pub fn press(&mut self, key: KeyEvent) -> Effect {
        let before = self.query.clone();
        match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Effect::Quit,
            KeyCode::Char('q') => return Effect::Quit,
            KeyCode::Up | KeyCode::Char('k') => self.move_cursor(-1),
            KeyCode::Down | KeyCode::Char('j') => self.move_cursor(1),
            KeyCode::PageUp => self.move_cursor(-PAGE),
            KeyCode::PageDown => self.move_cursor(PAGE),
            KeyCode::Home | KeyCode::Char('g') => (self.selected_user, self.row) = (None, 0),
            KeyCode::Enter | KeyCode::Right if self.shows_callers() => {
                let caller = self.top.as_ref().and_then(|top| top.report.callers.get(self.cursor()));
                self.selected_user = caller.map(|caller| caller.user.clone());
                self.query.user.clone_from(&self.selected_user);
                self.row = 0;
            }
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace if self.shows_deprecated => {
                self.shows_deprecated = false
            }
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace => self.query.user = None,
            KeyCode::Char('d') => (self.shows_deprecated, self.row) = (!self.shows_deprecated, 0),
            KeyCode::Char('n') => self.query.fold_nodes = !self.query.fold_nodes,
            KeyCode::Char('s') => {
                let sorts = HEADS.iter().filter_map(|(_, sort)| *sort).cycle();
                self.query.sort = sorts.skip_while(|sort| *sort != before.sort).nth(1).unwrap_or(before.sort);
            }
            KeyCode::Char('t') => {
                self.query.seconds =
                    SPANS.into_iter().find(|span| *span > before.seconds).unwrap_or(SPANS[0]);
            }
            _ => {}
        }
        self.query.detailed = usize::from(self.query.user.is_some());
        if self.query.user != before.user {
            self.top = None;
        }
        if self.query == before { Effect::Redraw } else { Effect::Refetch }
    }

    pub fn shows_callers(&self) -> bool {
        !self.shows_deprecated && self.query.user.is_none()
    }

    /// Returns the index of the row under the cursor.
    pub fn cursor(&self) -> usize {
        match &self.top {
            Some(top) if self.shows_callers() => {
                let mut users = top.report.callers.iter().map(|caller| &caller.user);
                users.position(|user| Some(user) == self.selected_user.as_ref()).unwrap_or(0)
            }
            _ => self.row,
        }
    }

    fn move_cursor(&mut self, steps: isize) {
        let Some(Top { report, .. }) = &self.top else { return };
        let rows = match report.callers.first() {
            _ if self.shows_deprecated => report.deprecated.len(),
            _ if self.shows_callers() => report.callers.len(),
            caller => caller.map_or(0, super::columns::detail_row_count),
        };
        let row = self.cursor().saturating_add_signed(steps).min(rows.saturating_sub(1));
        match self.shows_callers() {
            true => self.selected_user = report.callers.get(row).map(|caller| caller.user.clone()),
            false => self.row = row,
        }
    }
}

/// Each refresh passes four times this many rows from every other gateway through the API.
const ROWS: usize = 50;
const PAGE: isize = 10;
const SPANS: [u64; 5] = [10, 60, 600, 3600, 6 * 3600];
