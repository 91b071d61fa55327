//! Asking the API server whether a right is granted.

use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use kube::api::PostParams;

use super::fault::call;
use super::{Access, LeaseName, NODE_LEASES};
use crate::cluster::Outcome;
use crate::cluster::rights::{Right, RightScope};

pub fn attributes(right: &Right, lease: &LeaseName) -> ResourceAttributes {
    let mut words = right.text.split(' ');
    let verb = words.next().map(str::to_owned);
    let mut path = words
        .next()
        .unwrap_or_default()
        .split('/')
        .map(str::to_owned);
    ResourceAttributes {
        verb,
        group: Some(right.group.to_owned()),
        resource: path.next(),
        subresource: path.next(),
        name: (right.scope == RightScope::OwnLease).then(|| lease.name.clone()),
        namespace: match right.scope {
            RightScope::Everywhere => None,
            RightScope::NodeLeases => Some(NODE_LEASES.to_owned()),
            RightScope::OwnLease | RightScope::OwnNamespace => Some(lease.namespace.clone()),
        },
        ..ResourceAttributes::default()
    }
}

pub async fn may_we(access: &Access, attributes: ResourceAttributes) -> Outcome<bool> {
    let spec = SelfSubjectAccessReviewSpec {
        resource_attributes: Some(attributes),
        ..Default::default()
    };
    let review = SelfSubjectAccessReview {
        spec,
        ..Default::default()
    };
    let answer = call(access.all().create(&PostParams::default(), &review)).await?;
    Ok(answer.status.is_some_and(|it| it.allowed))
}
