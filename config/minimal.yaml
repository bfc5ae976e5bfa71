apiVersion: evenkeel/v1
listen: 0.0.0.0:8443
pki:
  dir: /etc/kubernetes/pki
backends:
  - https://10.0.0.1:6443
  - https://10.0.0.2:6443
  - https://10.0.0.3:6443
