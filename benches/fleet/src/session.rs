//! One connection: passes its statements to the script, and writes the answers.

use std::io;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use opensrv_mysql::{
    AsyncMysqlShim, Column, ColumnFlags, ColumnType, ErrorKind, InitWriter, OkResponse,
    ParamParser, QueryResultWriter, StatementMetaWriter,
};
use tokio::io::AsyncWrite;

use crate::script::{Fleet, VERSION};

pub struct Session {
    pub fleet: Arc<Mutex<Fleet>>,
    pub number: usize,
}

#[async_trait]
impl<W: AsyncWrite + Send + Unpin> AsyncMysqlShim<W> for Session {
    type Error = io::Error;

    fn version(&self) -> String {
        VERSION.into()
    }

    async fn on_query<'a>(
        &'a mut self,
        sql: &'a str,
        results: QueryResultWriter<'a, W>,
    ) -> io::Result<()> {
        let answer = self.fleet.lock().unwrap().answer(self.number, sql);
        let Some(rows) = answer.filter(|rows| !rows.is_empty()) else {
            return results.completed(OkResponse::default()).await;
        };
        let columns = Vec::from_iter(rows[0].iter().map(|(name, _)| Column {
            table: String::new(),
            column: (*name).into(),
            coltype: ColumnType::MYSQL_TYPE_VAR_STRING,
            colflags: ColumnFlags::empty(),
        }));
        let mut writer = results.start(&columns).await?;
        for row in rows {
            writer.write_row(Vec::from_iter(row.into_iter().map(|(_, value)| value))).await?;
        }
        writer.finish().await
    }

    async fn on_init<'a>(&'a mut self, _: &'a str, writer: InitWriter<'a, W>) -> io::Result<()> {
        writer.ok().await
    }

    async fn on_prepare<'a>(
        &'a mut self,
        _: &'a str,
        info: StatementMetaWriter<'a, W>,
    ) -> io::Result<()> {
        info.error(ErrorKind::ER_UNSUPPORTED_PS, b"a scripted server prepares nothing").await
    }

    async fn on_execute<'a>(
        &'a mut self,
        _: u32,
        _: ParamParser<'a>,
        results: QueryResultWriter<'a, W>,
    ) -> io::Result<()> {
        results
            .error(ErrorKind::ER_UNKNOWN_STMT_HANDLER, b"a scripted server prepares nothing")
            .await
    }

    async fn on_close<'a>(&'a mut self, _: u32)
    where
        W: 'async_trait,
    {
    }
}
