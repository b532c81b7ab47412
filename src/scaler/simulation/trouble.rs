//! Spells in which a neighbour misbehaves, and PVE as the real poller meets it.

use std::time::Duration;

use fastrand::Rng;
use jiff::Timestamp;
use serde_json::json;
use tokio::time;

use super::{Shared, truth::Truth};
use crate::{
    model::observed::pve::{ErrorKind, PveError},
    ports::ApiError,
    pve,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    /// For each request.
    Slow(Duration),
    Throttling,
    Unauthorized,
    Forbidden,
    /// Half of the replies are cut short, or hold nothing.
    Garbled,
}

#[derive(Clone, Copy, Debug)]
pub struct Spell {
    trouble: Trouble,
    pub until: Timestamp,
}

impl Spell {
    /// Of one to six seconds.
    pub fn random(rng: &mut Rng, truth: &Truth) -> Self {
        let slow = Trouble::Slow(Duration::from_millis(rng.u64(200..2000)));
        let all = [
            slow,
            slow,
            Trouble::Throttling,
            Trouble::Unauthorized,
            Trouble::Garbled,
            Trouble::Forbidden,
        ];
        // A history has long gaps with no reading, across which two brief 403s would rightly look like a lasting one.
        let choices = if truth.age() < Duration::from_secs(280) {
            all.len()
        } else {
            all.len() - 1
        };
        Self {
            trouble: all[rng.usize(0..choices)],
            until: truth.now() + Duration::from_millis(rng.u64(1000..6000)),
        }
    }
}

impl Truth {
    fn trouble(&self, spell: Option<Spell>) -> Option<Trouble> {
        let spell = spell.filter(|spell| self.faulty && self.now() < spell.until)?;
        Some(spell.trouble)
    }

    /// How much longer a request to Kubernetes takes just now, or why it is turned away.
    pub fn kubernetes_delay(&mut self) -> Result<Duration, ApiError> {
        let (seen, result) = match self.trouble(self.kubernetes_spell) {
            None | Some(Trouble::Garbled) => return Ok(Duration::ZERO),
            Some(Trouble::Slow(delay)) => ("slow request", Ok(delay)),
            Some(Trouble::Throttling) => {
                let retry_after = Some(Duration::from_secs(1));
                ("429", Err(ApiError::Busy { code: 429, retry_after }))
            }
            Some(Trouble::Unauthorized) => ("401", Err(ApiError::Unauthorized)),
            Some(Trouble::Forbidden) => ("403", Err(ApiError::Forbidden("for a moment".into()))),
        };
        self.judge.saw(seen);
        result
    }
}

pub struct SimulatedPve(pub Shared);

impl pve::Api for SimulatedPve {
    fn get<'a>(&'a self, path: &'a [&str], query: Option<&'a str>) -> pve::Reply<'a> {
        Box::pin(async move {
            let error = |kind| PveError {
                kind,
                message: "simulated".into(),
            };
            let (trouble, reply) = {
                let mut truth = self.0.lock().unwrap();
                let now = truth.now();
                let trouble = truth.trouble(truth.pve_spell);
                let mut hosts = truth.pve.hosts.iter();
                let entry = hosts.find(|(_, host)| host.online).unwrap().0.clone();
                let entry = if truth.loses_hosts { &entry } else { "pv1-1" };
                let reply = truth.pve.get(entry, path, query.unwrap_or_default(), now);
                let mut reply = reply.map(|data| json!({"data": data}).to_string());
                if let (Some(Trouble::Garbled), Ok(body)) = (trouble, &mut reply) {
                    truth.judge.saw("garbled reply");
                    match truth.rng.u8(0..4) {
                        0 => body.truncate(body.len() / 2),
                        1 => *body = r#"{"data":null}"#.into(),
                        _ => {}
                    }
                }
                (trouble, reply.map_err(|_| error(ErrorKind::Unreachable)))
            };
            match trouble {
                Some(Trouble::Slow(delay)) => time::sleep(delay).await,
                Some(Trouble::Throttling) => return Err(error(ErrorKind::Other)),
                Some(Trouble::Unauthorized) => return Err(error(ErrorKind::Unauthorized)),
                Some(Trouble::Forbidden) => return Err(error(ErrorKind::Forbidden)),
                Some(Trouble::Garbled) | None => {}
            }
            reply
        })
    }
}
