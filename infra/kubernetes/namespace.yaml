apiVersion: v1
kind: Namespace
metadata:
  name: rollyard
  labels:
    # Jobs meet `restricted` too, unless they mount an NFS export directly instead of a claim.
    pod-security.kubernetes.io/enforce: baseline
    pod-security.kubernetes.io/warn: restricted
