//! Both HTML pages in headless Chromium. The screenshots are left in `target/tmp/pages`.

use std::{fs, path::Path, process::Command};

use maud::html;
use serde_json::{Value, json};

use crate::{build_deployment, build_recording, run_berth};

/// Replaces the document by the measurements of the page in its frame.
const MEASURE_SCRIPT: &str = "
    const page = this.contentDocument;
    page.querySelectorAll('details').forEach(details => details.open = true);
    const countDrawn = selector => [...page.querySelectorAll(selector)].filter(it => it.getBoundingClientRect().width > 50).length;
    document.body.textContent = JSON.stringify({
        overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
        requests: this.contentWindow.performance.getEntriesByType('resource').length,
        scripts: page.scripts.length,
        background: getComputedStyle(page.body).backgroundColor,
        nodes: countDrawn('.node'),
        charts: countDrawn('svg > path:first-child'),
    });";

/// Returns the standard output. Fails if the page logs a message, as it does for a request that its policy blocks.
fn run_chromium(page: &Path, args: &[&str]) -> String {
    let profile = tempfile::tempdir().unwrap();
    let mut command = Command::new("chromium");
    command.args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
    ]);
    command.args(["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]);
    command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox")).arg("--enable-logging=stderr");
    let output =
        command.arg(format!("--user-data-dir={}", profile.path().display())).args(args).arg(page).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !log.contains(":CONSOLE"), "{log}");
    String::from_utf8(output.stdout).unwrap()
}

/// Checks `page` on a wide and light screen, and on a narrow and dark one.
fn check_page(name: &str, page: &str, node_count: u32, chart_count: u32) {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("pages");
    let [page_path, frame_path] = ["html", "frame.html"].map(|extension| directory.join(format!("{name}.{extension}")));
    fs::create_dir_all(&directory).unwrap();
    fs::write(&page_path, page).unwrap();
    for (width, scheme, background) in [(1200, 1, "rgb(255, 255, 255)"), (360, 0, "rgb(18, 21, 26)")] {
        let scheme = format!("--blink-settings=preferredColorScheme={scheme}");
        fs::write(&frame_path, html! { iframe width=(width) srcdoc=(page) onload=(MEASURE_SCRIPT) {} }.into_string())
            .unwrap();
        let document = run_chromium(&frame_path, &["--dump-dom", &scheme]);
        let measured: Value =
            serde_json::from_str(&document[document.find('{').unwrap()..=document.rfind('}').unwrap()]).unwrap();
        let expected = json!({"overflow": 0, "requests": 0, "scripts": 0, "background": background, "nodes": node_count, "charts": chart_count});
        assert_eq!(measured, expected, "{name} at {width} pixels");

        let screenshot = directory.join(format!("{name}-{width}.png"));
        let (output, size) = (format!("--screenshot={}", screenshot.display()), format!("--window-size={width},2400"));
        run_chromium(&page_path, &[&output, &size, &scheme]);
        // A blank image compresses to less.
        assert!(fs::metadata(&screenshot).unwrap().len() > 30_000, "{}", screenshot.display());
    }
}

#[test]
#[ignore = "needs chromium"]
fn both_pages_fit_the_screen_and_make_no_request() {
    let long_name = "x".repeat(63);
    for (node_count, minutes) in [(10, 60), (1000, 2)] {
        let (manifest, recording) = (
            build_deployment(&long_name, node_count, "3").to_string(),
            build_recording(&long_name, node_count, minutes),
        );
        let files = [("web.json", &*manifest), ("trace.jsonl", &recording)];
        let plan = run_berth("plan --all -f web.json -o html", &files).unwrap();
        check_page(&format!("plan-{node_count}"), &plan, node_count, 0);
        let simulation =
            run_berth("simulate --all --trace trace.jsonl --set limits.hourlyCost=1000 -o html", &files).unwrap();
        check_page(&format!("simulate-{node_count}"), &simulation, 0, 5);
    }
}
