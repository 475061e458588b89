//! Chooses the aggregates of [`Plan::gathered`].

use super::{Node, Plan, Stmt, Table};

impl Plan {
    /// Their tables rotate, so that no hit is lost while the rows are taken.
    pub(super) fn choose_gathered(&mut self) {
        if !self.names_containers {
            return;
        }
        let needs_whole_rows = self.needs_whole_rows();
        for index in 0..self.aggregates.len() {
            let aggregate = &self.aggregates[index];
            let Some(id) = aggregate.measure().and(aggregate.table()) else { continue };
            let Table { key_size, evicts, rotates, .. } = *self.table(id);
            let has_switch = self.tables.iter().filter(|it| it.rotates).count() < Table::SWITCHES;
            if key_size > 0 && !evicts && (rotates || has_switch) && !needs_whole_rows[id.index()] {
                self.tables[id.index()].rotates = true;
                self.gathered.push(index);
            }
        }
    }

    /// For each table, whether some handler does more with its rows than to fold values in.
    pub fn needs_whole_rows(&self) -> Vec<bool> {
        let mut needs = vec![false; self.tables.len()];
        for handler in &self.handlers {
            handler.walk(&mut |node| {
                if let Node::Stmt(stmt) = node
                    && let Some((table, _)) = stmt.row_access()
                {
                    needs[table.index()] |= !matches!(stmt, Stmt::Accumulate { .. });
                }
            });
        }
        needs
    }
}
