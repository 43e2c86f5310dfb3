//! A statement that needs only the shard of the whole tables runs there as it is, with its routines,
//! triggers and views, and with MySQL's own ids.

use super::Planner;
use crate::routing::constraints::{Constraints, NamedTable};
use crate::routing::model::Distribution;
use crate::routing::program::Program;
use crate::routing::range::KeyspaceId;
use crate::routing::schema::Schema;
use crate::routing::scope::Scope;
use crate::routing::site::Site;
use crate::sql::text::ObjectName;

impl Planner<'_> {
    /// Where it can run as it is, if it uses a whole table. `programs` is the site of those that it runs.
    pub(super) fn home(
        &self,
        schema: &Schema,
        scope: &Scope<'_>,
        programs: Site,
    ) -> Option<KeyspaceId> {
        let written = scope.written();
        // Temporary and system tables bind it to a shard too, but have their own plans when alone.
        let (mut whole, mut others) = (programs, Site::Anywhere);
        for (table, used) in scope.outline.tables.iter().enumerate() {
            let writes = written.contains(&table);
            let stored = scope.stored[table].as_ref();
            if writes && stored.is_some_and(|stored| stored.id_column().is_some()) {
                return None;
            }
            if let Some(view) = used.name.as_ref().and_then(|name| self.view(schema, name)) {
                // A write through a view of several tables may be to any of them.
                let view = Program { writes: view.writes || (writes && stored.is_none()), ..view };
                let keys = Constraints { model: self.model, schema };
                let mut tables = schema.tables_of(&view);
                if writes
                    && stored.is_none()
                    && tables
                        .any(|(name, table)| keys.may_need_gate_itself(NamedTable { name, table }))
                {
                    return None;
                }
                drop(tables);
                whole = whole.with(self.site_of(&schema.reach(view)).ok()?)?;
            }
            match (scope.home(table), stored) {
                (Some(Distribution::Pinned(id)), Some(_)) => {
                    whole = whole.with(Site::At(id.clone()))?
                }
                (Some(Distribution::Pinned(id)), None) => {
                    others = others.with(Site::At(id.clone()))?
                }
                (Some(Distribution::Reference), _) if !writes => {}
                (Some(_), _) => return None,
                (None, _) => {}
            }
        }
        let Site::At(id) = whole else { return None };
        others.with(Site::At(id.clone())).and(Some(id))
    }

    pub(super) fn home_of(&self, schema: &Schema, table: &ObjectName) -> Option<KeyspaceId> {
        let (name, _) = schema.named_table(&table.name).filter(|_| self.is_ours(table))?;
        self.model.vschema.home(name)
    }

    /// The home of a statement that has no outline, if all that it names are whole tables.
    pub(super) fn home_of_named(&self, schema: &Schema) -> Option<KeyspaceId> {
        let home = |object| self.home_of(schema, object);
        let first = home(self.named.first()?)?;
        self.named.iter().all(|object| home(object).as_ref() == Some(&first)).then_some(first)
    }

    /// The same for `LOAD DATA`.
    pub(super) fn home_of_load(&self, schema: &Schema, programs: &Site) -> Option<KeyspaceId> {
        let text = self.text;
        let (name, table) = schema.named_table(&self.named.first()?.name)?;
        let has_subquery = (0..text.len()).any(|at| {
            text.is(at, "SELECT") || (text.is(at, "TABLE") && !text.follows(at, &["INTO"]))
        });
        let needs_gate = has_subquery
            || self.model.id_column(name, table).is_some()
            || self.plan.crossing.any()
            || !programs.suits(self.model, name);
        self.home_of_named(schema).filter(|_| !needs_gate)
    }
}
