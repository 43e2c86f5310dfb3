//! `SET` of the gate's own session variables, alone or among MySQL's.

use std::ops::Range;

use super::relay::Rows;
use super::request::Request;
use super::{ExecResult, Session};
use crate::gate::client::ResultEnd;
use crate::routing::plan::Route;
use crate::sql::expr;
use crate::sql::options::{GateOption, assignment};
use crate::sql::splice::Edit;
use crate::sql::value::Value;
use crate::wire::error::{Code, ServerError, unsupported};

impl Session {
    pub(super) fn option(&self, option: GateOption) -> u64 {
        match option {
            GateOption::ReadYourWrites => self.state.read_your_writes.into(),
            GateOption::AllowScatter => self.state.allow_scatter.into(),
            GateOption::QueryTimeout => self.state.timeout_ms,
        }
    }

    fn option_value(
        &self,
        request: &Request<'_>,
        option: GateOption,
        span: Range<usize>,
    ) -> Result<u64, ServerError> {
        let text = request.text;
        let word = match expr::constant(text, span.clone())
            .map(|constant| request.value(constant, &self.state))
        {
            Some(Value::Integer(number)) => number.to_string(),
            Some(Value::Text(word, _)) => String::from_utf8_lossy(&word).into(),
            _ => String::from_utf8_lossy(text.source(span)).into(),
        };
        let wrong = || {
            let name = option.name();
            Code::WRONG_VALUE_FOR_VARIABLE
                .with(format!("Variable '{name}' can't be set to the value of '{word:.200}'"))
        };
        match (option, word.to_lowercase().as_str()) {
            (GateOption::ReadYourWrites, "default") => Ok(self.account.read_your_writes.into()),
            (GateOption::AllowScatter, "default") => Ok(self.gate.settings().allow_scatter.into()),
            (GateOption::QueryTimeout, "default") => Ok(self.gate.settings().query_timeout_ms),
            (GateOption::QueryTimeout, digits) => {
                digits.parse::<u32>().map(u64::from).map_err(|_| wrong())
            }
            (_, "1" | "on" | "true") => Ok(1),
            (_, "0" | "off" | "false") => Ok(0),
            _ => Err(wrong()),
        }
    }

    /// As in MySQL, no part takes effect unless all do.
    pub(super) async fn set_options(&mut self, request: &Request<'_>) -> ExecResult {
        let (parts, mut rest) = (request.text.list(1..request.text.len()), request.clone());
        if !matches!(request.plan.route, Route::Any) {
            return Err(unsupported(
                "a subquery in a SET of the gate's own variables; send two statements",
            )
            .into());
        }
        let mut values = Vec::new();
        for part in &parts {
            if let Some((option, span)) = assignment(request.text, part) {
                values.push((option, self.option_value(request, option, span)?));
                rest.edits.retain(|edit| !part.contains(&edit.span.start));
                rest.edits.push(Edit { span: part.clone(), sql: "@_shardgate = NULL".into() });
            }
        }
        let mut ending = ResultEnd::default();
        if values.len() < parts.len() {
            rest.edits.sort_by_key(|edit| (edit.span.start, edit.span.end));
            ending = self
                .on_shard(&rest, self.any_shard(&rest), &rest.whole(), &mut Rows::relayed())
                .await?;
        }
        for (option, value) in values {
            match option {
                GateOption::ReadYourWrites => self.state.read_your_writes = value != 0,
                GateOption::AllowScatter => self.state.allow_scatter = value != 0,
                GateOption::QueryTimeout => self.state.timeout_ms = value,
            }
        }
        Ok(ending)
    }
}
