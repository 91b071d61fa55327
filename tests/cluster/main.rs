//! `csi-unstick controller` on a real Kubernetes control plane, against the simulated cloud.
#![cfg(feature = "aws")]

mod bed;
