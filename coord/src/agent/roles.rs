//! What the holder of a lock does: lead a job, copy a shard, or follow an oplog.

use tidemark_model::Error;

use super::bidding::Bidder;
use super::holding::{Holding, WorkStep};
use super::{Command, Done, Task, Turn};
use crate::job::cut_short;
use crate::{Agreement, Job, Lane, Lock, Plan, Report, Stop, Style, View, Write};

impl Holding {
    pub(super) fn play_role(&mut self, lock: &Lock, bidder: &mut Bidder, turn: &mut Turn) {
        if self.key.lane == Lane::Follow {
            return self.follow(lock, bidder, turn);
        }
        let Some(job) = turn.view.jobs.iter().find(|job| job.is_run(lock.run.as_ref())) else {
            return self.give_up(&mut turn.commands);
        };
        if job.revision < self.job_revision {
            return;
        }
        self.job_revision = job.revision;
        if job.spec.lock == self.key.name { self.lead(job, turn) } else { self.copy_shard(job, turn) }
    }

    fn lead(&mut self, job: &Job, turn: &mut Turn) {
        let now = turn.clocks.server;
        if turn.leaving && job.spec.style == Style::Once && job.epoch == self.epoch() {
            self.outcome.get_or_insert((WorkStep::Run, Err(cut_short("its agent was told to stop"))));
        } else if turn.leaving || job.epoch > self.epoch() || job.lapse(now).is_some() {
            return self.give_up(&mut turn.commands);
        } else if job.epoch < self.epoch() {
            return turn.write(Write::Job(job.claim(self.epoch(), now)));
        }
        let next = match (self.outcome.clone(), &job.stop, &job.plan) {
            (Some((_, Ok(Done::Found(finding)))), ..) => job.complete(finding, now),
            (Some((WorkStep::Abandon, abandoned)), Some(stop), _) => {
                let stop = match (abandoned, stop) {
                    // Abandoning failed, so an earlier leader could still publish the
                    // backup. Do not report it as cancelled.
                    (Err(failure), Stop::Cancelled) => Stop::Failed(failure),
                    _ => stop.clone(),
                };
                job.conclude(stop, turn.lease(), now)
            }
            (_, Some(_), Some(plan)) => {
                return self.work(WorkStep::Abandon, || Task::Abandon(plan.clone()), turn);
            }
            (_, Some(_), None) if self.running.is_some() => return self.stop(&mut turn.commands),
            (_, Some(stop), None) => job.conclude(stop.clone(), turn.lease(), now),
            (Some((_, Err(failure))), None, _) => job.wind_up(Stop::Failed(failure)),
            (Some((_, Ok(Done::Planned(plan)))), None, None) => job.with_plan(plan),
            (_, None, Some(plan)) => return self.direct(job, plan, turn),
            (_, None, None) if job.spec.style == Style::PerSet => {
                let plan = || Task::Plan { spec: job.spec.clone(), attempt: job.attempt };
                return self.work(WorkStep::Plan, plan, turn);
            }
            (_, None, None) => return self.work(WorkStep::Run, || Task::Run(job.spec.clone()), turn),
        };
        turn.write(Write::Job(next));
    }

    /// The leader's part of a planned backup: copy its own set, and publish once all agree.
    fn direct(&mut self, job: &Job, plan: &Plan, turn: &mut Turn) {
        let reports = reports(turn.view, job, plan);
        if let (None, Agreement::Agreed(point)) = (&self.agreed, agreement(&reports)) {
            let receipts = reports.iter().flatten().filter_map(|report| report.receipt.clone()).collect();
            self.agreed = Some(Task::Publish { plan: plan.clone(), point, receipts });
        }
        if let Some(publish) = self.agreed.clone() {
            self.work(WorkStep::Publish, || publish, turn);
        } else if let Some(failure) = reports.iter().flatten().find_map(|report| report.failure.clone()) {
            turn.write(Write::Job(job.wind_up(Stop::Failed(failure))));
        } else {
            self.copy(job, plan, None, turn);
        }
    }

    fn copy_shard(&mut self, job: &Job, turn: &mut Turn) {
        let is_led = turn.view.locks.get(&job.spec.lock).is_some_and(|lock| job.is_run(lock.run.as_ref()));
        let Some(plan) = job.plan.as_ref().filter(|_| is_led && job.stop.is_none() && !turn.leaving) else {
            return self.give_up(&mut turn.commands);
        };
        if !self.report_end() {
            self.copy(job, plan, Some(self.key.name.clone()), turn);
        }
    }

    fn copy(&mut self, job: &Job, plan: &Plan, shard: Option<String>, turn: &mut Turn) {
        self.work(WorkStep::Copy, || Task::Copy { plan: plan.clone(), shard }, turn);
        let Some(proposal) = self.report.proposal else { return };
        let agreement = agreement(&reports(turn.view, job, plan));
        turn.in_a_hurry |= agreement != Agreement::Waiting;
        if let (Agreement::Candidate(point), false) = (agreement, self.asked)
            && proposal.must_answer(point)
        {
            self.asked = true;
            turn.commands.push(Command::SaveThrough(self.key.clone(), point));
        }
    }

    fn follow(&mut self, lock: &Lock, bidder: &mut Bidder, turn: &mut Turn) {
        let view = turn.view;
        let set = self.key.name.clone();
        let is_current = |options: &&String| self.followed.as_ref().is_none_or(|old| old == *options);
        let Some(options) = view.follow.as_ref().filter(is_current) else {
            return self.give_up(&mut turn.commands);
        };
        if lock.report.failure.is_some() {
            bidder.rest_from(set, turn);
            self.give_up(&mut turn.commands);
        } else if turn.leaving || bidder.should_shed(&set, turn) {
            self.give_up(&mut turn.commands);
        } else if !self.report_end() {
            self.followed = Some(options.clone());
            self.work(WorkStep::Follow, || Task::Follow { set, options: options.clone() }, turn);
        }
    }

    /// For a task that should run until it is stopped: reports its failure, if it has ended.
    fn report_end(&mut self) -> bool {
        let Some((_, outcome)) = &self.outcome else { return false };
        let early = || Error::failed(format!("the work on {} ended early", self.key.name)).into();
        self.report.failure = Some(outcome.clone().err().unwrap_or_else(early));
        true
    }
}

/// One for each set, the leader's first. A report stays true after its holder is gone.
fn reports<'a>(view: &'a View, job: &Job, plan: &Plan) -> Vec<Option<&'a Report>> {
    let report = |name| view.locks.get(name).filter(|lock| job.is_run(lock.run.as_ref()));
    std::iter::once(&job.spec.lock).chain(&plan.shards).map(|name| Some(&report(name)?.report)).collect()
}

fn agreement(reports: &[Option<&Report>]) -> Agreement {
    Agreement::of(reports.iter().map(|report| report.and_then(|report| report.proposal)))
}
