//! Says what a drain or an upgrade waits for.

use serde_json::json;

use crate::{
    model::{
        observed::{
            moves::{DRAINING, DrainNotice, REBALANCE},
            objects::MachineDeployment,
        },
        plan::{
            decision::{Action, Outcome, abridged},
            notices::Edit,
            replacement::Waiting,
        },
    },
    ports::ApiError,
    scaler::{Writer, live},
};

impl Writer {
    pub(super) async fn annotate(&self, group: &MachineDeployment, edit: &Edit) -> Result<(), ApiError> {
        let written = match edit {
            Edit::Notify { notice, .. } => self.api.annotate(group, DRAINING, Some(json!(notice).to_string())),
            Edit::Request(request) => self.api.annotate(group, REBALANCE, Some(json!(request).to_string())),
            Edit::Remove(key) => self.api.annotate(group, key, None),
        };
        self.cache.remember(live::as_deployment(written.await?)?);
        match edit {
            Edit::Notify { notice, is_news: true } => self.tell_of_drain(group, notice),
            Edit::Request(request) => {
                for (name, host) in request.names.values().zip(request.moves.values()) {
                    let message = format!("Machine {name} is to go to {host}, to keep within pool-max-skew");
                    let pool = group.meta.name().to_owned();
                    self.tell(pool, Action::Move, Outcome::Applied, "skew", message);
                }
            }
            Edit::Notify { .. } | Edit::Remove(_) => {}
        }
        Ok(())
    }

    fn tell_of_drain(&self, group: &MachineDeployment, notice: &DrainNotice) {
        let stays = notice.stays.iter();
        let stays = Vec::from_iter(stays.map(|(machine, why)| format!("Machine {machine} stays: {why}")));
        let (reason, message) = match &notice.waiting {
            _ if !stays.is_empty() => ("stays", abridged(stays.iter().map(String::as_str), "; ")),
            Some(why) => ("waits", format!("the drain waits: {why}")),
            None => return,
        };
        self.tell(
            group.meta.name().to_owned(),
            Action::Move,
            Outcome::Noop,
            reason,
            message,
        );
    }

    pub(super) fn tell_of_wait(&self, pool: &str, waiting: Option<&Waiting>) {
        let reason = waiting.map(|waiting| waiting.reason.into_str());
        let mut told = None;
        self.cache
            .note(|notes| told = std::mem::replace(&mut notes.of_pool(pool).told_wait, reason));
        if let Some(Waiting { reason: new, detail }) = waiting.filter(|_| told != reason) {
            let message = format!("the upgrade waits: {detail}");
            self.tell(pool.to_owned(), Action::Replace, Outcome::Noop, new.into_str(), message);
        }
    }
}
