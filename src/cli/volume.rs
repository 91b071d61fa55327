//! The claim or PV that a person has named for `detach` or `reattach`.

use std::sync::Arc;

use serde::Serialize;

use super::Failure;
use super::lookup::NameLookup;
use super::subject::Subject;
use super::transcript::Transcript;
use crate::cloud::{CloudFlags, Provider};
use crate::cluster::{Coverage, Listing, NamedTarget, Role};
use crate::diagnose::Clouds;
use crate::repair::Repair;
use crate::runtime::Runtime;
use crate::safety::{
    AttachState, ClaimName, InstanceId, Lookup, Policy, PvName, Volume, VolumeId, printable,
};

pub struct NamedVolume {
    pub pv: PvName,
    claim: Option<ClaimName>,
    driver: String,
    pub handle: String,
    pub provider: &'static Provider,
}

impl NamedVolume {
    pub async fn find(
        (subject, namespace): (&Subject, Option<&str>),
        cloud: &CloudFlags,
        listing: &Listing,
    ) -> Result<Self, Failure> {
        let (snapshot, clouds) = (&listing.snapshot(), &Clouds::new(cloud));
        let lookup = NameLookup {
            listing,
            snapshot,
            clouds,
            namespace,
        };
        let name = lookup.volume(subject).await?;
        let missing = || Failure::Failed(format!("there is no PersistentVolume {name}"));
        let pv = snapshot.volumes.get(&name).ok_or_else(missing)?;
        let driver = pv.driver.as_deref().unwrap_or_default();
        let Some(provider) = cloud.volume_source_of(driver) else {
            let source = printable(pv.in_tree.unwrap_or(driver));
            let unknown = format!("no cloud is known for pv/{name} ({source}); see --cloud");
            return Err(Failure::Usage(unknown));
        };
        Ok(Self {
            pv: name,
            claim: pv.claim.clone(),
            driver: driver.to_owned(),
            handle: pv.handle.clone(),
            provider,
        })
    }

    /// A name with no kind may have led to another namespace than the person meant.
    pub fn show(&self, transcript: &Transcript) {
        let claim = self
            .claim
            .iter()
            .map(|it| format!(", claim {}", printable(&it.to_string())));
        transcript.line("PV", format!("{}{}", self.pv, String::from_iter(claim)));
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
