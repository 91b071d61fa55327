//! The operator's ways of keeping our hands off.

use super::*;

fn list(names: &[&str]) -> Vec<String> {
    names.iter().map(ToString::to_string).collect()
}

#[test]
fn each_restraint_refuses_by_itself() {
    table! {
        let it = restraints(); check it.check(&policy());
        => Ok(());
        it.lost_leadership = true => Err(Reason::NotLeading);
        it.missing_right = Some("patch nodes") => Err(Reason::MissingRight("patch nodes"));
        it.standalone_active = true => Err(Reason::StandaloneActive);
        it.paused = true => Err(Reason::Paused);
        it.opted_out_node = Some(NodeName::new("n")) => Err(Reason::OptedOut("Node n".into()));
        it.opted_out_claims.push(claim("a")) => Err(Reason::OptedOut("PersistentVolumeClaim db/a".into()));
    }
}

#[test]
fn every_volume_must_be_known_to_be_in_the_chosen_namespaces_and_classes() {
    let outside = |what: &str| Err(Reason::OutOfScope(what.to_owned()));
    let scoped = || {
        let mut it = Scene::of(restraints());
        it.policy.namespaces = list(&["web", "db"]);
        it.policy.storage_classes = list(&["fast"]);
        it
    };
    table! {
        let it = scoped(); check it.facts.check(&it.policy);
        => Ok(());
        it.policy.namespaces = list(&["web"]) => outside("PV pv-1");
        it.policy.storage_classes = list(&["slow"]) => outside("PV pv-1");
        edit(it.facts.volumes[0].as_mut().unwrap()).claim = None => outside("PV pv-1");
        edit(it.facts.volumes[0].as_mut().unwrap()).storage_class = None => outside("PV pv-1");
        it.facts.volumes.push(None) => outside("a volume with no PV");
        it.facts.volumes.push(None), it.policy = policy() => Ok(());
    }
}
