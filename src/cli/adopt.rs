//! `shardgate adopt`: writes the config for a MySQL that runs already. It changes no server.

use std::fmt::Write as _;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use mysql_async::Row;

use super::doctor::describe;
use crate::backend::access::{BackendSettings, Credentials, Permission, Secret};
use crate::backend::admin::{Admin, cell, check_version};
use crate::backend::semi_sync::SemiSync;
use crate::config::Config;
use crate::config::writing::{Ports, random_secret};
use crate::control::doctor::privileges::examine_definers;
use crate::control::doctor::servers::{Role, examine};
use crate::health::probe::{Mode, observe};
use crate::net::tls::{ClientTls, Verify};
use crate::topology::names::{Address, check_keyspace_name};
use crate::topology::table_work::is_reserved;
use crate::workflow::other_databases::{DATABASES, other_databases};

const DEADLINE: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Arguments {
    /// The primary
    #[arg(value_name = "HOST:PORT")]
    address: Address,
    /// The gate's account on it and its replicas
    #[arg(long, default_value = "shardgate")]
    user: String,
    /// Its password; the variable keeps it out of the list of processes
    #[arg(long, env = "MYSQL_PWD", hide_env_values = true)]
    password: String,
    /// Only these databases [default: all]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    databases: Vec<String>,
    /// The replicas [default: those that the primary lists]
    #[arg(long, value_name = "HOST:PORT,…", value_delimiter = ',')]
    replicas: Vec<Address>,
    /// Leave replication and failover to whoever manages the servers, as a cloud service does
    #[arg(long)]
    watch_only: bool,
    /// Use TLS to MySQL, and trust the certificates in this PEM file
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// What the servers' certificates must prove
    #[arg(long, value_enum, default_value_t, requires = "tls_ca")]
    tls_verify: Verify,
    #[command(flatten)]
    ports: Ports,
    /// It must not exist yet
    #[arg(long, value_name = "FILE", default_value = "shardgate.toml")]
    output: PathBuf,
}

/// A replica gives its host only if it has `report_host`, so the hosts that read the binlog are tried too.
async fn find_replicas(
    primary: &mut Admin,
    backend: &BackendSettings,
    notes: &mut String,
) -> Result<Vec<Address>> {
    let readers = "SELECT DISTINCT SUBSTRING_INDEX(host, ':', 1) FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'";
    let (hosts, mut found): (Vec<String>, _) = (primary.rows(readers).await?, Vec::new());
    'replicas: for row in primary.rows::<Row>("SHOW REPLICAS").await? {
        let [host, port, uuid] = ["Host", "Port", "Replica_UUID"]
            .map(|name| cell::<String>(&row, name).unwrap_or_default());
        for address in std::iter::once(&host)
            .chain(&hosts)
            .filter_map(|host| format!("{host}:{port}").parse::<Address>().ok())
        {
            let ask = async {
                Admin::connect(backend, &address, DEADLINE)
                    .await?
                    .row::<String>("SELECT @@server_uuid")
                    .await
            };
            if ask.await.is_ok_and(|own| own == uuid) {
                found.push(address);
                continue 'replicas;
            }
        }
        writeln!(
            notes,
            "warning: the replica with server_uuid {uuid} cannot be reached, and is left out; name it with --replicas"
        )?;
    }
    found.sort_by_key(ToString::to_string);
    Ok(found)
}

fn text(value: impl ToString) -> toml::Value {
    value.to_string().into()
}

