//! Counts intercepted calls, also those whose caller hangs up.

use prometheus_client::registry::Registry;
use tonic::Code;

use super::Counters;
use crate::csi;

#[derive(Default)]
pub struct Calls(Counters<2>);

impl Calls {
    pub(super) fn register(&self, registry: &mut Registry) {
        let help = "Intercepted calls, by the status that the caller got";
        registry.register("grpc_calls", help, self.0.clone());
    }

    /// `path` is the method's full path, such as `/csi.v1.Node/NodeStageVolume`.
    pub fn begin(&self, path: &'static str) -> Counted<'_> {
        Counted {
            calls: self,
            method: csi::method_name(path),
            code: Code::Cancelled,
        }
    }
}

/// Counts one call when it is dropped. Without `end` the caller has hung up, and it counts CANCELLED.
pub struct Counted<'a> {
    calls: &'a Calls,
    method: &'static str,
    code: Code,
}

impl Counted<'_> {
    pub fn end(mut self, code: Code) {
        self.code = code;
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        tracing::debug!(method = self.method, code = ?self.code, "call ended");
        let labels = [("method", self.method), ("code", code_name(self.code))];
        self.calls.0.get_or_create(&labels).inc();
    }
}

pub fn code_name(code: Code) -> &'static str {
    match code {
        Code::Ok => "OK",
        Code::Cancelled => "CANCELLED",
        Code::Unknown => "UNKNOWN",
        Code::InvalidArgument => "INVALID_ARGUMENT",
        Code::DeadlineExceeded => "DEADLINE_EXCEEDED",
        Code::NotFound => "NOT_FOUND",
        Code::AlreadyExists => "ALREADY_EXISTS",
        Code::PermissionDenied => "PERMISSION_DENIED",
        Code::ResourceExhausted => "RESOURCE_EXHAUSTED",
        Code::FailedPrecondition => "FAILED_PRECONDITION",
        Code::Aborted => "ABORTED",
        Code::OutOfRange => "OUT_OF_RANGE",
        Code::Unimplemented => "UNIMPLEMENTED",
        Code::Internal => "INTERNAL",
        Code::Unavailable => "UNAVAILABLE",
        Code::DataLoss => "DATA_LOSS",
        Code::Unauthenticated => "UNAUTHENTICATED",
    }
}
