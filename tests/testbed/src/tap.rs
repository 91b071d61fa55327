//! A relay in front of a loopback HTTP server, to see exactly what its clients send.

use std::{
    io,
    sync::{Arc, Mutex},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

pub struct Tap {
    url: String,
    /// One record for each connection, so that requests do not interleave.
    records: Arc<Mutex<Vec<Record>>>,
}

type Record = Arc<Mutex<Vec<u8>>>;

impl Tap {
    /// Relays to `server`, an `http://` URL, for as long as the runtime lives.
    pub async fn start(server: &str) -> Self {
        let server = server.trim_start_matches("http://").to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
        let tap = Self {
            url: format!("http://{}", listener.local_addr().expect("a bound address")),
            records: Arc::default(),
        };
        let records = tap.records.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let record = Record::default();
                records.lock().expect("not poisoned").push(record.clone());
                tokio::spawn(relay(client, server.clone(), record));
            }
        });
        tap
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Every request so far, with its headers.
    pub fn requests(&self) -> String {
        let records = self.records.lock().expect("not poisoned");
        let text = |record: &Record| {
            String::from_utf8_lossy(&record.lock().expect("not poisoned")).into_owned() + "\n"
        };
        records.iter().map(text).collect()
    }
}

async fn relay(mut client: TcpStream, server: String, record: Record) -> io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    let (mut from_client, mut to_client) = client.split();
    let (mut from_server, mut to_server) = server.split();
    let requests = async {
        let mut chunk = Vec::new();
        while from_client.read_buf(&mut chunk).await? > 0 {
            record.lock().expect("not poisoned").extend(&chunk);
            to_server.write_all(&chunk).await?;
            chunk.clear();
        }
        Ok(())
    };
    tokio::select! {
        ended = requests => ended,
        ended = tokio::io::copy(&mut from_server, &mut to_client) => ended.map(drop),
    }
}
