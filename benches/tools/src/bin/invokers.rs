//! Calls an invoke URL for `console.py`, with ten records each time: `invokers URL REQUESTS CALLERS`.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().collect();
    let [_, url, requests, callers] = &args[..] else {
        return Err("usage: invokers URL REQUESTS CALLERS".into());
    };
    let (requests, callers): (u32, u32) = (requests.parse()?, callers.parse()?);
    let (client, token, next) =
        (reqwest::Client::builder().no_proxy().build()?, std::env::var("TIDELOAD_TOKEN")?, AtomicU32::new(0));
    let caller = async || {
        while let Some(n) = Some(next.fetch_add(1, Relaxed)).filter(|&n| n < requests) {
            let record = |line| {
                format!(
                    r#"{{"id": {}, "sku": "A-{line}", "price": {n}.25, "at": "2026-03-01T10:00:0{line}Z"}}"#,
                    n * 10 + line
                )
            };
            let body = format!("[{}]", (0..10).map(record).collect::<Vec<_>>().join(","));
            client.post(url).bearer_auth(&token).body(body).send().await?.error_for_status()?.bytes().await?;
        }
        Ok::<_, reqwest::Error>(())
    };
    futures::future::try_join_all((0..callers).map(|_| caller())).await?;
    Ok(())
}
