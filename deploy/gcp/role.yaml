# gcloud iam roles create csiUnstick --project PROJECT --file role.yaml
title: csi-unstick
description: Reads disks and machines, and detaches disks.
stage: GA
includedPermissions:
  - compute.disks.get
  - compute.disks.list
  - compute.instances.detachDisk
  - compute.instances.get
  - compute.instances.list
  - compute.zoneOperations.get
  - compute.zoneOperations.list
  # Only for in-tree volumes that have no zone label.
  - compute.zones.list
