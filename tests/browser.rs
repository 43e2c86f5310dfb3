//! Drives the status page in Chromium, through `chromedriver`. With `SCREENSHOTS` set to a folder, it
//! leaves pictures of the page there.
#![allow(clippy::unwrap_used)]

mod support;

use std::process::{Command, Stdio};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::support::demo::{Demo, free_port, wait_for};
use crate::support::process::Running;

struct Browser {
    session: String,
    _driver: Running,
}

fn post(url: &str, body: &Value) -> Option<Value> {
    let agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build();
    let answer =
        agent.new_agent().post(url).send(body.to_string()).ok()?.body_mut().read_to_string();
    Some(serde_json::from_str::<Value>(&answer.unwrap()).unwrap()["value"].take())
}

impl Browser {
    fn start() -> Self {
        let port = free_port();
        let driver = Command::new("chromedriver")
            .arg(format!("--port={port}"))
            .stdout(Stdio::null())
            .spawn();
        let driver =
            Running(driver.expect("cannot run chromedriver: `apt install chromium-driver`"));
        let arguments = [
            "--headless",
            "--no-sandbox",
            "--disable-dev-shm-usage",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        let wanted = json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": { "args": arguments } } } });
        let url = format!("http://127.0.0.1:{port}/session");
        let answer = wait_for("chromedriver", || post(&url, &wanted));
        let id = answer["sessionId"].as_str().unwrap_or_else(|| panic!("{answer}"));
        Self { session: format!("{url}/{id}"), _driver: driver }
    }

    #[track_caller]
    fn call(&self, path: &str, body: Value) -> Value {
        let answer = post(&format!("{}/{path}", self.session), &body).unwrap();
        assert!(answer.get("error").is_none(), "{answer}");
        answer
    }

    fn evaluate(&self, expression: &str) -> Value {
        self.call("execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    #[track_caller]
    fn wait_for_text(&self, section: &str, text: &str) {
        let content = format!("document.getElementById('{section}').textContent");
        wait_for(text, || self.evaluate(&content).as_str()?.contains(text).then_some(()));
    }

    fn enter_token(&self, token: &str) {
        wait_for("the form", || {
            (self.evaluate("document.forms.token.hidden") == false).then_some(())
        });
        let found =
            self.call("element", json!({ "using": "css selector", "value": "#token input" }));
        let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.call(&format!("element/{id}/clear"), json!({}));
        self.call(&format!("element/{id}/value"), json!({ "text": format!("{token}\n") }));
    }

    fn devtools(&self, command: &str, params: Value) -> Value {
        self.call("goog/cdp/execute", json!({ "cmd": command, "params": params }))
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        ureq::Agent::config_builder()
            .proxy(None)
            .build()
            .new_agent()
            .delete(&self.session)
            .call()
            .ok();
    }
}

#[test]
fn the_page_shows_load_and_trouble_as_text_at_any_width() {
    const MARKUP: &str = "<img src=x onerror=alert(1)>\"'&amp;\x07";
    let demo = Demo::with_table();
    let [mut app, mut runaway] = [(); 2].map(|()| demo.app());
    app.ok(&format!("create table `{MARKUP}` (`<i>` varchar(40) primary key)"));
    let browser = Browser::start();
    browser.call("url", json!({ "url": format!("http://127.0.0.1:{}/", demo.admin_port) }));
    browser.wait_for_text("tables", &format!("commerce.{MARKUP}<i>"));
    browser.wait_for_text("keyspaces", "127.0.0.1:");
    browser.enter_token("wrong");
    browser.wait_for_text("refusal", "missing or wrong");
    browser.enter_token(&demo.token());

    runaway.send(
        0x03,
        format!("select sleep(600) as `{MARKUP}`, 'secret' from t where id = 4").as_bytes(),
    );
    let heats = "[...document.querySelectorAll('.range div')].map((bar) => parseInt(bar.style.getPropertyValue('--heat')))";
    wait_for("the load to show", || {
        (0..50).for_each(|_| drop(app.ok("select v from t where id = 4")));
        app.ok(&format!("select 1 from `{MARKUP}` where `<i>` = '<script>'"));
        let heats = browser.evaluate(heats);
        (heats[1].as_u64()? > 5 * heats[0].as_u64()?).then_some(())
    });
    // A gate samples, so keys show only while they are used.
    wait_for("both keys", || {
        app.ok("select v from t where id = 4");
        app.ok(&format!("select 1 from `{MARKUP}` where `<i>` = '<script>'"));
        let keys = browser.evaluate("document.getElementById('keys').textContent");
        ["<i> = <script>", "id = 4"]
            .iter()
            .all(|key| keys.as_str().unwrap().contains(key))
            .then_some(())
    });
    browser.wait_for_text("processes", "<img src=x onerror=alert(1)>");
    browser.wait_for_text("summary", "A statement has run for");
    assert_eq!(
        browser.evaluate("document.querySelectorAll('body img, body script, body i').length"),
        0
    );
    assert_eq!(browser.evaluate("document.body.textContent.includes('secret')"), false);
    assert_eq!(browser.evaluate("document.querySelectorAll('.axis').length"), 4);

    for (name, width) in [("laptop", 1280), ("phone", 375)] {
        let size =
            json!({ "width": width, "height": 1400, "deviceScaleFactor": 1, "mobile": false });
        browser.devtools("Emulation.setDeviceMetricsOverride", size);
        let overflow =
            "document.documentElement.scrollWidth - document.documentElement.clientWidth";
        assert_eq!(browser.evaluate(overflow), 0, "on a {name}");
        if let Ok(folder) = std::env::var("SCREENSHOTS") {
            let picture = browser.devtools("Page.captureScreenshot", json!({}));
            let picture = BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap();
            std::fs::write(format!("{folder}/{name}.png"), picture).unwrap();
        }
    }
    drop(demo);
    browser.wait_for_text("summary", "The gate does not answer");
}