pub async fn run(arguments: Arguments) -> Result<String> {
    let Arguments {
        address,
        user,
        password,
        mut databases,
        mut replicas,
        watch_only,
        tls_ca,
        tls_verify,
        ports,
        output,
    } = arguments;
    let gate_ports = ports.all()?;
    let (admin, tls_ca) = (
        Credentials { user, password: Secret(password) },
        tls_ca.map(std::path::absolute).transpose()?,
    );
    let backend = BackendSettings {
        admin: admin.clone(),
        replication: admin.clone(),
        keyspace_secret: Secret::default(),
        tls: tls_ca.clone().map(|ca| ClientTls::new(ca, None, tls_verify)).transpose()?,
        connect_timeout: DEADLINE,
        pool_size: 1,
        pool_timeout: DEADLINE,
    };
    let (mut primary, mut notes) = (
        Admin::connect(&backend, &address, DEADLINE).await.with_context(|| {
            match tls_ca.is_some() && tls_verify == Verify::Identity {
                true => {
                    format!("{address} (if its certificate names no host, add `--tls-verify ca`)")
                }
                false => address.to_string(),
            }
        })?,
        String::new(),
    );
    let version: String = primary.row("SELECT @@version").await?;
    check_version(&version).with_context(|| address.to_string())?;
    let seen =
        observe(&mut primary).await.context("the account needs the GRANTs in docs/servers.md")?;
    if let Some(threads) = seen.replication.filter(|threads| threads.is_running()) {
        bail!("{address} is a replica; adopt its source, {}", threads.source);
    }
    let present: Vec<String> = primary.rows("SHOW DATABASES").await?;
    if databases.is_empty() {
        for name in present.iter().filter(|name| !is_reserved(name)) {
            match check_keyspace_name(name) {
                Ok(()) => databases.push(name.clone()),
                Err(why) => writeln!(notes, "warning: left out: {why}")?,
            }
        }
    }
    for name in &databases {
        ensure!(
            present.contains(name),
            "{address} has no database `{name}` that the account may see"
        );
        check_keyspace_name(name).map_err(anyhow::Error::msg)?;
    }
    let (owner, sharers) = databases
        .split_first()
        .with_context(|| format!("{address} has no database that the account may see"))?;
    if replicas.is_empty() {
        replicas = find_replicas(&mut primary, &backend, &mut notes).await?;
    }
    let semi_sync = !(watch_only || replicas.is_empty())
        && SemiSync::read(&mut primary).await?.is_source_enabled();
    let role = Role {
        managed: !watch_only,
        semi_sync,
        keyspaces: &Vec::from_iter(databases.iter().map(String::as_str)),
    };
    let mut tablets = String::new();
    for (uid, address) in (100..).zip(std::iter::once(&address).chain(&replicas)) {
        let is_local = address.host == "localhost" || address.host == "127.0.0.1";
        ensure!(
            !(is_local && gate_ports.contains(&address.port)),
            "the gate cannot listen on the port of {address}"
        );
        let mut server = Admin::connect(&backend, address, DEADLINE)
            .await
            .with_context(|| address.to_string())?;
        let channels = server.rows::<Row>("SHOW REPLICA STATUS").await?.len();
        ensure!(
            watch_only || channels <= 1,
            "{address} has several replication channels, and a tablet follows one primary; name the other replicas with --replicas"
        );
        notes
            .extend(examine(&mut server, &address.to_string(), role).await?.0.iter().map(describe));
        let kind = if uid == 100 { "primary" } else { "replica" };
        writeln!(
            tablets,
            "    {{ alias = \"zone1-{uid}\", address = {}, type = \"{kind}\" }},",
            text(address)
        )?;
    }
    for name in &databases {
        let account = backend.keyspace_account(name, Permission::ReadWrite);
        notes.extend(
            examine_definers(&mut primary, name, &account.user).await?.iter().map(describe),
        );
    }
    if let Some(others) =
        other_databases(primary.rows(DATABASES).await?, role.keyspaces).filter(|_| !watch_only)
    {
        writeln!(
            notes,
            "warning: {address} has other databases: {others}. They fail over with it, and become read-only when a reshard moves `{owner}` away"
        )?;
    }
    if seen.mode != Mode::Writable && !watch_only {
        writeln!(notes, "warning: {address} is read-only now; the gate will open it")?;
    }

    let (app_password, tls) = (
        random_secret(),
        tls_ca.map_or(String::new(), |ca| {
            let verify = if tls_verify == Verify::Ca { "tls.verify = \"ca\"\n" } else { "" };
            format!("tls.ca = {}\n{verify}", text(ca.display()))
        }),
    );
    let care = if watch_only {
        "watch_only = true"
    } else if semi_sync {
        "durability = \"semi_sync\""
    } else {
        "durability = \"none\""
    };
    let mut config = format!(
        "[admin]\ntoken = \"{}\"\n\n[backend]\nuser = {}\npassword = {}\nkeyspace_secret = \"{}\"\n{tls}\n\
         [recovery]\nrebuild_former_primary = true\n\n\
         [[accounts]]\nuser = \"app\"\npassword = \"{app_password}\"\nkeyspaces = {{ \"*\" = \"read_write\" }}\n\n\
         [[keyspaces]]\nname = \"{owner}\"\n{care}\n\n[[keyspaces.shards]]\nname = \"0\"\ntablets = [\n{tablets}]\n",
        random_secret(),
        text(&admin.user),
        text(&admin.password.0),
        random_secret(),
    );
    for name in sharers {
        write!(config, "\n[[keyspaces]]\nname = \"{name}\"\ntablets_of = \"{owner}\"\n")?;
    }
    let config = ports.write_into(&config)?;
    let file = std::fs::File::options().write(true).create_new(true).mode(0o600).open(&output);
    file.and_then(|mut file| file.write_all(config.as_bytes()))
        .with_context(|| format!("cannot create {}; see --output", output.display()))?;
    if let Err(error) = Config::read(&output)?.settings() {
        writeln!(notes, "problem: {error:#}")?;
    }
    drop(write!(std::io::stderr(), "{notes}"));
    let effect = if watch_only {
        ""
    } else {
        "\nThe gate will make the replicas super_read_only and manage their replication."
    };
    Ok(format!(
        "wrote {}: keyspaces {}; replicas: {}; {}\nClients log in as `app`, with the password in that file.{effect}\n\
         Next: `shardgate serve`, then `shardgate doctor`.",
        output.display(),
        databases.join(", "),
        replicas.len(),
        care.replace('"', "")
    ))
}
