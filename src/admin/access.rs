//! Who may use the admin port.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use subtle::ConstantTimeEq;

use super::{Admin, Refusal};

/// It shows users' data, so it always needs the token.
pub const HOT_KEYS: &str = "/api/hot-keys";

/// Changes need the token, and so does reading when the port is open beyond loopback. Only reading
/// takes it as a browser's password, which any other site could make the browser send.
pub async fn check(State(admin): State<Arc<Admin>>, request: Request, next: Next) -> Response {
    let reads = [Method::GET, Method::HEAD].contains(request.method());
    if reads && admin.is_private && request.uri().path() != HOT_KEYS {
        return next.run(request).await;
    }
    let Some(token) = admin.token.load_full() else {
        let reason = "this gate takes no changes, and shows no keys: its config has no admin.token";
        return Refusal(StatusCode::FORBIDDEN, reason.into()).into_response();
    };
    let sent = request.headers().get(header::AUTHORIZATION).map_or(&[][..], HeaderValue::as_bytes);
    let basic = sent
        .strip_prefix(b"Basic ")
        .filter(|_| reads)
        .and_then(|login| BASE64_STANDARD.decode(login).ok());
    let password = basic.as_ref().and_then(|login| login.splitn(2, |byte| *byte == b':').nth(1));
    if sent
        .strip_prefix(b"Bearer ")
        .or(password)
        .is_some_and(|given| given.ct_eq(token.0.as_bytes()).into())
    {
        return next.run(request).await;
    }
    let reason =
        "the token is missing or wrong: send the gate's admin.token as `Authorization: Bearer`";
    let challenge = if reads && !admin.is_private {
        "Basic realm=\"any user, with admin.token as the password\""
    } else {
        "Bearer"
    };
    ([(header::WWW_AUTHENTICATE, challenge)], Refusal(StatusCode::UNAUTHORIZED, reason.into()))
        .into_response()
}
