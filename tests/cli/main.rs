//! The command line, and `csi-unstick detach` above all.

mod account;
mod detaching;
mod failures;
mod install_binary;
mod kubeconfig;
mod moto;
mod refusals;
mod scene;
mod spelling;
mod terminal;
mod usage;
