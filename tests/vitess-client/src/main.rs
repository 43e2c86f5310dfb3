//! Prints keyspace `commerce` through stubs that were made from Vitess's own definitions.
//! Its arguments are the port and, to resume, a VGTID as it printed one.

use prost::Message;
use vitess_grpc::binlogdata::{ShardGtid, VEventType, VGtid};
use vitess_grpc::vtgate::VStreamRequest;
use vitess_grpc::vtgateservice::vitess_client::VitessClient;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let port = arguments.next().ok_or("give the gate's gRPC port")?;
    let vgtid = match arguments.next() {
        Some(text) => VGtid::decode(hex::decode(text)?.as_slice())?,
        None => VGtid {
            shard_gtids: vec![ShardGtid { keyspace: "commerce".into(), ..Default::default() }],
        },
    };
    let mut request = tonic::Request::new(VStreamRequest {
        tablet_type: 1,
        vgtid: Some(vgtid),
        ..Default::default()
    });
    for key in ["username", "password"] {
        request.metadata_mut().insert(key, "app".parse()?);
    }
    let mut client = VitessClient::connect(format!("http://127.0.0.1:{port}")).await?;
    let mut responses = client.v_stream(request).await?.into_inner();
    while let Some(response) = responses.message().await? {
        for event in response.events {
            if event.r#type() == VEventType::CopyCompleted && event.shard.is_empty() {
                println!("copied");
            }
            if let Some(table) = event.field_event {
                let fields =
                    table.fields.iter().map(|field| format!("{}:{:?}", field.name, field.r#type()));
                println!("fields {} {}", table.table_name, fields.collect::<Vec<_>>().join(","));
            }
            for change in event.row_event.into_iter().flat_map(|rows| rows.row_changes) {
                let [before, after] =
                    [change.before, change.after].map(|row| row.unwrap_or_default().values);
                println!(
                    "row {} {}>{}",
                    event.shard,
                    String::from_utf8(before)?,
                    String::from_utf8(after)?
                );
            }
            if let Some(vgtid) = event.vgtid {
                println!("vgtid {}", hex::encode(vgtid.encode_to_vec()));
            }
        }
    }
    Ok(())
}
