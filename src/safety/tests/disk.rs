//! Which disk is a volume's, and when its NodeStage is refused.

use super::*;
use DiskState::{Absent, Readable, Unknown, Unreadable};

const EBS: (&str, &str) = ("ebs.csi.aws.com", "vol-0123456789abcdef0");
const GOOGLE: (&str, &str) = ("pd.csi.storage.gke.io", "projects/p/zones/z/disks/pvc-1");
const CINDER: (&str, &str) = (
    "cinder.csi.openstack.org",
    "11111111-2222-3333-4444-555555555555",
);

/// Each disk is `NAME SERIAL`, and then a vendor if it is on SCSI.
fn machine((driver, volume): (&str, &str), disks: &[(&str, DiskState)]) -> DiskEvidence {
    let parse = |(text, state): &(&str, DiskState)| {
        let mut words = text.split(' ').map(str::to_owned);
        let (name, serial) = (words.next().unwrap(), words.next().unwrap());
        let vendor = words.next();
        (
            Disk {
                name,
                serial,
                vendor,
            },
            *state,
        )
    };
    DiskEvidence {
        driver: driver.to_owned(),
        serial: VolumeSerial::of(volume).unwrap(),
        disks: disks.iter().map(parse).collect(),
    }
}

#[test]
fn only_the_ids_of_three_platforms_give_a_serial() {
    let (ebs, google) = (VolumeSerial::Ebs, VolumeSerial::Google);
    for (id, serial) in [
        (
            "aws://zone/vol-0123abcd",
            Some(ebs("vol0123abcd".to_owned())),
        ),
        (
            "projects/p/regions/r/disks/d",
            Some(google("d_regional".to_owned())),
        ),
        (CINDER.1, Some(VolumeSerial::Uuid(CINDER.1.to_owned()))),
        ("vol-qingcloud", None),
        ("pvc-11111111-2222-3333-4444-555555555555", None),
        ("", None),
    ] {
        assert_eq!(VolumeSerial::of(id), serial, "{id}");
    }
}

#[test]
fn a_disk_is_absent_only_where_serials_are_shown() {
    const OWN: &str = "nvme1n1 vol0123456789abcdef0";
    const ROOT: (&str, DiskState) = ("nvme0n1 vol0fffffffffffffff0", Unknown);
    const OTHER: (&str, DiskState) = ("vdb 99999999-2222-3333-4", Unknown);
    for (volume, disks, state) in [
        (EBS, &[ROOT, (OWN, Readable)][..], Readable),
        (EBS, &[(OWN, Unreadable), (OWN, Readable)], Readable),
        (EBS, &[(OWN, Unreadable), (OWN, Unknown)], Unknown),
        (EBS, &[(OWN, Unreadable)], Unreadable),
        (EBS, &[ROOT], Absent),
        (EBS, &[("nvme0n1 AWS1234", Unknown)], Unknown),
        (GOOGLE, &[("sdb pvc-1 Google", Readable)], Readable),
        (GOOGLE, &[("sdb pvc-11 Google", Unknown)], Absent),
        (GOOGLE, &[("nvme0n2 nvme_card-pd", Unknown)], Unknown),
        (CINDER, &[("vdb 11111111-2222-3333-4", Readable)], Readable),
        (CINDER, &[("vdb 1111", Unknown)], Unknown),
        (CINDER, &[OTHER], Absent),
        (("iscsi.example", CINDER.1), &[OTHER], Unknown),
    ] {
        assert_eq!(machine(volume, disks).state(), state, "{disks:?}");
    }
}

#[test]
fn a_stage_is_refused_only_if_the_driver_would_use_a_wrong_or_unreadable_disk() {
    const OWN: &str = "own vol0123456789abcdef0";
    const OTHER: (&str, DiskState) = ("other vol0fffffffffffffff0", Unknown);
    const CINDERS: (&str, DiskState) = ("own 11111111-2222-3333-4", Readable);
    const OTHER_VIRTIO: (&str, DiskState) = ("other 99999999-2222-3333-4", Unknown);
    let (wrong, unreadable) = (Some("wrong_disk"), Some("disk_unreadable"));
    for (volume, disks, named, refusal) in [
        (EBS, &[(OWN, Readable), OTHER][..], Some("own"), None),
        (EBS, &[(OWN, Unknown)], Some("own"), None),
        (EBS, &[OTHER], None, None),
        (EBS, &[("other AWS1234", Unknown)], Some("other"), None),
        (EBS, &[(OWN, Readable), OTHER], Some("other"), wrong),
        (EBS, &[(OWN, Unreadable)], None, unreadable),
        (
            EBS,
            &[(OWN, Unreadable), ("new vol0123456789abcdef0", Readable)],
            Some("own"),
            unreadable,
        ),
        (
            EBS,
            &[(OWN, Unreadable), ("new vol0123456789abcdef0", Readable)],
            Some("new"),
            None,
        ),
        (
            GOOGLE,
            &[("own pvc-1 Google", Unreadable)],
            None,
            unreadable,
        ),
        (CINDER, &[CINDERS, OTHER_VIRTIO], Some("other"), None),
        (CINDER, &[OTHER_VIRTIO], Some("other"), wrong),
        (
            CINDER,
            &[("other 99999999-2222-3333-4 QEMU", Unknown)],
            Some("other"),
            None,
        ),
    ] {
        let fault = machine(volume, disks).check_stage(named).err();
        assert_eq!(
            fault.map(|it| RepairError::from(it).code()),
            refusal,
            "{disks:?} {named:?}"
        );
    }
}
