//! Headless Chromium, driven by its DevTools protocol over a pipe.

use crate::common::Folder;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

/// Chromium reads commands from descriptor 3 and answers on 4. `timeout` ends one that hangs.
const START: &str = r#"exec timeout 300 chromium --headless --no-sandbox --disable-gpu \
    --disable-background-networking --disable-component-update --disable-dev-shm-usage \
    --host-resolver-rules='MAP * ~NOTFOUND' --window-size=1400,900 \
    --remote-debugging-pipe --user-data-dir="$0" about:blank 3<&0 4>&1 >/dev/null 2>&1"#;

/// Resolves once the page has drawn the step that it was last asked for.
const SETTLED: &str = "new Promise(function look(done) {
    const isBusy = document.readyState !== 'complete' || document.body.ariaBusy === 'true';
    if (isBusy) setTimeout(() => look(done), 2); else done();
})";

pub struct Browser {
    child: Child,
    answers: BufReader<ChildStdout>,
    session: Option<Value>,
    last_id: u64,
    events: Vec<Value>,
    _profile: Folder,
}

impl Browser {
    pub fn start() -> Self {
        let profile = Folder::new();
        let mut command = Command::new("sh");
        command.args(["-c", START]).arg(profile.path());
        command.envs(["HOME", "TMPDIR"].map(|name| (name, profile.path())));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap());
        let mut browser =
            Self { child, answers, session: None, last_id: 0, events: vec![], _profile: profile };
        let tab = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let attach = json!({ "targetId": tab["targetId"], "flatten": true });
        browser.session = Some(browser.call("Target.attachToTarget", attach)["sessionId"].take());
        for domain in ["Page", "Runtime", "Log", "Network"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser
    }

    pub fn open(&mut self, path: &str) {
        self.assert_quiet();
        self.events.clear();
        let answer = self.call("Page.navigate", json!({ "url": format!("file://{path}") }));
        assert!(answer["errorText"].is_null(), "{path}: {answer}");
        while !self.events.iter().any(|event| event["method"] == "Page.loadEventFired") {
            let event = self.receive();
            self.events.push(event);
        }
        self.evaluate(SETTLED);
    }

    pub fn evaluate(&mut self, expression: &str) -> Value {
        let request =
            json!({ "expression": expression, "awaitPromise": true, "returnByValue": true });
        let mut answer = self.call("Runtime.evaluate", request);
        assert!(answer["exceptionDetails"].is_null(), "{expression}: {answer}");
        answer["result"]["value"].take()
    }

    /// The text of each element that matches, one to a line.
    pub fn text(&mut self, selector: &str) -> String {
        let all = format!("[...document.querySelectorAll({selector:?})]");
        let text = self.evaluate(&format!("{all}.map((it) => it.textContent).join('\\n')"));
        text.as_str().unwrap().to_owned()
    }

    /// A key such as "ArrowRight" or "Shift+ArrowRight".
    pub fn press(&mut self, keys: &str) {
        const SHIFT: u8 = 8;
        let (modifiers, key) = keys.strip_prefix("Shift+").map_or((0, keys), |key| (SHIFT, key));
        let event = json!({ "type": "rawKeyDown", "key": key, "modifiers": modifiers });
        self.call("Input.dispatchKeyEvent", event);
        self.evaluate(SETTLED);
    }

    /// Clicks the middle of an element with the mouse, so it must be visible and on top.
    pub fn click(&mut self, selector: &str) {
        let area = format!("document.querySelector({selector:?}).getBoundingClientRect().toJSON()");
        let area = self.evaluate(&area);
        let middle = |start: &str, size: &str| {
            area[start].as_f64().unwrap() + area[size].as_f64().unwrap() / 2.0
        };
        let (x, y) = (middle("x", "width"), middle("y", "height"));
        for kind in ["mousePressed", "mouseReleased"] {
            let event = json!({ "type": kind, "x": x, "y": y, "button": "left", "clickCount": 1 });
            self.call("Input.dispatchMouseEvent", event);
        }
        self.evaluate(SETTLED);
    }

    /// The page has logged nothing, thrown nothing, and asked for nothing but itself.
    pub fn assert_quiet(&mut self) {
        self.evaluate("0");
        let is_noise = |event: &&Value| match event["method"].as_str().unwrap_or_default() {
            "Runtime.exceptionThrown" | "Runtime.consoleAPICalled" | "Log.entryAdded" => true,
            "Network.requestWillBeSent" => event["params"]["type"] != "Document",
            _ => false,
        };
        let noise: Vec<_> = self.events.iter().filter(is_noise).collect();
        assert!(noise.is_empty(), "{noise:#?}");
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        let id = self.send(method, params).expect("Chromium has gone; run ./setup --tests");
        loop {
            let mut message = self.receive();
            if message["id"] == id {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].take();
            }
            self.events.push(message);
        }
    }

    fn send(&mut self, method: &str, params: Value) -> std::io::Result<u64> {
        self.last_id += 1;
        let mut message = json!({ "id": self.last_id, "method": method, "params": params });
        if let Some(session) = &self.session {
            message["sessionId"] = session.clone();
        }
        let commands = self.child.stdin.as_mut().unwrap();
        commands.write_all(format!("{message}\0").as_bytes()).map(|()| self.last_id)
    }

    fn receive(&mut self) -> Value {
        let mut message = Vec::new();
        self.answers.read_until(0, &mut message).unwrap();
        assert_eq!(message.pop(), Some(0), "Chromium has gone; run ./setup --tests");
        serde_json::from_slice(&message).unwrap()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        self.session = None;
        let _ = self.send("Browser.close", json!({}));
        let _ = std::io::copy(&mut self.answers, &mut std::io::sink());
        let _ = self.child.wait();
    }
}
