//! The examples at the end of each `--help`.

use clap::Command;

const EXAMPLES: &[&str] = &[
    "demo --shards 4 --dir /tmp/shop",
    "demo --port 3306 --server-ports 4000-4099",
    "demo kill zone1-100",
    "demo add-shards -40,40-80",
    "demo add-keyspace billing --shards 2",
    "adopt db1:3306 --user shardgate --password secret --databases shop",
    "serve --config /etc/shardgate/shardgate.toml --log-format json",
    "status --json",
    "top",
    "top --json",
    "doctor --fix",
    "plan shop --output vschema.json",
    "plan shop --vschema vschema.json --json",
    "vschema show commerce",
    "vschema apply commerce vschema.json",
    "keyspace create shop --shards -80,80- --durability semi_sync",
    "keyspace set-durability shop cross_cell",
    "keyspace set-new-tables shop whole",
    "keyspace set-cascades shop logged",
    "keys status shop",
    "keys enforce shop",
    "keys relax shop --tables review,rating",
    "shard add commerce/-40",
    "shard init commerce/-40 --primary zone1-300",
    "tablet add commerce/-40 zone1-300 db7:3306",
    "tablet change-type zone1-102 drained",
    "tablet rebuild zone1-102",
    "reparent planned commerce/-80 --to zone1-101",
    "reparent emergency commerce/-80 --ignore-replicas zone1-102",
    "recovery pause commerce/-80 --for 30m",
    "transactions list --json",
    "rule add shop report --like \"$SQL\" --timeout 2s --for 1h",
    "rule list shop",
    "rule remove shop report",
    "stream commerce --tables orders --checkpoint orders.position",
    "reshard create commerce split --source-shards -80 --target-shards -40,40-80 --wait",
    "reshard switch-traffic commerce split --dry-run",
    "reshard complete commerce split",
    "move-tables create billing move --source-keyspace shop --tables invoice,payment --wait",
    "move-tables switch-traffic billing move",
    "move-tables drop-routes shop",
    "rekey create commerce by_customer --vschema vschema.json --wait",
    "rekey switch-traffic commerce by_customer",
    "vdiff commerce split",
    "topology export",
    "topology restore topology.json",
    "completions bash",
];

/// Gives each command those examples that begin with its name.
pub fn add(program: Command) -> Command {
    fn below(command: Command, path: &str) -> Command {
        let path = format!("{path}{} ", command.get_name());
        let own = EXAMPLES.iter().filter(|example| format!("{example} ").starts_with(&path));
        let lines: String = own.map(|example| format!("\n  shardgate {example}")).collect();
        let command = command.mut_subcommands(|inner| below(inner, &path));
        if lines.is_empty() { command } else { command.after_help(format!("Examples:{lines}")) }
    }
    let start = "Examples:\n  shardgate demo\n  shardgate adopt db1:3306\n  shardgate help reshard";
    program.mut_subcommands(|command| below(command, "")).after_help(start)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    #[test]
    fn every_example_is_a_valid_command() {
        for example in super::EXAMPLES {
            let parsed = crate::cli::Cli::try_parse_from(format!("shardgate {example}").split(' '));
            assert!(parsed.is_ok(), "{example}");
        }
    }
}
