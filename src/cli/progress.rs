//! Follows work that the providers do: with a bar on a terminal, and with lines otherwise.

use std::{collections::BTreeSet, io, pin::pin, time::Duration};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tokio::time::{self, Instant};

use super::output::{Voice, note};
use crate::{app::server::termination, model::observed::moves::NOTICE_LIFETIME};

const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// By then, a provider that is acting has said so.
const PATIENCE: Duration = NOTICE_LIFETIME;

/// How the work stands.
#[derive(Default)]
pub struct Standing {
    /// The workers that are still to go.
    pub left: BTreeSet<String>,
    pub is_moving: bool,
    /// Waiting longer would change nothing.
    pub is_over: bool,
    pub details: BTreeSet<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Over,
    /// The work goes on, or will once what it waits for has come.
    OutOfPatience,
    Interrupted,
}

/// A look may fail for a while, as when the provider's own pod is on a worker that is moved.
pub async fn follow(
    timeout: Option<Duration>,
    voice: Voice,
    mut look: impl AsyncFnMut() -> anyhow::Result<Standing>,
) -> anyhow::Result<Ending> {
    let mut interrupted = pin!(termination()?);
    let mut display = Display::new(voice)?;
    let began = Instant::now();
    let mut last_moved = began;
    let mut has_failed = false;
    let ending = loop {
        let standing = tokio::select! {
            standing = look() => standing,
            () = &mut interrupted => break Ending::Interrupted,
        };
        let is_late = Instant::now() >= timeout.map_or(last_moved + PATIENCE, |timeout| began + timeout);
        match standing {
            Ok(standing) => {
                has_failed = false;
                display.show(&standing)?;
                if standing.is_over {
                    break Ending::Over;
                } else if standing.is_moving && timeout.is_none() {
                    last_moved = Instant::now();
                } else if is_late {
                    break Ending::OutOfPatience;
                }
            }
            Err(error) if is_late => return Err(error),
            Err(_) if has_failed => {}
            Err(error) => {
                has_failed = true;
                display
                    .bar
                    .suspend(|| note(&format!("warning: still trying: {error:#}")));
            }
        }
        tokio::select! {
            () = time::sleep(LOOK_INTERVAL) => {}
            () = &mut interrupted => break Ending::Interrupted,
        }
    };
    display.bar.finish_and_clear();
    Ok(ending)
}

struct Display {
    bar: ProgressBar,
    voice: Voice,
    tally: Tally,
    said: BTreeSet<String>,
}

impl Display {
    fn new(voice: Voice) -> anyhow::Result<Self> {
        let target = match voice {
            Voice::Stdout => ProgressDrawTarget::stdout(),
            Voice::Stderr => ProgressDrawTarget::stderr(),
        };
        let bar = ProgressBar::with_draw_target(Some(0), target);
        bar.set_style(
            ProgressStyle::with_template("[{bar:30}] {pos} of {len} moved, {elapsed}")?.progress_chars("=> "),
        );
        Ok(Self {
            bar,
            voice,
            tally: Tally::default(),
            said: BTreeSet::new(),
        })
    }

    /// No line is printed twice, so a worker that waits its turn again does not seem to start over.
    fn show(&mut self, standing: &Standing) -> io::Result<()> {
        let (moved, all) = self.tally.count(&standing.left);
        self.bar.set_length(all as u64);
        self.bar.set_position(moved as u64);
        let count = self.bar.is_hidden().then(|| format!("{moved} of {all} moved"));
        for line in count
            .into_iter()
            .chain(standing.details.iter().map(|detail| format!("  {detail}")))
        {
            if self.said.insert(line.clone()) {
                self.bar.suspend(|| self.voice.say(&line))?;
            }
        }
        Ok(())
    }
}

/// It goes by names, so a VM that arrives late adds to the work and takes nothing from what is done.
#[derive(Default)]
struct Tally {
    seen: BTreeSet<String>,
    moved: usize,
}

impl Tally {
    fn count(&mut self, left: &BTreeSet<String>) -> (usize, usize) {
        self.seen.extend(left.iter().cloned());
        self.moved = self.moved.max(self.seen.len() - left.len());
        (self.moved, self.seen.len())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn progress_never_runs_backwards() {
        let mut tally = super::Tally::default();
        let counts = ["a b", "b", "b late", "a b late", "late", ""]
            .map(|left| tally.count(&left.split_whitespace().map(String::from).collect()));
        assert_eq!(counts, [(0, 2), (1, 2), (1, 3), (1, 3), (2, 3), (3, 3)]);
    }
}
