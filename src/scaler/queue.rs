//! One write at a time for each group, with the calls that are waiting in view.
//!
//! cluster-autoscaler makes many calls at once, which one after another might not fit its deadline. So the call whose
//! turn it is carries out the others too, and leaves each its answer.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use super::writer::Done;
use crate::model::{base::ids::GroupId, groups::instance_id::NodeKey};

#[derive(Default)]
pub struct Queues(Mutex<HashMap<GroupId, Arc<Queue>>>);

impl Queues {
    pub fn of(&self, group: &GroupId) -> Arc<Queue> {
        let mut queues = self.0.lock();
        queues.retain(|_, queue| Arc::strong_count(queue) > 1);
        queues.entry(group.clone()).or_default().clone()
    }
}

#[derive(Default)]
pub struct Queue {
    pub write_lock: tokio::sync::Mutex<()>,
    /// Held by a DecreaseTargetSize, which can outlive its call.
    pub decreasing: tokio::sync::Mutex<()>,
    /// Each with its delta.
    pub increases: Line<u32>,
    pub deletions: Line<Vec<NodeKey>>,
}

pub struct Line<Request>(Mutex<Vec<Weak<Ticket<Request>>>>);

impl<Request> Default for Line<Request> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

pub struct Ticket<Request> {
    pub request: Request,
    standing: Mutex<Standing>,
}

#[derive(Clone)]
pub enum Standing {
    /// The call whose turn it is may take it along.
    Waiting,
    /// It has had its turn, and answers for itself whatever happens.
    Writing,
    /// By another call's write.
    Answered(Done),
}

impl<Request> Ticket<Request> {
    /// For a call that has got the write lock. Returns its answer, if another call has left it one.
    pub fn take_turn(&self) -> Option<Done> {
        match std::mem::replace(&mut *self.standing.lock(), Standing::Writing) {
            Standing::Answered(answer) => Some(answer),
            Standing::Waiting | Standing::Writing => None,
        }
    }

    pub fn set_all(tickets: &[Arc<Self>], standing: &Standing) {
        for ticket in tickets {
            ticket.standing.lock().clone_from(standing);
        }
    }
}

impl<Request> Line<Request> {
    /// The call stays in view until its ticket is dropped.
    pub fn enter(&self, request: Request) -> Arc<Ticket<Request>> {
        let ticket = Arc::new(Ticket {
            request,
            standing: Mutex::new(Standing::Waiting),
        });
        let mut waiting = self.0.lock();
        waiting.retain(|other| other.strong_count() > 0);
        waiting.push(Arc::downgrade(&ticket));
        ticket
    }

    /// The oldest first.
    pub fn waiting(&self) -> Vec<Arc<Ticket<Request>>> {
        let tickets = self.0.lock();
        let open = tickets.iter().filter_map(Weak::upgrade);
        open.filter(|ticket| matches!(*ticket.standing.lock(), Standing::Waiting))
            .collect()
    }
}
