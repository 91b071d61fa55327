//! Checks a permit at the last moment, since fetching credentials can take seconds.

use std::fmt;

use aws_sdk_ec2::config::interceptors::BeforeTransmitInterceptorContextRef;
use aws_sdk_ec2::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_ec2::error::BoxError;

use crate::runtime::Runtime;
use crate::safety::Now;

#[derive(Debug, thiserror::Error)]
#[error("the permit has expired")]
pub struct PermitExpired;

pub struct PermitCheck {
    runtime: Runtime,
    expires: Now,
}

impl PermitCheck {
    pub fn new(runtime: Runtime, expires: Now) -> Self {
        Self { runtime, expires }
    }
}

impl fmt::Debug for PermitCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Intercept for PermitCheck {
    fn name(&self) -> &'static str {
        "PermitCheck"
    }

    fn read_before_transmit(
        &self,
        _: &BeforeTransmitInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        if self.runtime.now().reached(self.expires) {
            return Err(PermitExpired.into());
        }
        Ok(())
    }
}
