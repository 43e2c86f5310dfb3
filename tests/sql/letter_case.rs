//! Servers with `lower_case_table_names`, where every spelling of a table's name means the same.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use shardgate::internals::Mysqld;

use crate::support::demo::{BINARY, Demo};
use crate::support::harness::{LEFT, RIGHT};
use crate::support::process::block_on;

#[test]
fn another_spelling_misplaces_no_row() {
    // The setting is fixed when a data folder is made, and the demo keeps one for each version.
    let (folder, mysqld) = (tempfile::tempdir().unwrap(), block_on(Mysqld::find()).unwrap());
    let script = format!(
        "#!/bin/sh\n[ \"$2\" = --version ] && exec echo 'mysqld Ver {}-folding'\nexec '{}' \"$@\" --lower-case-table-names=1\n",
        mysqld.version,
        mysqld.path.display()
    );
    let (path, mut command) = (folder.path().join("mysqld"), Command::new(BINARY));
    std::fs::write(&path, script).unwrap();
    std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o755)).unwrap();
    command.env("SHARDGATE_MYSQLD", &path);
    let demo = Demo::start_by(command, &["--replicas=0", "--empty"]);
    let mut app = demo.app();
    assert_eq!(app.ok("select @@lower_case_table_names"), "1");
    for sql in [
        "create table Item (id int primary key, v int)",
        "insert into ITEM values (1, 0), (4, 0)",
        "alter vschema add reference table color",
        "create table color (id int primary key, v int)",
        "insert into Color values (1, 0), (2, 0)",
        "update color c set C.v = 1",
        "delete C from color c where id = 2",
    ] {
        app.ok(sql);
    }
    assert_eq!([LEFT, RIGHT].map(|tablet| demo.root(tablet).ok("table color")), ["1,1", "1,1"]);
    app.ok("update item i set I.id = 6 where id = 1");
    assert_eq!(demo.root(RIGHT).ok("select id from item"), "4 6");
    app.ok("update item i set I.id = 1 where id = 6");
    app.fails(1235, "create trigger x before insert on ITEM for each row set new.id = 1");
    app.fails(1235, "with item as (select 9 id) select id from Item");
    app.ok("update item a join item b on A.id = 1 and B.id = 4 set A.v = B.id");
    app.ok("rename table ITEM to Thing");
    assert_eq!(app.ok("table thing"), "1,4 4,0");
    app.ok("create temporary table THING (id int)");
    app.ok("insert into thing values (4), (1)");
    assert_eq!(app.ok("table Thing"), "1 4");
}
