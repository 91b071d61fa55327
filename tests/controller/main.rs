//! `csi-unstick controller` between an attacher and a driver, against the simulated cloud.
#![cfg(feature = "aws")]

mod aws_access;
mod aws_reads;
mod crash;
mod force;
mod operability;
mod publish;
mod races;
mod scene;
mod story;
mod unpublish;
mod unpublish_refusals;
