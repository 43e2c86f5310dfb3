//! `LOAD DATA LOCAL` over several shards gives what one plain MySQL gives.

use crate::support::client::{APP, Client};
use crate::support::demo::Demo;
use crate::support::twins::Twins;

#[test]
fn files_load() {
    let sharded = Demo::shards(2);
    let plain = Demo::shards(1);
    let mut twins = Twins::new(&sharded, &plain, APP);
    twins.renew_fixture();
    let many: String = (1000..21_000).map(|id| format!("{id}\t{}\n", id % 7)).collect();
    for (rest, file, table) in [
        ("into table empty_one", many.as_str(), "empty_one"),
        ("into table empty_one", "1000\t9\n500\t\\N\n501\tx\n502\n", "empty_one"),
        ("replace into table empty_one (v, id)", "9\t1000\n9\t1001\n9\t600\n", "empty_one"),
        (
            "into table account character set utf8mb4 fields terminated by ',' enclosed by '\"' ignore 1 lines (email, @c) set credit = @c * 2",
            "email,credit\n\"ÅSA,b@example.com\",1\nANN@example.com,2\nnew@example.com,3\n",
            "account",
        ),
        ("into table note (body)", "a\nb\nc\n", "note"),
    ] {
        let sql = format!("load data local infile 'rows' {rest}");
        let mut load = |client: &mut Client| vec![client.load(&sql, file.as_bytes())];
        assert!(twins.both(&sql, &mut load)[0].affected > 0, "{sql}");
        twins.agree(&format!("select * from {table}"));
    }
}
