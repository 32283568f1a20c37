# What `raydlio suite` runs without --file. `share` divides the time budget.
# A training job is left out if its model has no preset for --accelerator-type.
jobs:
  - {name: Raw speed, kind: io, tests: "write,read,randread", share: 2}
  - {name: Large files, kind: find-max, model: unet3d, share: 3}
  - {name: Medium files, kind: find-max, model: cosmoflow, share: 1.5}
  - {name: Small files, kind: find-max, model: retinanet, share: 3}
  - {name: Packed records, kind: find-max, model: resnet50, share: 1.5}
  - {name: Checkpoints, kind: checkpoint, model: llama3-8b, share: 2}
  - {name: Model loading, kind: model-load, model: llama3-8b, replicas: 2, strategy: all, scaling: false}
  - {name: KV cache, kind: find-max, of: kvcache, model: llama3.1-8b, num_accelerators: 2, ttft: 2s, share: 2}
