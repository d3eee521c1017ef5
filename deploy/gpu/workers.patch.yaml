# A JSON patch that gives each worker of kubernetes/ or standby/kubernetes/ one GPU. The cluster needs NVIDIA's
# device plugin, and driver 580 or later. XLA compiles through files in /tmp, which those workers already mount.
- {op: replace, path: /spec/template/spec/containers/0/image, value: "fnmesh:0.1.0-cuda"}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --gpus=0}
- {op: add, path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu, value: "1"}
- op: add
  path: /spec/template/spec/tolerations
  value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
