//! ERR packets, and the MySQL error codes that the gate raises or acts on.

use std::fmt;

use bytes::BufMut;

use super::codec::{Malformed, Outbox, Reader};

/// A MySQL error number with its SQLSTATE.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Code(pub u16, pub [u8; 5]);

impl Code {
    /// Whether it is one of locks, kills, shutdowns or the fence, which say nothing of the statement.
    pub fn is_passing(number: u16) -> bool {
        [
            Self::SERVER_SHUTDOWN,
            Self::LOCK_WAIT_TIMEOUT,
            Self::DEADLOCK,
            Self::READ_ONLY,
            Self::TOO_MANY_CONNECTIONS,
            Self::INTERRUPTED,
            Self::READ_ONLY_MODE,
        ]
        .iter()
        .any(|own| own.0 == number)
    }

    pub const SORT_ABORTED: Self = Self(1028, *b"HY001");
    pub const TOO_MANY_CONNECTIONS: Self = Self(1040, *b"08004");
    pub const BAD_HANDSHAKE: Self = Self(1043, *b"08S01");
    pub const DATABASE_DENIED: Self = Self(1044, *b"42000");
    pub const ACCESS_DENIED: Self = Self(1045, *b"28000");
    pub const NO_DATABASE: Self = Self(1046, *b"3D000");
    pub const UNKNOWN_COMMAND: Self = Self(1047, *b"08S01");
    pub const NULL_REFUSED: Self = Self(1048, *b"23000");
    pub const UNKNOWN_DATABASE: Self = Self(1049, *b"42000");
    pub const SERVER_SHUTDOWN: Self = Self(1053, *b"08S01");
    pub const UNKNOWN_COLUMN: Self = Self(1054, *b"42S22");
    pub const DUPLICATE: Self = Self(1062, *b"23000");
    pub const SYNTAX: Self = Self(1064, *b"42000");
    pub const EMPTY_QUERY: Self = Self(1065, *b"42000");
    pub const NO_SUCH_THREAD: Self = Self(1094, *b"HY000");
    pub const KILL_DENIED: Self = Self(1095, *b"HY000");
    pub const GENERAL: Self = Self(1105, *b"HY000");
    pub const VALUE_COUNT: Self = Self(1136, *b"21S01");
    pub const COMMAND_DENIED: Self = Self(1142, *b"42000");
    pub const DEFINITION_CHANGED: Self = Self(1412, *b"HY000");
    pub const NO_SUCH_TABLE: Self = Self(1146, *b"42S02");
    pub const PACKET_TOO_LARGE: Self = Self(1153, *b"08S01");
    pub const READ_TIMEOUT: Self = Self(1159, *b"08S01");
    pub const UNSAFE_UPDATE: Self = Self(1175, *b"HY000");
    pub const DURING_COMMIT: Self = Self(1180, *b"HY000");
    pub const LOCK_WAIT_TIMEOUT: Self = Self(1205, *b"HY000");
    pub const LOCK_TABLE_FULL: Self = Self(1206, *b"HY000");
    pub const WRONG_ARGUMENTS: Self = Self(1210, *b"HY000");
    pub const DEADLOCK: Self = Self(1213, *b"40001");
    pub const DUPLICATE_LIST_ENTRY: Self = Self(3026, *b"HY000");
    pub const WRONG_VALUE_FOR_VARIABLE: Self = Self(1231, *b"42000");
    pub const WRONG_TYPE_FOR_VARIABLE: Self = Self(1232, *b"42000");
    pub const LIMIT_REACHED: Self = Self(1226, *b"42000");
    pub const PRIVILEGE_NEEDED: Self = Self(1227, *b"42000");
    pub const NOT_SUPPORTED: Self = Self(1235, *b"42000");
    pub const UNKNOWN_STATEMENT: Self = Self(1243, *b"HY000");
    pub const OUT_OF_RANGE: Self = Self(1264, *b"22003");
    pub const READ_ONLY: Self = Self(1290, *b"HY000");
    pub const TRUNCATED: Self = Self(1292, *b"22007");
    pub const NOT_PREPARABLE: Self = Self(1295, *b"HY000");
    pub const DOES_NOT_EXIST: Self = Self(1305, *b"42000");
    pub const INTERRUPTED: Self = Self(1317, *b"70100");
    pub const XA_UNKNOWN_XID: Self = Self(1397, *b"XAE04");
    pub const XA_FAULT: Self = Self(1401, *b"XAE03");
    pub const NO_OPEN_CURSOR: Self = Self(1421, *b"HY000");
    pub const TOO_LONG: Self = Self(1406, *b"22001");
    pub const TABLE_IN_USE: Self = Self(1442, *b"HY000");
    pub const HAS_CHILDREN: Self = Self(1451, *b"23000");
    pub const LACKS_PARENT: Self = Self(1452, *b"23000");
    pub const DUPLICATE_BY_CASCADE: Self = Self(1761, *b"23000");
    pub const CASCADE_TOO_DEEP: Self = Self(3008, *b"HY000");
    pub const ROW_IS_LOCKED: Self = Self(3572, *b"HY000");
    pub const TOO_MANY_STATEMENTS: Self = Self(1461, *b"42000");
    pub const NO_MORE_IDS: Self = Self(1467, *b"HY000");
    pub const NOT_INSERTABLE: Self = Self(1471, *b"HY000");
    pub const IN_TRANSACTION: Self = Self(1568, *b"25001");
    pub const READ_ONLY_TRANSACTION: Self = Self(1792, *b"25006");
    pub const MALFORMED_PACKET: Self = Self(1835, *b"HY000");
    pub const READ_ONLY_MODE: Self = Self(1836, *b"HY000");
    pub const TLS_REQUIRED: Self = Self(3159, *b"HY000");
    pub const LOCAL_FILES_OFF: Self = Self(3948, *b"42000");
    pub const IDLE_TIMEOUT: Self = Self(4031, *b"HY000");
    pub const TEMPORARY_IN_XA: Self = Self(4091, *b"HY000");

