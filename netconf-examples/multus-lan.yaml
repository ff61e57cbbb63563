# A pod's second network, on the node's LAN. See docs/multus.md.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: lan
  namespace: default
spec:
  # The link isn't at its usual 169.254.1.1, which is a pod's gateway under Calico.
  config: |
    {
      "cniVersion": "1.0.0",
      "plugins": [{
        "type": "cni-order",
        "hostLink": {"addresses": ["169.254.1.2"], "allow": []},
        "delegates": [{
          "type": "macvlan",
          "master": "lan0",
          "ipam": {"type": "host-local", "subnet": "192.168.50.0/24",
                   "rangeStart": "192.168.50.100", "rangeEnd": "192.168.50.199"}
        }]
      }]
    }
