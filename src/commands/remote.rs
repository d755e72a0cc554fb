//! How a client finds its scheduler and its token, and calls it.

use std::path::PathBuf;

use tideload_proto::{Client, Security};

use crate::cli::{Access, Remote};
use crate::failure::{Failure, Result};

/// `call!(client.get_run(request))`: the call, at the first scheduler that answers.
macro_rules! call {
    ($client:ident.$method:ident($request:expr)) => {{
        let request = &$request;
        $client.scheduler(move |mut client| async move { client.$method(request.to_owned()).await }).await
    }};
}

/// `all_pages!(client.list_jobs(request).jobs)`: one reply that holds every page's items.
macro_rules! all_pages {
    ($client:ident.$method:ident($request:expr).$items:ident) => {{
        let mut request = $request;
        (request.page_size, request.page_token) = (1000, String::new());
        let mut all = call!($client.$method(request))?;
        while !all.next_page_token.is_empty() {
            request.page_token = std::mem::take(&mut all.next_page_token);
            let page = call!($client.$method(request))?;
            all.$items.extend(page.$items);
            all.next_page_token = page.next_page_token;
        }
        all
    }};
}

pub(super) use {all_pages, call};

impl Access {
    pub fn token_file(&self) -> PathBuf {
        self.data_dir.join("token")
    }

    /// The token that was given, or else the one in the data folder.
    pub fn find_token(&self) -> Option<String> {
        let given = self.token.clone().filter(|token| !token.is_empty());
        given
            .or_else(|| Some(std::fs::read_to_string(self.token_file()).ok()?.trim().to_owned()))
            .filter(|token| !token.is_empty())
    }
}

impl Remote {
    pub fn client(&self) -> Result<Client> {
        let token = self.access.find_token().ok_or_else(|| {
            let file = self.access.token_file();
            Failure::failed(format!("there is no token\n  help: set TIDELOAD_TOKEN, or start this where `tideload serve` has written {}", file.display()))
        })?;
        let read = |path: &PathBuf| {
            std::fs::read(path)
                .map_err(|error| Failure::wrong_call(format!("cannot read {}: {error}", path.display())))
        };
        let security = Security {
            authority: self.tls_ca.as_ref().map(read).transpose()?,
            allows_plaintext: self.plaintext,
        };
        Client::new(&self.server, &token, &security).map_err(Failure::wrong_call)
    }

    /// A call that is repeated at a second scheduler must not make a second run.
    pub fn key_for_failover(&self) -> String {
        if self.server.contains(',') { uuid::Uuid::now_v7().to_string() } else { String::new() }
    }
}
