//! A small catalog for the planner's tests and benchmarks.

use std::sync::Arc;

use super::model::{Catalog, Model};
use super::program::{Program, Source, SourceKind};
use super::schema::{Column, ColumnType, KeyPart, Schema, Table};
use super::vschema::VSchema;
use crate::sql::lexer::Dialect;

/// `shop`, with `item` and `sale` sharded by `id` and `item_id` and a reference table `color`;
/// and `plain`, which is unsharded.
pub fn catalog() -> Catalog {
    let table = |names: &[&str]| {
        let kind = ColumnType::integer("bigint", false).unwrap_or_default();
        let column = |name: &&str| Column {
            name: (*name).into(),
            kind: kind.clone(),
            declared: "bigint".into(),
            ..Column::default()
        };
        let key = names.iter().take(1).map(|name| KeyPart::whole(name));
        let unique_keys = [("PRIMARY".to_owned(), key.collect())].into();
        Table { columns: names.iter().map(column).collect(), unique_keys, ..Table::default() }
    };
    let program = |body| Program::read(Some(body), Dialect::default());
    let function = |name: &str, body| {
        let source = Source {
            name: name.into(),
            kind: SourceKind::Function,
            body: Some(String::from(body)),
            digest: 0,
            dialect: Dialect::default(),
            is_strict: true,
            parameters: Vec::new(),
        };
        (name.to_owned(), Program { sources: vec![source.into()], ..program(body) })
    };
    let schema = Schema {
        tables: [
            ("item", table(&["id", "qty"])),
            ("sale", table(&["sale_id", "item_id", "n"])),
            ("color", table(&["code", "shade"])),
        ]
        .map(|(name, table)| (name.to_owned(), Arc::new(table)))
        .into(),
        views: [("stock".to_owned(), program("select qty from item"))].into(),
        routines: [
            function("total", "return (select sum(n) from sale)"),
            function("twice", "return x * 2"),
        ]
        .into(),
        ..Schema::default()
    };
    let vschema = br#"{"sharded": true, "vindexes": {"h": {"type": "hash"}}, "tables": {
        "item": {"column_vindexes": [{"column": "id", "name": "h"}]},
        "sale": {"column_vindexes": [{"column": "item_id", "name": "h"}]},
        "color": {"type": "reference"}}}"#;
    let model = |name: &str, vschema: VSchema| {
        let (spread, schema) = (vschema.sharded, Some(Arc::new(schema.clone())));
        let model = Model { spread, ..Model::new(name.into(), Arc::new(vschema), schema) };
        (model.name.clone(), model)
    };
    [model("shop", VSchema::parse(vschema).unwrap_or_default()), model("plain", VSchema::default())]
        .into()
}
