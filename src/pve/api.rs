//! What the poller needs of a connection to PVE. Tests give it replies that crossed no network.

use futures::future::BoxFuture;

use crate::model::observed::pve::PveError;

pub type Reply<'a> = BoxFuture<'a, Result<String, PveError>>;

pub trait Api: Send + Sync {
    /// The body of a successful reply. The path's segments are escaped. `query` is ours, and is not.
    fn get<'a>(&'a self, path: &'a [&str], query: Option<&'a str>) -> Reply<'a>;

    /// Reads the credentials again, and says whether they changed. On an error the old ones stay.
    fn reload(&self) -> anyhow::Result<bool> {
        Ok(false)
    }

    fn endpoint_count(&self) -> usize {
        1
    }

    fn prefer_next_endpoint(&self) {}
}

/// A connection that is only borrowed keeps its credentials, since its owner reloads those.
impl<A: Api + ?Sized> Api for &A {
    fn get<'a>(&'a self, path: &'a [&str], query: Option<&'a str>) -> Reply<'a> {
        (**self).get(path, query)
    }

    fn endpoint_count(&self) -> usize {
        (**self).endpoint_count()
    }

    fn prefer_next_endpoint(&self) {
        (**self).prefer_next_endpoint();
    }
}
