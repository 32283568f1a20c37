# What `raydlio suite` runs without --file. `share` divides the time budget.
jobs:
  - {name: Large files, kind: find-max, model: unet3d, accelerator_type: h100, share: 3}
  - {name: Small files, kind: find-max, model: retinanet, accelerator_type: b200, share: 3}
  - {name: Packed records, kind: find-max, model: resnet50, accelerator_type: h100, share: 3}
  - {name: Checkpoints, kind: checkpoint, model: llama3-8b, share: 1.5}
  - {name: KV cache, kind: kvcache, model: llama3.1-8b, num_accelerators: 2, share: 1.5}
  - {name: Model loading, kind: model-load, model: llama3-8b, replicas: 2, strategy: all, scaling: false}
