//! The claim or PV that a person has named for `detach` or `reattach`.

use std::sync::Arc;

use serde::Serialize;

use super::Failure;
use super::old_subject::{NamespaceFlag, Subject, no_such_volume, volume_of};
use crate::cloud::{CloudFlags, Provider};
use crate::cluster::{Access, Coverage, Listing, NamedTarget, Role};
use crate::repair::Repair;
use crate::runtime::Runtime;
use crate::safety::{
    AttachState, ClaimName, InstanceId, Lookup, Policy, PvName, Volume, VolumeId, printable,
};

pub struct NamedVolume {
    pub pv: PvName,
    driver: String,
    pub handle: String,
    pub provider: &'static Provider,
}

impl NamedVolume {
    /// `None` if the subject is neither a claim nor a PV.
    pub async fn find(
        (subject, namespace): (&Subject, &NamespaceFlag),
        cloud: &CloudFlags,
        access: &Access,
        listing: &Listing,
    ) -> Result<Option<Self>, Failure> {
        let name = match subject {
            Subject::Volume(name) => name.clone(),
            Subject::Claim(name) => {
                let (namespace, name) = (namespace.resolve(access), name.clone());
                let claim = ClaimName { namespace, name };
                let unbound =
                    || Failure::Failed(format!("the claim {claim} is not bound to a volume"));
                volume_of(listing, &claim).await?.ok_or_else(unbound)?
            }
            _ => return Ok(None),
        };
        let pv = listing.snapshot().volumes.remove(&name);
        let pv = pv.ok_or_else(|| no_such_volume(&name))?;
        let driver = pv.driver.as_deref().unwrap_or_default();
        let Some(provider) = cloud.volume_source_of(driver) else {
            let source = printable(pv.in_tree.unwrap_or(driver));
            let unknown = format!("no cloud is known for pv/{name} ({source}); see --cloud");
            return Err(Failure::Usage(unknown));
        };
        Ok(Some(Self {
            pv: name,
            driver: driver.to_owned(),
            handle: pv.handle.clone(),
            provider,
        }))
    }

    pub fn repair(
        &self,
        runtime: &Runtime,
        listing: &Listing,
        flags: &CloudFlags,
        policy: Policy,
    ) -> Arc<Repair> {
        let cloud = flags.open(self.provider, runtime);
        let cluster = listing.cluster(
            Coverage::one(&self.driver, Some(self.provider)),
            Arc::clone(&cloud),
            Role::person(NamedTarget::Volume),
        );
        Repair::new(runtime, cloud, Some(cluster), policy, Arc::default())
    }
}

pub fn volume_id(repair: &Repair, handle: &str, provider: &Provider) -> Result<VolumeId, Failure> {
    let id = repair.observer.cloud.volume_id(handle);
    id.ok_or_else(|| not_an_id("a volume", handle, provider))
}

pub fn not_an_id(what: &str, text: &str, provider: &Provider) -> Failure {
    let (text, cloud) = (printable(text), provider.name);
    Failure::Usage(format!("'{text}' is not {what} ID on {cloud}; see --cloud"))
}

/// An entry of `attachments` in JSON.
#[derive(Serialize)]
pub struct AttachmentReport {
    instance: Option<InstanceId>,
    state: AttachState,
}

impl AttachmentReport {
    pub fn all(disk: &Lookup<Volume>) -> Vec<Self> {
        let attachments = disk.found().into_iter().flat_map(|it| &it.attachments);
        Vec::from_iter(attachments.map(|it| Self {
            instance: it.instance.clone(),
            state: it.state,
        }))
    }
}
