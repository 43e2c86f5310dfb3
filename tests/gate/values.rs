//! The copy, the binlog and a SELECT give the same values, and literals give them back.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use shardgate::internals::binlog::{
    Charset, Column, Definition, Error, Item, JsonRows, Row, Type, put_literal,
};

use crate::samples::{Sample, samples};
use crate::tap::{Tap, changes, show};

fn seeded(tap: &mut Tap) -> (StdRng, Vec<Sample>) {
    let seed = std::env::var("SHARDGATE_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = StdRng::seed_from_u64(seed);
    let version = tap.sql.ok("select 80000 /*!90000 + 10000 */").parse().unwrap();
    let samples = samples(&mut random, version);
    (random, samples)
}

fn literal(column: &Column, cell: Option<&[u8]>) -> Result<String, Error> {
    let mut sql = Vec::new();
    put_literal(column, cell, &mut sql).map(|()| String::from_utf8(sql).unwrap())
}

/// Writes the rows into another table of the same definition.
fn insert(tap: &mut Tap, into: &str, definition: &Definition, rows: &[Row]) {
    let tuple = |row: &Row| {
        let cells = definition.table.columns.iter().zip(row.cells()).zip(&definition.generated);
        let cells = cells.map(|((column, cell), generated)| match generated {
            true => "default".into(),
            false => literal(column, cell).unwrap(),
        });
        format!("({})", cells.collect::<Vec<_>>().join(","))
    };
    let names: Vec<&str> = definition.table.columns.iter().map(|column| &*column.name).collect();
    let tuples: Vec<String> = rows.iter().map(tuple).collect();
    tap.sql.ok(&format!("insert into {into} ({}) values {}", names.join(","), tuples.join(",")));
}

#[track_caller]
fn assert_same(what: &str, columns: &[Column], left: &[Row], right: &[Row]) {
    assert_eq!(left.len(), right.len(), "{what}");
    for (left, right) in left.iter().zip(right) {
        for (column, cells) in columns.iter().zip(left.cells().zip(right.cells())) {
            let [a, b] =
                [cells.0, cells.1].map(|cell| cell.map(|cell| cell.escape_ascii().to_string()));
            assert!(
                a == b,
                "{what}: {:.60} {:?}\n{a:?}\n{b:?}",
                column.column_type,
                column.charset
            );
        }
    }
}

/// An expression whose text is the column's value with no display format.
fn unformatted(column: &Column, declared: &str) -> String {
    match column.kind {
        Type::Float32 | Type::Float64 => format!("cast({} as double)", column.name),
        _ if declared.contains("zerofill") => format!("{} + 0", column.name),
        _ => column.name.clone(),
    }
}

#[test]
fn the_copy_the_binlog_and_a_select_agree_on_every_type() {
    let mut tap = Tap::start();
    let (mut random, mut samples) = seeded(&mut tap);
    // Mixed tables test the metadata that counts only some kinds of column.
    samples.sort_by_cached_key(|_| random.random::<u32>());
    for group in samples.chunks(12) {
        let declared = group.iter().enumerate().map(|(at, sample)| {
            format!(
                "c{at} {} null{}",
                sample.column_type,
                if at % 5 == 4 { " invisible" } else { "" }
            )
        });
        let (declared, names): (Vec<_>, Vec<_>) =
            declared.enumerate().map(|(at, text)| (text, format!("c{at}"))).unzip();
        tap.sql.ok(&format!(
            "create table t (id int primary key, {}, v int as (id + 1), s text as (hex(id)) stored)",
            declared.join(",")
        ));
        let count = group.iter().map(|sample| sample.values.len()).max().unwrap() + 1;
        let tuples = (0..count).map(|id| {
            let cells = group.iter().map(|sample| sample.values.get(id).map_or("null", |sql| sql));
            format!("({id},{})", cells.collect::<Vec<_>>().join(","))
        });
        let tuples = tuples.collect::<Vec<_>>().join(",");
        tap.sql.ok(&format!("insert into t (id,{}) values {tuples}", names.join(",")));

        let definition = tap.definition("t").unwrap();
        let (columns, copy) = (&definition.table.columns, tap.copy(&definition, 20));
        let items = tap.items().unwrap();
        for item in &items {
            if let Item::Rows { table, .. } = item {
                table.columns.iter().zip(columns).for_each(|(a, b)| assert_eq!(a, b));
                assert_eq!(*table, definition.table);
            }
        }
        let logged: Vec<Row> = changes(&items).filter_map(|change| change.after.clone()).collect();
        assert_same("binlog and copy", columns, &logged, &copy);

        let types = ["int"].into_iter().chain(group.iter().map(|sample| &*sample.column_type));
        let list = columns.iter().zip(types.chain(["int", "text"]));
        let list: Vec<String> = list.map(|(column, text)| unformatted(column, text)).collect();
        let selected = tap.select(&format!("select {} from t order by id", list.join(",")));
        for ((column, sent), text) in columns.iter().zip(&selected.columns).zip(&list) {
            if *text == column.name && column.kind != Type::Text {
                assert_eq!(
                    (column.length, column.decimals),
                    (sent.length, sent.decimals.into()),
                    "{column:?}"
                );
            }
        }
        for (copied, selected) in copy.iter().zip(&selected.rows) {
            let number = |text: &[u8]| str::from_utf8(text).unwrap().parse::<f64>().unwrap();
            let cells = columns.iter().zip(copied.cells()).zip(selected);
            let cells = cells.map(|((column, ours), theirs)| match (ours, theirs) {
                (Some(ours), Some(theirs)) if column.kind == Type::Float32 => {
                    let float: f32 = str::from_utf8(ours).unwrap().parse().unwrap();
                    assert_eq!(f64::from(float).to_bits(), number(theirs).to_bits());
                    Some(ours)
                }
                _ => theirs.as_deref(),
            });
            assert_same(
                "copy and select",
                columns,
                std::slice::from_ref(copied),
                &[cells.collect()],
            );
            let mut json = Vec::new();
            JsonRows::new(definition.table.clone()).put(copied, &mut json);
            serde_json::from_slice::<serde::de::IgnoredAny>(&json).unwrap();
        }

        tap.run("update t set id = id - 1000 order by id; update t set id = id + 1000 order by id");
        tap.run("delete from t order by id");
        let items = tap.items().unwrap();
        let changed: Vec<_> = changes(&items).cloned().collect();
        let [there, back, deleted] = [0, 1, 2].map(|step| changed[step * count..][..count].iter());
        let images: [Vec<Row>; 3] = [
            there.filter_map(|change| change.before.clone()).collect(),
            back.filter_map(|change| change.after.clone()).collect(),
            deleted.filter_map(|change| change.before.clone()).collect(),
        ];
        images.iter().for_each(|rows| assert_same("images and copy", columns, rows, &copy));

        insert(&mut tap, "t", &definition, &copy);
        assert_same("literals", columns, &tap.copy(&definition, 1000), &copy);
        tap.run("drop table t");
        tap.skip();
    }
}

#[test]
fn a_copy_resumes_after_a_key_of_any_type_in_either_direction() {
    let mut tap = Tap::start();
    let (mut random, samples) = seeded(&mut tap);
    let unindexable = ["json", "geom", "point", "polygon", "vector", "char(0)"];
    for sample in samples {
        let column_type = &sample.column_type;
        if unindexable.iter().any(|name| column_type.contains(name)) {
            continue;
        }
        let prefix =
            if column_type.contains("text") || column_type.contains("blob") { "(20)" } else { "" };
        let [first, second] = [(); 2].map(|()| *["asc", "desc"].choose(&mut random).unwrap());
        let key = format!("k{prefix} {first}, n {second}");
        tap.sql.ok(&format!("create table t (n int, k {column_type}, primary key ({key}))"));
        let values = sample.values.iter().take(16);
        let tuples: Vec<String> = values.map(|value| format!("(1,{value}),(2,{value})")).collect();
        tap.sql.ok(&format!("insert ignore into t values {}", tuples.join(",")));
        let definition = tap.definition("t").unwrap();
        let whole = tap.chunk(&definition, None, 1000).unwrap();
        assert_same(&key, &definition.table.columns, &tap.copy(&definition, 3), &whole);
        for row in &whole {
            let condition = definition.at_key(&definition.key.of(row)).unwrap();
            assert_eq!(
                tap.sql.query(format!("delete from t where {condition}")).affected,
                1,
                "{column_type:.60}: {condition:.200}"
            );
        }
        tap.run("drop table t");
    }
}

#[test]
fn a_table_is_copied_by_its_best_key_or_refused_by_name() {
    let mut tap = Tap::start();
    for (keys, index, primary_key) in [
        ("unique u (a), primary key (c(3), b)", "PRIMARY", vec![2, 1]),
        ("unique z (b, a), unique u (a)", "z", vec![1, 0]),
        ("unique n (n), unique f ((a + 1)), unique p (c(3))", "p", vec![]),
    ] {
        let columns = "a int not null, b int not null, c text not null, n int";
        tap.run(&format!("create table `T ``é` ({columns}, {keys})"));
        tap.run("insert into `T ``é` values (1, 2, 'x', 3), (2, 1, 'y', 4)");
        let definition = tap.definition("T `é").unwrap();
        assert_eq!((&*definition.key.index, &definition.table.primary_key), (index, &primary_key));
        let same =
            |item: &Item| matches!(item, Item::Rows { table, .. } if *table == definition.table);
        assert!(tap.items().unwrap().iter().any(same), "{keys}");
        assert_eq!(tap.copy(&definition, 1).len(), 2);
        tap.run("drop table `T ``é`");
    }
    tap.run("create table loose (a int unique)");
    assert_eq!(tap.definition("loose"), Err(Error::NoKey { table: "commerce.loose".into() }));
    assert_eq!(tap.definition("absent"), Err(Error::NoTable { table: "commerce.absent".into() }));

    tap.run("create table t (e enum('😀', 'b', 'a') primary key, n int)");
    tap.run("insert into t values (1, 1), (2, 2), (3, 3)");
    let definition = tap.definition("t").unwrap();
    assert_eq!(
        tap.copy(&definition, 1).iter().map(show).collect::<Vec<_>>(),
        ["😀,1", "b,2", "a,3"]
    );
    tap.run("alter table t modify n float");
    assert!(matches!(tap.chunk(&definition, None, 1), Err(Error::TableChanged { .. })));
}

#[test]
fn a_deep_chunk_reads_only_its_own_rows() {
    let mut tap = Tap::start();
    tap.run("create table t (e enum('z', 'a'), s varchar(9) collate latin1_german2_ci, n int, primary key (e, s, n desc))");
    tap.run("insert into t with recursive r (n) as (select 1 union all select n + 1 from r where n < 999) select n % 2 + 1, n % 7, n from r");
    let definition = tap.definition("t").unwrap();
    let last = definition.key.of(&tap.copy(&definition, 1000)[400]);
    tap.run("flush status");
    assert_eq!(tap.chunk(&definition, Some(&last), 10).unwrap().len(), 10);
    assert_eq!(tap.sql.ok("show status like 'Handler_read_next'"), "Handler_read_next,9");
}

#[test]
fn a_forged_value_never_becomes_sql() {
    let mut tap = Tap::start();
    tap.run("create table t (i int primary key, d decimal, f float, t time, b bit(9), j json, s text charset gbk)");
    let table = tap.definition("t").unwrap().table;
    for forged in ["1 or sleep(1)", "1' or '1'='1", "1e400], 2, [3", "1e400, 1e400", "infinity-"] {
        for column in &table.columns {
            match literal(column, Some(forged.as_bytes())) {
                Ok(sql) if column.kind == Type::Json => {
                    assert!(sql.starts_with("CAST(_utf8mb4"), "{sql}")
                }
                Ok(sql) => assert_eq!(tap.sql.ok(&format!("select {sql}")), forged),
                Err(error) => assert_eq!(error, Error::BadValue { column: column.name.clone() }),
            }
        }
    }
}

#[test]
fn every_character_of_every_charset_converts_as_mysql_converts_it() {
    let mut tap = Tap::start();
    tap.run("create table b (n int primary key)");
    tap.run("insert into b with recursive r (n) as (select 0 union all select n + 1 from r where n < 255) select n from r");
    let collations = "select id, character_set_name, maxlen, is_default \
        from information_schema.collations join information_schema.character_sets using (character_set_name)";
    for entry in tap.sql.ok(collations).split(' ') {
        let [id, name, max_bytes, default] = entry.split(',').collect::<Vec<_>>()[..] else {
            panic!()
        };
        let charset = Charset::of_collation(id.parse().unwrap()).unwrap();
        assert_eq!((charset.name(), &*charset.max_bytes().to_string()), (name, max_bytes));
        if default.is_empty() || charset.needs_no_conversion() {
            continue;
        }
        let pairs = "select char(x.n, y.n) c from b x, b y where x.n > 127";
        let codes = match name {
            "ucs2" | "utf16" | "utf16le" | "utf32" => {
                format!(
                    "select cast(convert(char(n * 4099 using utf32) using {name}) as binary) c from b"
                )
            }
            "ujis" | "eucjpms" => format!(
                "{pairs} union all select char(143, x.n, y.n) from b x, b y where x.n > 160"
            ),
            "gb18030" => format!(
                "{pairs} union all select char(w.n, x.n, y.n, z.n) from b w, b x, b y, b z where w.n in (129, 132, 144, 227) \
                 and x.n between 48 and 57 and y.n > 128 and z.n between 48 and 57"
            ),
            _ if max_bytes == "1" => "select char(n) c from b".into(),
            _ => format!("{pairs} union all select char(n) from b"),
        };
        let rows = tap.select(&format!(
            "select c, convert(convert(c using {name}) using utf8mb4) u from ({codes}) codes \
             having char_length(u) = 1 and hex(convert(c using {name})) = hex(c)"
        ));
        let (mut all, mut expected) = (Vec::new(), Vec::<u8>::new());
        for row in &rows.rows {
            let [Some(code), Some(text)] = &row[..] else { panic!() };
            assert_eq!(charset.to_utf8(code).as_bytes(), text, "{name} {code:x?}");
            all.extend(code);
            expected.extend(text);
        }
        assert!(rows.rows.len() >= 128 && charset.to_utf8(&all).as_bytes() == expected, "{name}");
    }
}

#[test]
fn rows_print_as_json_with_numbers_nesting_base64_and_utf8() {
    let mut tap = Tap::start();
    tap.run(r#"create table t (`i"` bigint unsigned primary key, f float, d decimal(4,2), y year, j json, b binary(3), bits bit(9), l text charset latin1, e enum('é') charset utf16, n int)"#);
    tap.run(r#"insert into t values (18446744073709551615, 0.1, 1.5, 0, '{"a":[null]}', 'a', 257, '€\n', 1, null)"#);
    let definition = tap.definition("t").unwrap();
    let (row, mut json) = (tap.copy(&definition, 9).remove(0), Vec::new());
    JsonRows::new(definition.table.clone()).put(&row, &mut json);
    assert_eq!(
        String::from_utf8(json).unwrap(),
        r#"{"i\"":18446744073709551615,"f":0.1,"d":"1.50","y":"0000","j":{"a": [null]},"b":"YQAA","bits":"AQE=","l":"€\n","e":"é","n":null}"#
    );
    assert_eq!(row.cell(7).unwrap(), b"\x80\n");
}
