//! Puts each decision on record, with its evidence.

use super::{Phase, Recovery, Status};
use crate::safety::{Case, Cause, DetachEvidence, Reason, VolumeId};

impl Phase {
    pub fn code(self) -> &'static str {
        match self {
            Self::Acting => "act",
            Self::Waiting => "wait",
            Self::Refused => "refuse",
            Self::Done => "done",
        }
    }
}

impl Recovery {
    pub(super) fn report(&self, evidence: &DetachEvidence, status: &Status) {
        self.record(
            &evidence.case,
            status,
            Some(evidence.summary(self.host.now())),
        );
    }

    /// For a refusal that came before there was a holder to gather evidence on.
    pub(super) fn report_refusal(&self, volume: &VolumeId, cause: Cause, reason: &Reason) {
        let case = Case {
            volume: volume.clone(),
            holder: None,
            cause,
        };
        self.record(
            &case,
            &Status {
                phase: Phase::Refused,
                reason: reason.clone(),
            },
            None,
        );
    }

    fn record(&self, case: &Case, Status { phase, reason }: &Status, evidence: Option<String>) {
        tracing::info!(
            volume = %case.volume,
            instance = case.holder.as_ref().map(tracing::field::display),
            cause = case.cause.code(),
            verdict = phase.code(),
            reason = reason.code(),
            detail = reason.to_string(),
            evidence,
            "decision",
        );
        if *phase == Phase::Refused && !matches!(reason, Reason::DryRun(_)) {
            self.metrics.refusal(reason.code());
        }
    }
}
