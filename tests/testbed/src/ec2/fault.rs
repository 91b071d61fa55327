//! Ways in which the API lets its callers down.

use std::{sync::Arc, time::Duration};

use tokio_util::sync::CancellationToken;

use super::{Action, ApiError, Caller, InstanceId, Params, World};

#[derive(Clone, Debug)]
pub(super) enum Effect {
    Fail(ApiError),
    FailAfterActing(ApiError),
    Delay(Duration),
    Hold(CancellationToken),
    Stale(Arc<World>),
}

/// By default a fault strikes every call except the driver's, until the faults are cleared.
#[derive(Clone, Debug)]
pub struct Fault {
    effect: Effect,
    action: Option<Action>,
    instance: Option<InstanceId>,
    remaining: usize,
    spares_driver: bool,
}

impl Fault {
    fn new(effect: Effect) -> Self {
        Self {
            effect,
            action: None,
            instance: None,
            remaining: usize::MAX,
            spares_driver: true,
        }
    }

    /// The call fails and changes nothing.
    pub fn error(error: ApiError) -> Self {
        Self::new(Effect::Fail(error))
    }

    /// The call takes effect, but its caller is told that it failed.
    pub fn error_after_acting(error: ApiError) -> Self {
        Self::new(Effect::FailAfterActing(error))
    }

    /// The call takes effect late, even if its caller has hung up by then.
    pub fn delay(latency: Duration) -> Self {
        Self::new(Effect::Delay(latency))
    }

    /// The call waits until `gate` is cancelled.
    pub fn hold(gate: &CancellationToken) -> Self {
        Self::new(Effect::Hold(gate.clone()))
    }

    /// Reads are answered from an earlier [`Ec2::snapshot`](super::Ec2::snapshot).
    pub fn stale(snapshot: World) -> Self {
        Self::new(Effect::Stale(Arc::new(snapshot)))
    }

    pub fn on(mut self, action: Action) -> Self {
        self.action = Some(action);
        self
    }

    /// Only calls that name this instance, as in an outage of its zone.
    pub fn naming(mut self, instance: InstanceId) -> Self {
        self.instance = Some(instance);
        self
    }

    pub fn times(mut self, count: usize) -> Self {
        self.remaining = count;
        self
    }

    pub fn including_driver(mut self) -> Self {
        self.spares_driver = false;
        self
    }

    pub(super) fn strike(&mut self, caller: &Caller, params: &Params) -> Option<Effect> {
        let action = params.action();
        let is_read = matches!(
            action,
            Some(Action::DescribeInstances | Action::DescribeVolumes)
        );
        let applies = self.remaining > 0
            && !(self.spares_driver && caller.is_driver())
            && (is_read || !matches!(self.effect, Effect::Stale(_)))
            && self.action.is_none_or(|wanted| action == Some(wanted))
            && self.instance.is_none_or(|id| params.names(id));
        applies.then(|| {
            self.remaining -= 1;
            self.effect.clone()
        })
    }
}
