//! A dump of a plain database goes in through the gate, and comes out the same.

use std::fs::File;
use std::process::Command;

use shardgate::internals::Mysqld;

use crate::succeed;
use crate::support::demo::Demo;
use crate::support::harness::{LEFT, RIGHT};

const MORE: [&str; 6] = [
    "insert into note (body) values ('it''s'), (null), ('😀\\n'), ('last')",
    "create table file (id int primary key, bytes blob, at timestamp null, f float, foreign key (id) references empty_one (id))",
    "insert into empty_one select id, qty from item",
    "insert into file values (1, 0x00ff275c, '2024-03-10 02:30:00', 1.5), (4, '', null, null)",
    "create trigger stamp before insert on sale for each row set new.n = greatest(new.n, 1)",
    "create view sold as select item_id, sum(n) n from sale group by item_id",
];

#[tokio::test]
async fn a_mysqldump_loads_through_the_gate_and_dumps_the_same() {
    let (sharded, plain, mysql) =
        (Demo::shards(2), Demo::shards(1), Mysqld::find().await.unwrap().client());
    let mut source = plain.root(LEFT);
    include_str!("../cases/fixture.sql").lines().chain(MORE).for_each(|sql| drop(source.ok(sql)));
    let direct = [format!("--socket={}", plain.socket(LEFT).display()), "-uroot".into()];
    let gate =
        ["-h127.0.0.1".into(), format!("-P{}", sharded.port), "-uapp".into(), "-papp".into()];
    let dump = |login: &[String], options: &[&str]| {
        let mut command = Command::new(mysql.with_file_name("mysqldump"));
        command.args([
            "--no-defaults",
            "--set-gtid-purged=OFF",
            "--no-tablespaces",
            "--hex-blob",
            "--skip-comments",
        ]);
        succeed(command.args(login).args(options).arg("commerce"))
    };
    // No account of the gate's may make an object in another's name.
    let as_app = |dump: String| dump.replace("`root`@`localhost`", "`sg_commerce_rw`@`%`");
    let file =
        sharded.file("dump.sql", &dump(&direct, &[]).replace("`root`@`localhost`", "CURRENT_USER"));
    for _over_itself in 0..2 {
        succeed(
            Command::new(&mysql)
                .arg("--no-defaults")
                .args(&gate)
                .arg("commerce")
                .stdin(File::open(&file).unwrap()),
        );
    }
    assert!(
        [LEFT, RIGHT]
            .iter()
            .all(|tablet| sharded.root(tablet).ok("select count(*) between 1 and 11 from item")
                == "1")
    );
    assert_eq!(sharded.app().ok("table sold"), source.ok("table sold"));
    // A table's counter is its first shard's.
    let lines = |dump: String| {
        // The dump of a snapshot carries the VSchema, which one MySQL lacks.
        let entry = regex_lite::Regex::new(r"\n/\*!999999 shardgate vschema .* \*/").unwrap();
        let dump = entry.replace_all(&dump, "").into_owned();
        let words = |line: &str| {
            line.split(' ')
                .filter(|word| !word.starts_with("AUTO_INCREMENT="))
                .collect::<Vec<_>>()
                .join(" ")
        };
        as_app(dump).lines().map(words).collect::<Vec<_>>()
    };
    for options in [&["--order-by-primary"][..], &["--order-by-primary", "--single-transaction"]] {
        let (again, original) = (lines(dump(&gate, options)), lines(dump(&direct, options)));
        again.iter().zip(&original).for_each(|(again, original)| assert_eq!(again, original));
        assert_eq!(again.len(), original.len());
    }
}