    pub fn with(self, message: impl Into<Vec<u8>>) -> ServerError {
        ServerError { code: self, message: message.into() }
    }
}

/// What an ERR packet holds. The message is in the character set of the connection's results.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServerError {
    pub code: Code,
    pub message: Vec<u8>,
}

impl ServerError {
    /// Whether a table is missing, or the account may not use it.
    pub fn is_about_access(&self) -> bool {
        const COLUMN_DENIED: u16 = 1143;
        let codes = [
            Code::DATABASE_DENIED,
            Code::COMMAND_DENIED,
            Code::UNKNOWN_DATABASE,
            Code::NO_SUCH_TABLE,
        ];
        self.code.0 == COLUMN_DENIED || codes.into_iter().any(|code| self.is(code))
    }

    pub fn parse(payload: &[u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(payload);
        reader.u8()?;
        let number = reader.u16()?;
        Ok(match reader.0.split_first_chunk::<6>() {
            Some(([b'#', state @ ..], message)) => Code(number, *state).with(message),
            _ => Code(number, *b"HY000").with(reader.0),
        })
    }

    pub fn write(&self, out: &mut Outbox) {
        out.packet(|out| {
            out.put_u8(0xff);
            out.put_u16_le(self.code.0);
            out.put_u8(b'#');
            out.put_slice(&self.code.1);
            out.put_slice(&self.message);
        });
    }

    pub fn is(&self, code: Code) -> bool {
        self.code.0 == code.0
    }

    /// Whether the server hangs up after this error: it is shutting down (1053), the connection
    /// was killed (1152, 1184, 3169), the packet was too large (1153), the network failed (1154 to
    /// 1161), the server went offline (3032) or the connection idled out (4031).
    pub fn ends_connection(&self) -> bool {
        matches!(self.code.0, 1053 | 1152..=1161 | 1184 | 3032 | 3169 | 4031)
    }

    /// Whether MySQL rolls the whole transaction back for this error, and not only the statement.
    pub fn aborts_transaction(&self) -> bool {
        self.is(Code::DEADLOCK) || self.is(Code::LOCK_TABLE_FULL)
    }

    /// Whether MySQL could not make sense of the statement: its syntax (1064), a name (1052, 1054,
    /// 1247), its grouping (1055, 1056, 1111, 1140, 3029, 3065) or its number of columns (1117, 1241).
    pub fn is_about_names(&self) -> bool {
        matches!(
            self.code.0,
            1052 | 1054..=1056 | 1064 | 1111 | 1117 | 1140 | 1241 | 1247 | 3029 | 3065
        )
    }

    /// Whether it is one of `ONLY_FULL_GROUP_BY`'s.
    pub fn is_about_grouping(&self) -> bool {
        matches!(self.code.0, 1055 | 1140 | 3065)
    }

    /// Adds the gate's own words after the server's.
    pub fn noting(mut self, note: impl fmt::Display) -> Self {
        self.message.extend_from_slice(format!(" ({note})").as_bytes());
        self
    }
}

impl fmt::Display for ServerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "error {}: {}", self.code.0, String::from_utf8_lossy(&self.message))
    }
}

impl std::error::Error for ServerError {}

impl From<Malformed> for ServerError {
    fn from(_: Malformed) -> Self {
        Code::MALFORMED_PACKET.with("Malformed communication packet.")
    }
}

/// Error 1235, for what the gate will not run rather than run wrongly.
pub fn unsupported(reason: impl fmt::Display) -> ServerError {
    Code::NOT_SUPPORTED.with(format!("shardgate does not support {reason}"))
}
