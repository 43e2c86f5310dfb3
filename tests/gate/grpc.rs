//! The gRPC API, held to the rules that Debezium's Vitess connector depends on.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use prost::Message;
use shardgate::internals::vitess::binlogdata::{
    Filter, Rule, ShardGtid, VEvent, VEventType as Kind, VGtid,
};
use shardgate::internals::vitess::query::{BoundQuery, Field, Row, Type};
use shardgate::internals::vitess::vtgate::{
    ExecuteRequest, Session, VStreamFlags, VStreamRequest, VStreamResponse,
};
use shardgate::internals::vitess::vtgateservice::vitess_client::VitessClient;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tonic::{Code, Request, Status, Streaming};

use crate::support::demo::Demo;
use crate::support::harness::{LEFT, RIGHT};
use crate::support::process::StopOnDrop;

fn signed<T>(message: T, user: &str) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("username", user.parse().unwrap());
    request.metadata_mut().insert("password", "app".parse().unwrap());
    request
}

async fn connect(demo: &Demo) -> VitessClient<Channel> {
    let endpoint = Endpoint::from_shared(format!("http://127.0.0.1:{}", demo.grpc_port)).unwrap();
    VitessClient::new(endpoint.connect().await.unwrap())
}

fn request(gtid: &str, rules: &[(&str, &str)], flags: VStreamFlags) -> VStreamRequest {
    let shard_gtids =
        vec![ShardGtid { keyspace: "commerce".into(), gtid: gtid.into(), ..Default::default() }];
    let rules = rules
        .iter()
        .map(|(name, filter)| Rule { r#match: (*name).into(), filter: (*filter).into() })
        .collect();
    VStreamRequest {
        tablet_type: 1,
        vgtid: Some(VGtid { shard_gtids }),
        filter: Some(Filter { rules }),
        flags: Some(flags),
        ..Default::default()
    }
}

fn text(row: &Row) -> String {
    let mut values = row.values.as_slice();
    let cell = |length: &i64| {
        usize::try_from(*length).map_or("NULL".into(), |length| {
            format!("{:.20}", String::from_utf8_lossy(values.split_off(..length).unwrap()))
        })
    };
    row.lengths.iter().map(cell).collect::<Vec<String>>().join(",")
}

/// Reads as Debezium does, and fails where it would.
pub struct Debezium {
    responses: Streaming<VStreamResponse>,
    inside: bool,
    has_vgtid: bool,
    pub offset: VGtid,
    fields: HashMap<(String, String), Vec<Field>>,
    /// Each change as `table before>after`.
    pub changes: Vec<String>,
}

impl Debezium {
    pub async fn open(demo: &Demo, request: VStreamRequest) -> Result<Self, Status> {
        let responses = connect(demo).await.v_stream(signed(request, "app")).await?.into_inner();
        Ok(Self {
            responses,
            inside: false,
            has_vgtid: false,
            offset: VGtid::default(),
            fields: HashMap::new(),
            changes: Vec::new(),
        })
    }

    /// Empty when the stream has ended well.
    pub async fn response(&mut self) -> Result<Vec<VEvent>, Status> {
        let next =
            tokio::time::timeout(std::time::Duration::from_secs(90), self.responses.message());
        let response = next.await.expect("the stream is silent")?.unwrap_or_default();
        assert!(response.encoded_len() <= 4_194_304);
        let mut committed = false;
        for event in &response.events {
            let in_place = match event.r#type() {
                Kind::Begin => !(committed || std::mem::replace(&mut self.inside, true)),
                Kind::Commit => {
                    committed = true;
                    std::mem::take(&mut self.inside)
                        && std::mem::take(&mut self.has_vgtid)
                        && event.timestamp > 0
                }
                Kind::Ddl | Kind::Other => !self.inside && std::mem::take(&mut self.has_vgtid),
                Kind::Heartbeat | Kind::CopyCompleted => !self.inside,
                Kind::Vgtid => {
                    (self.has_vgtid, self.offset) = (true, event.vgtid.clone().unwrap());
                    true
                }
                Kind::Field => {
                    let table = event.field_event.clone().unwrap();
                    assert!(table.enum_set_string_values && table.shard == event.shard);
                    self.fields.insert((table.shard, table.table_name), table.fields);
                    self.inside
                }
                Kind::Row => {
                    let rows = event.row_event.as_ref().unwrap();
                    let fields = &self.fields[&(rows.shard.clone(), rows.table_name.clone())];
                    for change in &rows.row_changes {
                        assert!(
                            change
                                .before
                                .iter()
                                .chain(&change.after)
                                .all(|row| row.lengths.len() == fields.len())
                        );
                        let [before, after] = [&change.before, &change.after]
                            .map(|row| row.as_ref().map(text).unwrap_or_default());
                        self.changes.push(format!("{} {before}>{after}", rows.table_name));
                    }
                    self.inside
                }
                other => other == Kind::Journal,
            };
            let is_global = matches!(event.r#type(), Kind::Heartbeat | Kind::CopyCompleted);
            assert!(
                in_place && (is_global || !(event.keyspace.is_empty() || event.shard.is_empty())),
                "{:?} is out of place",
                event.r#type()
            );
        }
        Ok(response.events)
    }

    pub async fn until(&mut self, mut test: impl FnMut(&VEvent) -> bool) -> VEvent {
        loop {
            let events = self.response().await.unwrap();
            assert!(!events.is_empty(), "the stream has ended");
            if let Some(event) = events.into_iter().find(&mut test) {
                return event;
            }
        }
    }

    async fn copy(&mut self) -> String {
        self.until(|event| event.r#type() == Kind::CopyCompleted && event.keyspace.is_empty())
            .await;
        self.changes.sort();
        std::mem::take(&mut self.changes).join("; ")
    }

    async fn transaction(&mut self) -> String {
        self.until(|event| event.r#type() == Kind::Commit).await;
        std::mem::take(&mut self.changes).join("; ")
    }
}

#[tokio::test]
async fn debeziums_queries_copy_changes_and_restart_all_work() {
    let demo = Demo::shards(2);
    let mut app = demo.app();
    app.ok("create table empty_one (id int primary key)");
    app.ok("create table t (id int, k varbinary(4), e enum('a','b') not null, d datetime(3), b bit(9), big mediumtext, primary key (id, k))");
    let rows: Vec<String> =
        (0..250).map(|k| format!("(1, x'ff{k:02x}', 'b', repeat('x', 30000))")).collect();
    app.ok(&format!("insert into t (id, k, e, big) values {}", rows.join(",")));

    let mut client = connect(&demo).await;
    for (target, sql, expected) in [
        ("", "SHOW DATABASES;", "commerce information_schema mysql performance_schema sys"),
        ("", r"SHOW VITESS_SHARDS LIKE 'commerce/%'", "commerce/-80 commerce/80-"),
        ("", "SHOW TABLES FROM `commerce` ", "empty_one t"),
        ("commerce:-80@MASTER", "SHOW TABLES", "empty_one t"),
        ("", "SHOW VITESS_TABLETS", "zone1,commerce,-80,PRIMARY,SERVING,"),
        ("commerce", "SELECT nothing", "(errno 1054)"),
    ] {
        let query = BoundQuery {
            sql: format!("/*vt+ WORKLOAD_NAME=debezium */ {sql}"),
            ..Default::default()
        };
        let session = (!target.is_empty()).then(|| Session {
            autocommit: true,
            target_string: target.into(),
            ..Default::default()
        });
        let response = client
            .execute(signed(
                ExecuteRequest { query: Some(query), session, ..Default::default() },
                "app",
            ))
            .await
            .unwrap()
            .into_inner();
        let rows = response
            .result
            .map(|result| result.rows.iter().map(text).collect::<Vec<_>>().join(" "));
        let answer = rows.unwrap_or_else(|| response.error.unwrap().message);
        assert!(answer.contains(expected), "{sql}: {answer}");
    }

    let flags = VStreamFlags {
        heartbeat_interval: 1,
        exclude_keyspace_from_table_name: true,
        ..Default::default()
    };
    let mut first = request("", &[("t", "select * from `t`"), ("empty_one", "")], flags);
    let mut stream = Debezium::open(&demo, first.clone()).await.unwrap();
    let last_key = |offset: &VGtid| {
        offset
            .shard_gtids
            .iter()
            .flat_map(|shard| &shard.table_p_ks)
            .find_map(|table| table.lastpk.clone())
    };
    while last_key(&stream.offset).is_none() {
        stream.response().await.unwrap();
    }
    assert!(String::from_utf8(last_key(&stream.offset).unwrap().rows[0].values.clone()).is_ok());
    let described: BTreeMap<String, Field> = stream.fields[&("-80".into(), "t".into())]
        .iter()
        .map(|field| (field.name.clone(), field.clone()))
        .collect();
    assert_eq!(
        (described["id"].r#type(), described["id"].flags & 3, described["e"].flags & 3),
        (Type::Int32, 3, 1)
    );
    assert_eq!(
        [&described["e"].column_type, &described["k"].column_type],
        ["enum('a','b')", "varbinary(4)"]
    );
    assert_eq!((described["d"].decimals, described["b"].column_length), (3, 9));

    first.vgtid = Some(stream.offset.clone());
    let before = stream.changes.len();
    let mut stream = Debezium::open(&demo, first).await.unwrap();
    assert_eq!(before + stream.copy().await.split("; ").count(), 250);
    assert!(
        stream
            .offset
            .shard_gtids
            .iter()
            .all(|shard| shard.gtid.starts_with("MySQL56/") && shard.table_p_ks.is_empty())
    );
    stream.until(|event| event.r#type() == Kind::Heartbeat).await;
    app.ok("update t set e = 'a'");
    assert_eq!(stream.transaction().await.matches(",a,").count(), 250);
    app.ok("alter table t drop column big");
    for _ in 0..2 {
        assert_eq!(
            stream.until(|event| event.r#type() == Kind::Ddl).await.statement,
            "alter table t drop column big"
        );
    }
    app.ok("insert into t (id, k, e) values (4, 'k', 'a')");
    assert_eq!(stream.transaction().await, "t >4,k,a,NULL,NULL");
}

#[tokio::test]
async fn filters_choose_tables_columns_and_rows_and_skew_is_bounded() {
    let demo = Demo::with_table();
    let mut app = demo.app();
    app.ok("create table names (name varchar(20) primary key, at date)");
    app.ok("insert into names values ('Ann', '2020-01-01'), ('Émile', '2021-01-01'), ('zoë', '2022-01-01'), ('Bo', null)");
    let copy = async |rules: &[(&str, &str)]| {
        Debezium::open(&demo, request("", rules, VStreamFlags::default()))
            .await
            .unwrap()
            .copy()
            .await
    };
    assert_eq!(copy(&[("/^t$", "80-")]).await, "commerce.t >4,0; commerce.t >6,0");
    assert_eq!(
        copy(&[("t", "select id from t where in_keyrange(id, 'hash', '-40') and id != 1")]).await,
        "commerce.t >2"
    );
    assert_eq!(
        copy(&[("names", "select name from names where name <= 'emile' and at > '2020-1-1'")])
            .await,
        "commerce.names >Émile"
    );
    for (range, alias) in [("-80", LEFT), ("80-", RIGHT)] {
        let copied =
            copy(&[("names", &format!("select name from names where in_keyrange('{range}')"))])
                .await;
        assert_eq!(
            copied.replace("commerce.names >", "").replace("; ", " "),
            demo.root(alias).ok("select name from names")
        );
    }
    let only = VStreamFlags { tables_to_copy: vec!["names".into()], ..Default::default() };
    assert!(
        !Debezium::open(&demo, request("", &[], only))
            .await
            .unwrap()
            .copy()
            .await
            .contains("commerce.t")
    );

    let mut stream = Debezium::open(
        &demo,
        request("current", &[("t", "select v, id from t where v > 0")], VStreamFlags::default()),
    )
    .await
    .unwrap();
    stream.until(|event| event.r#type() == Kind::Other).await;
    for (v, expected) in [(1, "commerce.t >1,1"), (2, "commerce.t 1,1>2,1"), (0, "commerce.t 2,1>")]
    {
        app.ok(&format!("update t set v = {v} where id = 1"));
        assert_eq!(stream.transaction().await, expected);
    }

    // One shard has few transactions and the other many, over the same hundred seconds.
    let mut skewed =
        request("", &[("t", "")], VStreamFlags { minimize_skew: true, ..Default::default() });
    skewed.vgtid = Some(stream.offset.clone());
    for (alias, id, step) in [(LEFT, 1, 25), (RIGHT, 4, 2)] {
        let mut root = demo.root(alias);
        for second in (0..100).step_by(step) {
            root.ok(&format!(
                "set original_commit_timestamp = {}",
                (1_700_000_000_u64 + second) * 1_000_000
            ));
            root.ok(&format!("update t set v = v + 1 where id = {id}"));
        }
    }
    let (mut stream, mut newest) = (Debezium::open(&demo, skewed).await.unwrap(), 0);
    for _ in 0..54 {
        let time = stream.until(|event| event.r#type() == Kind::Commit).await.timestamp;
        newest = newest.max(time);
        assert!(newest - time <= 2 && time < 1_700_000_100, "{time} after {newest}");
    }

    // A shard that is busy with other tables holds no other back.
    app.ok("create table busy (id bigint primary key, v int)");
    app.ok("insert into busy values (1, 0)");
    let is_done = Arc::new(AtomicBool::new(false));
    let _stop = StopOnDrop(&is_done);
    let (mut left, stop) = (demo.root(LEFT), is_done.clone());
    std::thread::spawn(move || {
        while !stop.load(Ordering::Relaxed) {
            left.ok("update busy set v = v + 1");
        }
    });
    let flags = VStreamFlags { minimize_skew: true, ..Default::default() };
    let mut stream = Debezium::open(&demo, request("current", &[("t", "")], flags)).await.unwrap();
    stream.until(|event| event.r#type() == Kind::Other).await;
    app.ok("update t set v = -1 where id = 4");
    assert!(stream.transaction().await.ends_with(">4,-1"));
}

/// Reads up to a row or the stream's end. Returns its journals and that row, and the last position.
async fn up_to_a_row(responses: &mut Streaming<VStreamResponse>) -> (Vec<String>, Option<VGtid>) {
    let (mut seen, mut position) = (Vec::new(), None);
    while let Some(response) = responses.message().await.unwrap() {
        for event in response.events {
            position = event.vgtid.or(position);
            if let Some(journal) = event.journal {
                let from = Vec::from_iter(journal.participants.into_iter().map(|it| it.shard));
                let to = Vec::from_iter(journal.shard_gtids.into_iter().map(|it| it.shard));
                seen.push(format!("{} > {}", from.join(","), to.join(",")));
            }
            if let Some(rows) = event.row_event {
                let row = text(rows.row_changes[0].after.as_ref().unwrap());
                seen.push(format!("{row} on {}", rows.shard));
                return (seen, position);
            }
        }
    }
    (seen, position)
}

#[tokio::test]
async fn a_stream_follows_a_reshard_tells_of_it_or_stops_there_as_its_flags_ask() {
    let demo = Demo::shards(1);
    demo.app().ok("create table t (id bigint primary key)");
    demo.add_shards("-80,80-");
    demo.sh("reshard create commerce w --source-shards 0 --target-shards -80,80- --wait");
    let open = async |request| {
        connect(&demo).await.v_stream(signed(request, "app")).await.unwrap().into_inner()
    };
    let from_now = async |flags| {
        let mut responses = open(request("current", &[("t", "")], flags)).await;
        assert!(responses.message().await.unwrap().is_some());
        responses
    };
    let plain = VStreamFlags::default;
    let mut follows = from_now(plain()).await;
    let mut tells =
        from_now(VStreamFlags { include_reshard_journal_events: true, ..plain() }).await;
    let mut stops = from_now(VStreamFlags { stop_on_reshard: true, ..plain() }).await;

    demo.switch("reshard switch-traffic commerce w");
    demo.app().ok("insert into t values (4)");
    assert_eq!(up_to_a_row(&mut follows).await.0, ["4 on 80-"]);
    assert_eq!(up_to_a_row(&mut tells).await.0, ["0 > -80,80-", "4 on 80-"]);
    let (seen, vgtid) = up_to_a_row(&mut stops).await;
    assert_eq!(seen, ["0 > -80,80-"]);
    let mut resumed = open(VStreamRequest { vgtid, ..request("", &[("t", "")], plain()) }).await;
    assert_eq!(up_to_a_row(&mut resumed).await.0, ["4 on 80-"]);
}

#[tokio::test]
async fn it_takes_tls_and_an_account_that_may_read_the_keyspace() {
    let mut demo = Demo::shards(1);
    let (cert, key) = demo.certificate("grpc");
    demo.configure("", &format!("[grpc.tls]\ncert = '{cert}'\nkey = '{key}'\n[[accounts]]\nuser = 'other'\npassword = 'app'\nkeyspaces = {{ elsewhere = 'read_only' }}"));
    let tls =
        ClientTlsConfig::new().ca_certificate(Certificate::from_pem(std::fs::read(cert).unwrap()));
    let endpoint = Endpoint::from_shared(format!("https://127.0.0.1:{}", demo.grpc_port)).unwrap();
    let mut client = VitessClient::new(endpoint.tls_config(tls).unwrap().connect().await.unwrap());
    let ahead = "MySQL56/00000000-0000-0000-0000-00000000000a:1";
    for (user, keyspace, shard, gtid, code) in [
        ("app", "/comm.*", "", "current", Code::Ok),
        ("app", "", "", "current", Code::Ok),
        ("nobody", "commerce", "", "", Code::Unauthenticated),
        ("other", "commerce", "", "", Code::PermissionDenied),
        ("other", "/.*", "", "current", Code::FailedPrecondition),
        ("app", "commerce", "-80", "", Code::FailedPrecondition),
        ("app", "commerce", "0", "nonsense", Code::InvalidArgument),
        ("app", "commerce", "", ahead, Code::InvalidArgument),
        ("app", "commerce", "-", ahead, Code::InvalidArgument),
    ] {
        let shard_gtids = vec![ShardGtid {
            keyspace: keyspace.into(),
            shard: shard.into(),
            gtid: gtid.into(),
            table_p_ks: Vec::new(),
        }];
        let request = signed(
            VStreamRequest { vgtid: Some(VGtid { shard_gtids }), ..Default::default() },
            user,
        );
        let outcome = async { client.v_stream(request).await?.into_inner().message().await }.await;
        assert_eq!(
            outcome.map_or_else(|status| status.code(), |_| Code::Ok),
            code,
            "{user} {keyspace}/{shard} {gtid}"
        );
    }
    assert_eq!(
        client.v_stream(signed(VStreamRequest::default(), "app")).await.unwrap_err().code(),
        Code::InvalidArgument
    );
}

#[tokio::test]
async fn reflection_describes_the_service() {
    use tonic_reflection::pb::v1::ServerReflectionRequest;
    use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
    use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
    use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

    let demo = Demo::shards(1);
    let endpoint = Endpoint::from_shared(format!("http://127.0.0.1:{}", demo.grpc_port)).unwrap();
    let mut client = ServerReflectionClient::new(endpoint.connect().await.unwrap());
    let symbol = MessageRequest::FileContainingSymbol("vtgateservice.Vitess".into());
    let request = ServerReflectionRequest { message_request: Some(symbol), ..Default::default() };
    let answers = client.server_reflection_info(futures_util::stream::iter([request])).await;
    let answer = answers.unwrap().into_inner().message().await.unwrap().unwrap().message_response;
    let Some(MessageResponse::FileDescriptorResponse(files)) = answer else { panic!("{answer:?}") };
    let text = String::from_utf8_lossy(&files.file_descriptor_proto[0]);
    assert!(text.contains("VStream") && text.contains("Execute"), "{text}");
}
