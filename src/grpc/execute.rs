//! `Execute`: one statement, in a session of its own.

use std::net::SocketAddr;
use std::sync::Arc;

use super::api::query::{Field, QueryResult, Row, Type};
use super::api::vtgate::{ExecuteRequest, ExecuteResponse};
use super::api::vtrpc::{Code, RpcError};
use crate::binlog::flag;
use crate::gate::accounts::Account;
use crate::gate::{Gate, embedded};
use crate::wire::error::{Code as MysqlCode, ServerError, unsupported};
use crate::wire::rows::{BINARY_COLLATION, Column};

fn field(column: &Column) -> Field {
    let number = |signed, unsigned| if column.is_unsigned() { unsigned } else { signed };
    let string = |text, binary| if column.collation == BINARY_COLLATION { binary } else { text };
    let kind = match column.kind {
        1 => number(Type::Int8, Type::Uint8),
        2 => number(Type::Int16, Type::Uint16),
        3 => number(Type::Int32, Type::Uint32),
        8 => number(Type::Int64, Type::Uint64),
        9 => number(Type::Int24, Type::Uint24),
        0 | 246 => Type::Decimal,
        4 => Type::Float32,
        5 => Type::Float64,
        6 => Type::NullType,
        7 => Type::Timestamp,
        10 => Type::Date,
        11 => Type::Time,
        12 => Type::Datetime,
        13 => Type::Year,
        16 => Type::Bit,
        242 => Type::Vector,
        245 => Type::Json,
        249..=252 => string(Type::Text, Type::Blob),
        254 if u32::from(column.flags) & flag::ENUM != 0 => Type::Enum,
        254 if u32::from(column.flags) & flag::SET != 0 => Type::Set,
        254 => string(Type::Char, Type::Binary),
        255 => Type::Geometry,
        _ => string(Type::Varchar, Type::Varbinary),
    };
    Field {
        name: String::from_utf8_lossy(&column.name).into(),
        r#type: kind.into(),
        column_length: column.length,
        charset: column.collation.into(),
        decimals: column.decimals.into(),
        flags: column.flags.into(),
        ..Field::default()
    }
}

fn rpc_error(error: &ServerError) -> RpcError {
    const CODES: [(MysqlCode, Code); 9] = [
        (MysqlCode::DATABASE_DENIED, Code::PermissionDenied),
        (MysqlCode::COMMAND_DENIED, Code::PermissionDenied),
        (MysqlCode::PRIVILEGE_NEEDED, Code::PermissionDenied),
        (MysqlCode::UNKNOWN_DATABASE, Code::NotFound),
        (MysqlCode::NO_SUCH_TABLE, Code::NotFound),
        (MysqlCode::DUPLICATE, Code::AlreadyExists),
        (MysqlCode::SYNTAX, Code::InvalidArgument),
        (MysqlCode::DEADLOCK, Code::Aborted),
        (MysqlCode::NOT_SUPPORTED, Code::Unimplemented),
    ];
    let known = CODES.into_iter().find(|(mysql, _)| error.is(*mysql));
    let code = known.map_or(Code::Unknown, |(_, code)| code);
    let (text, state) =
        (String::from_utf8_lossy(&error.message), String::from_utf8_lossy(&error.code.1));
    RpcError {
        message: format!("{text} (errno {}) (sqlstate {state})", error.code.0),
        code: code.into(),
    }
}

pub async fn run(
    gate: &Arc<Gate>,
    account: Arc<Account>,
    peer: Option<SocketAddr>,
    request: ExecuteRequest,
) -> ExecuteResponse {
    let (query, session) = (request.query.unwrap_or_default(), request.session);
    let target = session.as_ref().map_or("", |session| &session.target_string);
    let outcome = match session.as_ref().is_some_and(|session| session.in_transaction)
        || !query.bind_variables.is_empty()
    {
        true => Err(unsupported("transactions and bind variables over gRPC; use the MySQL port")),
        false => {
            embedded::execute(gate, account, peer.unwrap_or(([0; 4], 0).into()), target, &query.sql)
                .await
        }
    };
    let row = |cells: &Vec<Option<Vec<u8>>>| {
        let crate::binlog::Row { lengths, values } = cells.iter().map(Option::as_deref).collect();
        Row { lengths, values }
    };
    let result = outcome.as_ref().ok().map(|(rows, ok)| QueryResult {
        fields: rows.columns.iter().map(field).collect(),
        rows_affected: ok.affected_rows,
        insert_id: ok.insert_id,
        rows: rows.rows.iter().map(row).collect(),
    });
    ExecuteResponse { error: outcome.as_ref().err().map(rpc_error), session, result }
}
